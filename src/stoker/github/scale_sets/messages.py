"""What the service behind scale sets answers.

It has no published schema, so replies are read as leniently as GitHub's own client reads them: a key may be in any
case, and a null counts as a missing field. That is why the names of the keys are in lower case here.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import Annotated, Generic, TypeVar

import msgspec
from msgspec import Meta, Struct, field

from stoker.github.client import GitHubReply
from stoker.github.errors import MalformedReplyError

Body = TypeVar("Body")
Text = Annotated[str, Meta(min_length=1)]
_JOB_MESSAGES = "RunnerScaleSetJobMessages"

log = logging.getLogger(__name__)


class Statistics(Struct, frozen=True):
    """A scale set's counts. It should have as many runners as `assigned_jobs`, which includes `running_jobs`."""

    assigned_jobs: int = field(default=0, name="totalassignedjobs")
    running_jobs: int = field(default=0, name="totalrunningjobs")


class RunnerSettings(Struct, frozen=True):
    """What a scale set tells its runners."""

    updates_disabled: bool = field(default=False, name="disableupdate")


class ScaleSet(Struct, frozen=True):
    """The runners of one label."""

    id: int
    name: str = ""
    statistics: Statistics | None = None
    runner_settings: RunnerSettings = field(default=RunnerSettings(), name="runnersetting")


class Session(Struct):
    """The right to read a scale set's queue. The client renews its token. `statistics` are those at its start."""

    id: Annotated[str, Meta(pattern=r"^[\w-]+\Z")] = field(name="sessionid")
    statistics: Statistics = Statistics()
    queue_url: str = field(default="", name="messagequeueurl")
    queue_token: str = field(default="", name="messagequeueaccesstoken")

    def __repr__(self) -> str:
        return f"Session(id={self.id!r}, statistics={self.statistics})"


class JobMessage(Struct, frozen=True, kw_only=True):
    """What every message about a job has."""

    request_id: int = field(default=0, name="runnerrequestid")
    job_id: str = field(default="", name="jobid")
    repository: str = ""
    """As `owner/name`."""
    run_id: int = field(default=0, name="workflowrunid")
    name: str = field(default="", name="jobdisplayname")
    workflow_ref: str = field(default="", name="jobworkflowref")
    event: str = field(default="", name="eventname")
    queued_at: float = 0
    """0 if GitHub does not say."""


class JobAvailable(JobMessage, frozen=True, kw_only=True):
    """The scale set may have the job, if it acquires it."""


class JobAssigned(JobMessage, frozen=True, kw_only=True):
    """The job waits for one of the scale set's runners."""


class JobStarted(JobMessage, frozen=True, kw_only=True):
    """A runner has taken the job."""

    runner_id: int = field(default=0, name="runnerid")
    runner_name: str = field(default="", name="runnername")


class JobCompleted(JobMessage, frozen=True, kw_only=True):
    """The job has ended. Without a runner it never started, and may be assigned again."""

    runner_id: int = field(default=0, name="runnerid")
    runner_name: str = field(default="", name="runnername")
    result: str = ""
    """Such as "succeeded", "failed" or "canceled"."""


AnyJobMessage = JobAvailable | JobAssigned | JobStarted | JobCompleted
_JOB_TYPES: dict[str, type[AnyJobMessage]] = {
    kind.__name__: kind for kind in (JobAvailable, JobAssigned, JobStarted, JobCompleted)
}


class QueueMessage(Struct, frozen=True):
    """One message of a scale set's queue. It comes again until it is acknowledged."""

    id: int
    statistics: Statistics | None
    jobs: list[AnyJobMessage]


class Registration(Struct, frozen=True):
    """A runner that GitHub expects. `config` holds its private key."""

    runner_id: int
    config: str

    def __repr__(self) -> str:
        return f"Registration(runner_id={self.runner_id})"


class ListedRunner(Struct, frozen=True):
    """A runner as the REST API lists it. `status` is "online" or "offline"."""

    id: int
    name: str
    status: str


class Listing(Struct, Generic[Body]):
    """The result of a search."""

    value: list[Body] = []


class _Envelope(Struct):
    id: int = field(name="messageid")
    type: str = field(default=_JOB_MESSAGES, name="messagetype")
    body: str = ""
    statistics: Statistics | None = None


class _JobOrigin(Struct):
    owner: str = field(default="", name="ownername")
    repository: str = field(default="", name="repositoryname")
    queue_time: datetime = field(default=datetime.min, name="queuetime")


def _normalise(value: object) -> object:
    if isinstance(value, dict):
        return {key.lower(): _normalise(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_normalise(item) for item in value if item is not None]
    return value


def _convert(reply: GitHubReply, value: object, kind: type[Body]) -> Body:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise reply.malformed(str(error)) from None


def _decode(reply: GitHubReply, text: bytes | str, kind: type[Body]) -> Body:
    try:
        value = _normalise(msgspec.json.decode(text))
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise reply.malformed(str(error)) from None
    return _convert(reply, value, kind)


def read_reply(reply: GitHubReply, kind: type[Body]) -> Body:
    return _decode(reply, reply.content, kind)


def _read_job(reply: GitHubReply, entry: dict[str, object], kind: type[AnyJobMessage]) -> AnyJobMessage:
    origin = _convert(reply, entry, _JobOrigin)
    queue_time = origin.queue_time.replace(tzinfo=origin.queue_time.tzinfo or UTC)
    repository = "/".join(filter(None, (origin.owner, origin.repository)))
    return _convert(reply, entry | {"repository": repository, "queued_at": max(queue_time.timestamp(), 0)}, kind)


def _read_jobs(reply: GitHubReply, body: str) -> Iterator[AnyJobMessage]:
    for entry in _decode(reply, body, list[dict[str, object]]):
        if kind := _JOB_TYPES.get(str(entry.get("messagetype"))):
            with _leaving_out_malformed():
                yield _read_job(reply, entry, kind)


@contextmanager
def _leaving_out_malformed() -> Iterator[None]:
    try:
        yield
    except MalformedReplyError as error:
        log.warning("a part of a scale set's message is left out: %s", error.message)


def read_queue_message(reply: GitHubReply) -> QueueMessage:
    """Leave out what is of an unknown type or cannot be read. A message that was refused would come again forever."""
    envelope = read_reply(reply, _Envelope)
    jobs = []
    if envelope.type == _JOB_MESSAGES and envelope.body not in ("", "null"):
        with _leaving_out_malformed():
            jobs = list(_read_jobs(reply, envelope.body))
    return QueueMessage(envelope.id, envelope.statistics, jobs)
