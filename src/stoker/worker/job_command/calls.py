"""Answers the calls of a job's `stoker` command."""

import msgspec
from msgspec.structs import replace

from stoker.errors import StokerError
from stoker.protocol import wire
from stoker.protocol.job_api import GetItemTimes, SaveItemTimes
from stoker.transport import job_calls
from stoker.worker.connection import EngineConnection


def _forward(connection: EngineConnection, line: bytes) -> object:
    """A step may send anything, so only the requests that the command needs are let through."""
    request: job_calls.Request = msgspec.json.decode(line, type=job_calls.Request)
    if isinstance(request, job_calls.GetGpuFaults):
        return msgspec.msgpack.decode(connection.ask(wire.AskForGpuFaults).wait(lambda: None))
    if isinstance(request, GetItemTimes | SaveItemTimes):
        # A token in a command changes with each job, and must not keep the next job from finding the times.
        request = replace(request, command=connection.masker.text(request.command))
    return connection.call(request, object, lambda: None)  # a step that is stopped takes its caller along


def answer_call(connection: EngineConnection, line: bytes) -> bytes:
    try:
        return msgspec.json.encode(job_calls.Answer(_forward(connection, line)))
    except (StokerError, ValueError, RecursionError, msgspec.DecodeError) as error:
        return msgspec.json.encode(job_calls.Answer(error=str(error)))
