"""The part of the job API that a job's `stoker` command may use. A request and its answer are one line of JSON each."""

from pathlib import Path
from typing import TypeAlias, TypeVar

import msgspec
from msgspec import Struct

from stoker.errors import StokerError
from stoker.protocol import job_api
from stoker.protocol.events import Message
from stoker.transport import pipe_calls

VARIABLE = "STOKER_JOB_CALLS"
"""Names the folder for the calls. It is empty where a worker provides the command, but no job API."""
MAX_REQUEST = 64 * 1024 * 1024


class GetGpuFaults(Message, frozen=True):
    """The reply says what has broken each of the job's GPUs, by the GPU's id. It comes from the job's supervisor."""


Request: TypeAlias = (
    job_api.GetItemTimes | job_api.SaveItemTimes | job_api.SettleShard | job_api.HandleGpuFaults | GetGpuFaults
)
T = TypeVar("T")


class Answer(Struct, frozen=True):
    value: object = None
    error: str = ""


def call(folder: Path, request: Request, reply_type: type[T]) -> T:
    """Raise StokerError or OSError if the call fails. It waits for as long as the engine is out of reach."""
    if len(line := msgspec.json.encode(request)) > MAX_REQUEST:
        raise StokerError(f"the request is larger than {MAX_REQUEST >> 20} MiB")
    try:
        answer = msgspec.json.decode(pipe_calls.call(folder, line), type=Answer)
    except msgspec.DecodeError:
        raise StokerError("the job's worker gave no answer") from None
    if answer.error:
        raise StokerError(answer.error)
    return msgspec.convert(answer.value, reply_type)
