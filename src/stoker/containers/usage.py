"""Records the images that a job runs, and the software in the containers that its steps start.

A step may remove a container or an image at any time, so the shim looks before it passes such a call on. The record is
a file in the job's scope, which the worker reads when the job ends. Nothing here makes a call fail.
"""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from stoker.containers.arguments import MissingValueError, split
from stoker.containers.creation import SWITCHES
from stoker.containers.engine import PING_TIMEOUT, ContainerEngine
from stoker.containers.job_scope import USAGE_FILE, ContainerScope
from stoker.errors import MachineError
from stoker.installed.file_readers import ShellReader
from stoker.installed.model import Installation

_MAX_CONTAINERS = 4
_ENDING_VERBS = ("down", "kill", "pause", "remove", "rm", "stop")
_IMAGE_ID = re.compile(r"sha256:[0-9a-f]+|[0-9a-f]{12,64}:latest")
"""A step knows an image by its id when it has just built it."""
_ENGINE_ADDRESS = ("DOCKER_HOST", "DOCKER_CONTEXT", "CONTAINER_HOST")


class _ImageWanted(Struct, tag=True):
    """An image that the engine may still have to pull."""

    name: str
    engine: ContainerEngine


class _ImageSeen(Struct, tag=True):
    name: str
    digest: str


class _ImageBuilt(Struct, tag=True):
    name: str


class _CommandRun(Struct, tag=True):
    """A step has run a command in a container, and may have installed something."""

    engine: ContainerEngine


class _ContainersSeen(Struct, tag=True):
    installed: dict[str, list[Installation]]
    """By the name of the container's image."""


_Entry = _ImageWanted | _ImageSeen | _ImageBuilt | _CommandRun | _ContainersSeen


def _with_tag(name: str) -> str:
    return name if ":" in name.rpartition("/")[2] else f"{name}:latest"


def _without_docker_hub(name: str) -> str:
    """Podman writes out the registry that Docker leaves implied."""
    return name.removeprefix("docker.io/").removeprefix("library/")


def repository_of(image: str) -> str:
    """Return an image's name without its tag or digest."""
    return _without_docker_hub(_with_tag(image.partition("@")[0]).rpartition(":")[0])


def _inspect(engine: ContainerEngine, kind: str, *names: str) -> list[dict[str, Any]]:
    with suppress(MachineError, msgspec.DecodeError):
        done = engine.run(kind, "inspect", "--", *names, timeout=PING_TIMEOUT)
        return msgspec.json.decode(done.stdout, type=list[dict[str, Any]])
    return []


def _digest(engine: ContainerEngine, name: str) -> str:
    """Return the digest by which the image's registry knows it, or else its id, or an empty string if it is absent."""
    for image in _inspect(engine, "image", name):
        known = (entry.partition("@") for entry in image.get("RepoDigests") or ())
        wanted = repository_of(name)
        digests = sorted(digest for repository, _, digest in known if repository.endswith(wanted))
        if image.get("Digest") in digests:  # Podman lists the digests of both a platform and its index
            return str(image["Digest"])
        return str(digests[0]) if digests else f"sha256:{image.get('Id', '').removeprefix('sha256:')}"
    return ""


def _built_tags(args: Sequence[str]) -> list[str]:
    """Return the tags of a build. Its other options are too many to parse."""
    following = [value for option, value in pairwise(args) if option in ("-t", "--tag")]
    return following + [word.partition("=")[2] for word in args if word.startswith(("-t=", "--tag="))]


class ContainerUsage:
    """The record of one job, as of the moment it is opened."""

    def __init__(self, scope: ContainerScope) -> None:
        self._scope = scope
        self._digests: dict[str, str] = {}
        self._wanted: dict[str, ContainerEngine] = {}
        self._built: set[str] = set()
        self._changed_engine: ContainerEngine | None = None
        self.installed: dict[str, list[Installation]] = {}
        """What the containers that steps started hold, by the name of the image."""
        with suppress(OSError), open(f"{scope.folder}/{USAGE_FILE}", "rb") as file:
            for line in file:
                with suppress(msgspec.DecodeError):
                    self._apply(msgspec.json.decode(line, type=_Entry))

    def _apply(self, entry: _Entry) -> None:
        match entry:
            case _ImageWanted():
                self._wanted[entry.name] = entry.engine
            case _ImageSeen():
                self._wanted.pop(entry.name, None)
                self._digests[entry.name] = entry.digest
            case _ImageBuilt():
                self._built.add(entry.name)
            case _CommandRun():
                self._changed_engine = entry.engine
            case _ContainersSeen():
                self._changed_engine = None
                self.installed |= entry.installed

    def _add(self, entry: _Entry) -> None:
        self._apply(entry)
        with suppress(OSError, UnicodeError), self._scope.path(USAGE_FILE).open("ab", buffering=0) as file:
            file.write(msgspec.json.encode(entry) + b"\n")

    @property
    def images(self) -> dict[str, str]:
        """The digest of each image, apart from those that the job built, which follow its commit."""
        pulled = (name for name in self._digests if name not in self._built and not _IMAGE_ID.fullmatch(name))
        return {_without_docker_hub(name): self._digests[name] for name in pulled}

    def note_image(self, engine: ContainerEngine, name: str, may_change: bool = False) -> None:
        """Record that an image is about to run. `may_change` says that the same call may first pull it again."""
        name = _with_tag(name)
        if name in self._built or (name in self._digests and not may_change):
            return
        if not may_change and (digest := _digest(engine, name)):
            self._add(_ImageSeen(name, digest))
        else:
            self._add(_ImageWanted(name, engine))

    def note_call(
        self, engine: ContainerEngine, words: Sequence[str], services: Iterable[dict[str, Any]] | None = None
    ) -> None:
        """Record what a step's call is about to do. `words` start at the subcommand.

        For a call of Compose, `services` are those that it may start.
        """
        address = {name: engine.environment().get(name) for name in _ENGINE_ADDRESS}
        engine = replace(engine, variables=address | engine.variables)
        is_grouped = words[0] in ("buildx", "builder", "container", "image") and len(words) > 1
        verb, *args = words[1:] if is_grouped else words
        self._find_pulled_images()
        for service in services or ():
            if "build" in service:
                self._add(_ImageBuilt(_with_tag(service["image"])))
            elif "image" in service:
                may_change = "pull_policy" in service or any(word.startswith("--pull") for word in args)
                self.note_image(engine, service["image"], may_change)
        if verb == "exec" and not self._changed_engine:
            self._add(_CommandRun(engine))
        elif verb in _ENDING_VERBS:
            self._look_into_containers()
        elif services is None:
            self._note_images_of_call(engine, verb, args)

    def _note_images_of_call(self, engine: ContainerEngine, verb: str, args: Sequence[str]) -> None:
        if verb in ("run", "create"):
            with suppress(MissingValueError):
                line = split(args, SWITCHES)
                for name in line.operands[:1]:
                    self.note_image(engine, name, may_change=bool({"always", "newer"} & set(line.values("--pull"))))
        elif verb == "build":
            for name in _built_tags(args):
                self._add(_ImageBuilt(_with_tag(name)))
        elif args and (verb == "commit" or (verb == "tag" and _with_tag(args[0]) in self._built)):
            self._add(_ImageBuilt(_with_tag(args[-1])))

    def _find_pulled_images(self) -> None:
        for name, engine in list(self._wanted.items()):
            if digest := _digest(engine, name):
                self._add(_ImageSeen(name, digest))

    def _look_into_containers(self) -> None:
        """List the software in the job's running containers, if a step has run a command in one since the last look."""
        if not (engine := self._changed_engine):
            return
        running: list[str] = []
        with suppress(MachineError):
            running = engine.list_words("ps", "--quiet", "--filter", f"label={self._scope.label}", timeout=PING_TIMEOUT)
        containers = _inspect(engine, "container", *running) if running else []
        started_by_steps = [
            found for found in containers if found.get("Name", "").lstrip("/") != self._scope.name("job")
        ]
        installed = {}
        for container in sorted(started_by_steps, key=lambda found: found.get("Created", ""))[-_MAX_CONTAINERS:]:
            with suppress(OSError, LookupError):
                installed[container["Config"]["Image"]] = _find_in_container(engine, container)
        self._add(_ContainersSeen(installed))

    def finish(self) -> None:
        """Look at whatever the job's last calls have left."""
        self._find_pulled_images()
        self._look_into_containers()


def container_reader(engine: ContainerEngine, container: str) -> ShellReader:
    """Return a reader of the files in a running container."""
    return ShellReader(engine.command("exec", "--interactive", "--workdir=/", container, "sh"), engine.environment())


def _find_in_container(engine: ContainerEngine, container: dict[str, Any]) -> list[Installation]:
    """A package that was built from a mounted folder counts as the project's own."""
    from stoker.installed.search import find_installed

    variables = dict(line.partition("=")[::2] for line in container["Config"].get("Env") or ())
    mounted = [mount["Destination"] for mount in container.get("Mounts") or () if mount.get("Type") == "bind"]
    return find_installed(container_reader(engine, container["Id"]), {"HOME": "/root"} | variables, mounted)
