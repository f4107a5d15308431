"""The job API: all that a worker can ask of the engine. A connection reaches its own job alone."""

from typing import Literal, TypeAlias

from msgspec import Struct

from stoker.protocol.events import Message

CHUNK = 1024 * 1024


class Blob(Struct, frozen=True):
    """Stored bytes. The handle means something only to the job that was given it."""

    handle: int
    size: int


class Span(Struct, frozen=True, order=True, array_like=True):
    offset: int
    size: int

    @property
    def end(self) -> int:
        return self.offset + self.size


class ReadBlob(Message, frozen=True):
    """Answered with up to CHUNK bytes."""

    handle: int
    offset: int
    size: int = CHUNK


class StartUpload(Message, frozen=True):
    """Answered with a handle. An upload that is never saved is dropped with its job."""


class WriteUpload(Message, frozen=True):
    handle: int
    offset: int
    data: bytes


class ArrangeUpload(Message, frozen=True):
    """Keeps only these parts of an upload, in this order. Answered with its size."""

    handle: int
    spans: list[Span]


class GetSource(Message, frozen=True):
    """Answered with a Source. An empty `ref` is the run's commit, or another repository's default branch."""

    repository: str
    ref: str
    depth: int
    tags: bool = False


class GetSubmodule(Message, frozen=True):
    """Answered with a Source. `parent` is the handle of the Source that holds the submodule."""

    parent: int
    path: str
    url: str
    commit: str
    depth: int


class Source(Struct, frozen=True):
    handle: int
    commit: str
    ref: str
    url: str
    pack: Blob
    shallow: list[str]
    refs: dict[str, str]
    note: str = ""


class GetAction(Message, frozen=True):
    """Answered with a Tree. With no repository, it is the run's own commit."""

    repository: str
    ref: str


class Tree(Struct, frozen=True):
    """A commit's files, below one top folder."""

    commit: str
    tar: Blob
    note: str = ""


class GetLfsObject(Message, frozen=True):
    """Answered with a Blob."""

    source: int
    oid: str


class GetUv(Message, frozen=True):
    """Answered with a Blob. A worker on another machine asks, since uv is too large to be sent there unwanted."""

    program: Literal["uv", "uvx"]
    platform: str


class Artifact(Struct, frozen=True):
    id: int
    name: str
    digest: str
    blob: Blob
    created_at: float


class CheckArtifact(Message, frozen=True):
    """Answered with the name that an upload would get, or with why it would be refused."""

    name: str


class SaveArtifact(Message, frozen=True):
    """Answered with an Artifact."""

    upload: int
    name: str
    overwrite: bool = False
    retention_days: int = 0
    digest: str = ""
    """The SHA-256 that the upload must have."""
    is_zip: bool = True
    """Otherwise the upload is the artifact's one file."""


class DeleteArtifact(Message, frozen=True):
    """One of this run. Answered with how many were deleted."""

    id: int


class ListArtifacts(Message, frozen=True):
    """Answered with Artifacts: of this run, or of another run of the same repository."""

    run: int | None = None


class GetArtifactTraffic(Message, frozen=True):
    """Answered with an ArtifactTraffic."""


class ArtifactTraffic(Struct, frozen=True):
    uploaded: dict[str, Blob]
    """This job's artifacts that still exist, by name."""
    downloaded: list[Blob]
    """Those that it read, even if they have been deleted since."""


class SaveReports(Message, frozen=True):
    """The upload holds the job's reports, as MessagePack. Answered with nothing."""

    upload: int


class FindCache(Message, frozen=True):
    """Answered with a CacheHit, or nothing."""

    keys: tuple[str, ...]
    version: str


class ListCacheVersions(Message, frozen=True):
    """Answered with those that start with the prefix, of the entries that the job may read."""

    prefix: str


class CacheHit(Struct, frozen=True):
    key: str
    blob: Blob


class CheckCache(Message, frozen=True):
    """Answered with whether the entry would be new."""

    key: str
    version: str


class SaveCache(Message, frozen=True):
    """Answered with the new entry's id, or with 0 if there is one already."""

    upload: int
    key: str
    version: str


class CancelRuns(Message, frozen=True):
    """Cancels superseded runs of this branch. Answered with their ids."""

    workflows: tuple[str, ...]
    """File names; `all`; or none, for this run's workflow."""
    ignore_sha: bool = False
    all_but_latest: bool = False
    only_status: str = ""


class GetCredentials(Message, frozen=True):
    """Answered with Credentials."""


class Credentials(Struct, frozen=True):
    secrets: dict[str, str] = {}
    """With GITHUB_TOKEN, if there is one."""
    masks: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    """Of what the job asks for and does not get."""


Request: TypeAlias = (
    ReadBlob
    | StartUpload
    | WriteUpload
    | ArrangeUpload
    | GetSource
    | GetSubmodule
    | GetAction
    | GetLfsObject
    | GetUv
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
    | CancelRuns
    | GetCredentials
)
