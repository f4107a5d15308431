"""Describes what belongs to one job in a container engine."""

import os
import zlib
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote

import msgspec
from msgspec import Struct, field
from msgspec.structs import replace

from stoker.containers import engine_records, sandboxed
from stoker.containers.engine import ContainerEngine
from stoker.errors import MachineError
from stoker.gpu.model import Gpu, sysroot

HOME_VARIABLES = ("HOME", "XDG_CACHE_HOME", "XDG_CONFIG_HOME", "XDG_DATA_HOME")
LOGIN_VARIABLES = ("DOCKER_CONFIG", "REGISTRY_AUTH_FILE")
USAGE_FILE = "usage"
"""The file in a scope's folder that records the images and containers that the job has used."""
_ADDRESS_VARIABLES = (
    *"DOCKER_HOST DOCKER_CONFIG DOCKER_CONTEXT DOCKER_CERT_PATH DOCKER_TLS DOCKER_TLS_VERIFY XDG_RUNTIME_DIR".split(),
    *"CONTAINER_HOST CONTAINER_CONNECTION CONTAINERS_CONF CONTAINERS_STORAGE_CONF".split(),
)


class RunnerCaches(Struct, frozen=True):
    """How a container of GitHub's runner gets the job's warm caches."""

    volumes: list[str]
    probe: list[str]
    """A command that creates the caches of the container's user, and prints their folder."""


class ContainerScope(Struct, frozen=True):
    """A job's token, GPUs and private folder. It is saved in that folder, where the shims read it at each call."""

    token: str
    gpus: list[Gpu] = field(name="cards")
    folder: str
    """Private to the job, and removed with it."""
    home: str | None
    """The job's private HOME, if it has one."""
    user: dict[str, str | None]
    """The variables by which an engine finds the user's own settings, images and logins."""
    sysroot: str
    shared_ledger: str
    docker_host: str = ""
    """DOCKER_HOST, before any step has changed it."""
    records_usage: bool = False
    """Whether a worker will want to know the images and containers that steps use."""
    runner_caches: RunnerCaches | None = None

    @classmethod
    def new(cls, token: str, gpus: Sequence[Gpu], folder: Path, home: Path | None = None) -> "ContainerScope":
        return cls(
            token,
            [replace(gpu, processes=()) for gpu in gpus],
            str(folder.absolute()),
            str(home) if home else None,
            {name: os.environ.get(name) for name in (*HOME_VARIABLES, *LOGIN_VARIABLES)} | {"HOME": str(Path.home())},
            str(sysroot()),
            str(engine_records.shared_file(token)),
            os.environ.get("DOCKER_HOST", ""),
        )

    @classmethod
    def load(cls, folder: Path) -> "ContainerScope | None":
        try:
            return msgspec.json.decode((folder / "claim.json").read_bytes(), type=cls)
        except FileNotFoundError:
            return None

    def narrowed_to(self, ids: Sequence[str]) -> "ContainerScope":
        """Return the scope with only these of its GPUs, as for an item of `stoker parallel`. Other ids are ignored."""
        return replace(self, gpus=[gpu for gpu in self.gpus if gpu.id in ids] or self.gpus)

    def save(self) -> None:
        draft = self.path("claim.draft")
        draft.write_bytes(msgspec.json.encode(self))
        draft.replace(draft.with_suffix(".json"))

    def path(self, name: str) -> Path:
        """Return a path in the job's private folder, which is created if necessary."""
        Path(self.folder).mkdir(0o700, parents=True, exist_ok=True)
        return Path(self.folder, name)

    @property
    def label(self) -> str:
        return f"{engine_records.LABEL}={self.token}"

    @property
    def suffix(self) -> str:
        return f"-stoker-{self.token[:8]}"

    def name(self, name: str) -> str:
        """Return the engine's name for a container or network that the job calls `name`."""
        return name.removeprefix("/").removesuffix(self.suffix) + self.suffix

    def _marker_name(self, kind: str, name: str) -> str:
        return f"{kind}-{quote(self.name(name), safe='', errors='surrogateescape')[:200]}"

    def adopt(self, kind: str, name: str) -> str:
        """Record that a name means the job's own container or network, even while none exists.

        Return the engine's name.
        """
        self.path(self._marker_name(kind, name)).touch()
        return self.name(name)

    def has(self, kind: str, name: str) -> bool:
        """Return whether the job has adopted a name."""
        return os.path.exists(os.path.join(self.folder, self._marker_name(kind, name)))

    def register(self, engine: ContainerEngine, restarts: bool = False) -> None:
        """Record that the job uses an engine, so that the clean-up looks there.

        An engine that does not answer raises an error and is not recorded, since it would keep the job's GPUs out of
        use. `restarts` says that a container with a restart policy is about to be created.
        """
        chosen = {name: os.environ.get(name) for name in (*_ADDRESS_VARIABLES, *HOME_VARIABLES)}
        entry = replace(engine, variables=chosen | engine.variables | {"REGISTRY_AUTH_FILE": None})
        entry = replace(entry, must_answer=restarts)
        key = f"{zlib.crc32(msgspec.json.encode(entry)):x}"
        if not self.has("engine", key):
            try:
                engine.list_words("ps", "--quiet", "--filter", f"label={self.label}")
            except MachineError as error:
                hint = f"check that {engine.kind.title()} is running, and that this user may use it"
                raise MachineError(error.message.rstrip("?."), hint) from None
            entry = entry.with_socket_address()
            entry = replace(entry, must_answer=restarts or entry.hides_its_processes(self.docker_host))
            engine_records.record(sandboxed.for_supervisor(entry), self.path(""), Path(self.shared_ledger))
            self.adopt("engine", key)
