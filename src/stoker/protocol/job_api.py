"""The job API: the requests that a worker can send to the engine about its own job, and their replies."""

from collections.abc import Iterable
from typing import Annotated, Literal, TypeAlias

from msgspec import Meta, Struct

from stoker.protocol.events import Message

CHUNK = 1024 * 1024
MAX_ITEMS = 500_000
MAX_ITEM_SECONDS = 10**9
CONTAINER_ROOT = "/__w"
"""The root of a job's folders as a job container shows them, which is the same for all such jobs."""
SEEN_FROM_CONTAINER = "container:"
"""The prefix for the host's root of such a job. What a host job has made under that root is of no use to it."""


def join_roots(roots: Iterable[str]) -> str:
    return "\n".join(roots)


def split_roots(text: str) -> list[str]:
    return text.split("\n") if text else []


class Blob(Struct, frozen=True):
    """Stored bytes. The handle is valid only for the job that was given it."""

    handle: int
    size: int


class ByteSpan(Struct, frozen=True, order=True, array_like=True):
    """A range of bytes in a blob or an upload."""

    offset: int
    size: int

    @property
    def end(self) -> int:
        return self.offset + self.size


class ReadBlob(Message, frozen=True):
    """Read part of a blob. The reply is up to CHUNK bytes."""

    handle: int
    offset: int
    size: int = CHUNK


class StartUpload(Message, frozen=True):
    """Start an upload. The reply is its handle. An upload that is never saved is dropped with its job."""


class WriteUpload(Message, frozen=True):
    handle: int
    offset: int
    data: bytes


class ArrangeUpload(Message, frozen=True):
    """Keep only these parts of an upload, in this order. The reply is its size."""

    handle: int
    spans: list[ByteSpan]


class GitLogin(Struct, frozen=True, omit_defaults=True):
    """The credentials that a step fetches with. The engine never stores them."""

    token: str = ""
    is_job_token: bool = False
    """Whether it is the job's GITHUB_TOKEN, which a step has without asking for it."""
    ssh_key: str = ""
    ssh_known_hosts: str = ""
    ssh_strict: bool = True
    ssh_user: str = "git"
    server: str = ""
    """The server that the step names, if any."""


NO_LOGIN = GitLogin()


class GetSource(Message, frozen=True):
    """Get a repository's commit for a checkout.

    An empty `ref` is the run's commit, or another repository's default branch.
    """

    repository: str
    ref: str
    depth: int
    tags: bool = False
    explicit_tags: bool = False
    """Fetch tags by name, as actions/checkout does since 6.0.2. `tags` then means all tags, and not only those in the
    fetched history, and the run's own tag keeps its annotation."""
    login: GitLogin = NO_LOGIN


class GetSubmodule(Message, frozen=True):
    """Get a submodule, with the same reply as `GetSource`. `parent` is the handle of the repository that holds it."""

    parent: int
    path: str
    url: str
    commit: str
    depth: int
    login: GitLogin = NO_LOGIN


class RepositorySource(Struct, frozen=True):
    """The reply to `GetSource`: a commit, with the git pack and the refs that a checkout needs."""

    handle: int
    commit: str
    ref: str
    url: str
    pack: Blob
    shallow: list[str]
    refs: dict[str, str]
    note: str = ""
    complete_prefixes: list[str] = []
    """The source has no other refs whose names start with one of these."""
    token_server: str = ""
    """The server at which the checkout may use the step's token."""
    default_branch: str = ""
    """For a submodule, the default branch of its `origin`, if that is known."""


class GetAction(Message, frozen=True):
    """Get an action's files. With no repository, they come from the run's own commit."""

    repository: str
    ref: str
    login: GitLogin = NO_LOGIN


class ActionArchive(Struct, frozen=True):
    """The reply to `GetAction`: a commit's files, below one top folder."""

    commit: str
    tar: Blob
    note: str = ""


class GetLfsObject(Message, frozen=True):
    """Get a Git LFS object. The reply is a `Blob`."""

    source: int
    oid: str
    login: GitLogin = NO_LOGIN


class GetUv(Message, frozen=True):
    """Get the engine's uv as a `Blob`.

    It is too large to send to every remote machine, so a worker asks when it needs it.
    """

    program: Literal["uv", "uvx"]
    platform: str


class GetNode(Message, frozen=True):
    """Get the engine's Node with its libraries, as a `Blob` of a .tar.gz. It is empty if there is none for this CPU."""

    cpu: str


class StoredArtifact(Struct, frozen=True):
    id: int
    name: str
    digest: str
    """The SHA-256 of what was uploaded."""
    blob: Blob
    """A zip file."""
    created_at: float
    raw_file: ByteSpan | None = None
    """Where the blob holds the artifact's only file, if that was uploaded without an archive."""
    url: str = ""
    """Where the service's pages offer it, if they have a public address."""

    @property
    def file_name(self) -> str:
        """The name of the file that a download gives."""
        return self.name if self.raw_file else f"{self.name}.zip"


class CheckArtifact(Message, frozen=True):
    """Check an artifact's name. The reply is the name that an upload would get, or the error that would refuse it."""

    name: str


class SaveArtifact(Message, frozen=True):
    """Save an upload as an artifact. The reply is the artifact."""

    upload: int
    name: str
    overwrite: bool = False
    retention_days: int = 0
    digest: str = ""
    """The SHA-256 that the upload must have."""
    is_zip: bool = True
    """If False, the upload is the artifact's only file."""
    append: bool = False
    """Add it to the run's artifacts of the same name, as actions/upload-artifact did before version 4."""


class DeleteArtifact(Message, frozen=True):
    """Delete an artifact of this run. The reply is how many were deleted."""

    id: int


class ListArtifacts(Message, frozen=True):
    """List the artifacts of this run, or of another run of the same repository."""

    run: int | None = None


class GetArtifactTraffic(Message, frozen=True):
    """Ask which artifacts this job has uploaded and downloaded. The reply is an `ArtifactTraffic`."""


class ArtifactTraffic(Struct, frozen=True):
    uploaded: dict[str, Blob]
    """This job's artifacts that still exist, by name."""
    downloaded: list[Blob]
    """The artifacts that it read, even if they have been deleted since."""


class SaveReports(Message, frozen=True):
    """Save the job's reports, which the upload holds as MessagePack. The reply is None."""

    upload: int


class FindCache(Message, frozen=True):
    """Look up a cache entry. The reply is a `CacheMatch`, or None."""

    keys: tuple[str, ...]
    version: str
    roots: tuple[str, ...] = ()
    """The roots of the job's folders. It gets no entry that names another."""
    annotate_refusal: bool = False
    """Have the engine annotate the job with a refusal, for a caller that has no log."""


class ListCacheVersions(Message, frozen=True):
    """List the versions that start with the prefix, among the cache entries that the job may read."""

    prefix: str


class CacheMatch(Struct, frozen=True):
    key: str
    blob: Blob | None
    refusal: str = ""
    """If there is no blob, why the job may not restore the entry."""

    def explain_refusal(self) -> str:
        return f"The cache {self.key} is not restored: {self.refusal}."


class CheckCache(Message, frozen=True):
    """Ask whether a cache entry would be new."""

    key: str
    version: str
    roots: tuple[str, ...] = ()


class SaveCache(Message, frozen=True):
    """Save an upload as a cache entry. The reply is the new entry's id, or 0 if it exists already."""

    upload: int
    key: str
    version: str
    roots: tuple[str, ...] = ()


class GetItemTimes(Message, frozen=True):
    """Get the seconds of those items whose time is known, by item.

    `command` is the template that `stoker parallel` runs. Without it, all jobs of the run get the same answer.
    """

    items: Annotated[list[str], Meta(max_length=MAX_ITEMS)]
    command: str = ""


class SaveItemTimes(Message, frozen=True):
    """Record how long a command took for each item. The reply is None."""

    times: Annotated[dict[str, Annotated[float, Meta(ge=0, le=MAX_ITEM_SECONDS)]], Meta(max_length=MAX_ITEMS)]
    command: str


class SettleShard(Message, frozen=True):
    """Say which of the items a leg has computed as its shard. The reply lists those that it is to run."""

    items: Annotated[list[str], Meta(max_length=MAX_ITEMS)]
    shard: Annotated[list[str], Meta(max_length=MAX_ITEMS)]


class HandleGpuFaults(Message, frozen=True):
    """Say that the job itself keeps its work off these GPUs if they break, so it need not be cancelled for that.

    Each call replaces the one before. The reply is None.
    """

    gpus: Annotated[tuple[Annotated[str, Meta(max_length=256)], ...], Meta(max_length=1024)]


class CancelRuns(Message, frozen=True):
    """Cancel the superseded runs of this branch. The reply is their ids."""

    workflows: tuple[str, ...]
    """File names; `all`; or none, for this run's workflow."""
    ignore_sha: bool = False
    all_but_latest: bool = False
    only_status: str = ""
    force: bool = False


class GetCredentials(Message, frozen=True):
    """Get the job's secrets and token. The reply is a `Credentials`."""


class Credentials(Struct, frozen=True):
    secrets: dict[str, str] = {}
    """Including GITHUB_TOKEN, if there is one."""
    masks: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    """About anything that the job asks for and does not get."""
    token_lifetime: float = 0
    """Seconds until GITHUB_TOKEN expires, or 0 if it is not one that `RenewToken` can replace."""


class RenewToken(Message, frozen=True):
    """Get a new GITHUB_TOKEN with the same permissions. The reply is a `JobToken`."""


class JobToken(Struct, frozen=True):
    """A GITHUB_TOKEN, which is empty if the job gets none."""

    text: str = ""
    lifetime: float = 0
    """Seconds until it expires, or 0 if Stoker knows of no end."""


class RegisterRunner(Message, frozen=True):
    """Register a one-shot runner with GitHub. The reply is its just-in-time configuration, or "" if none is wanted."""


JobApiRequest: TypeAlias = (
    ReadBlob
    | StartUpload
    | WriteUpload
    | ArrangeUpload
    | GetSource
    | GetSubmodule
    | GetAction
    | GetLfsObject
    | GetUv
    | GetNode
    | CheckArtifact
    | SaveArtifact
    | DeleteArtifact
    | ListArtifacts
    | GetArtifactTraffic
    | SaveReports
    | FindCache
    | ListCacheVersions
    | CheckCache
    | SaveCache
    | GetItemTimes
    | SaveItemTimes
    | SettleShard
    | HandleGpuFaults
    | CancelRuns
    | GetCredentials
    | RenewToken
    | RegisterRunner
)
