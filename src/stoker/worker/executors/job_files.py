"""Access to a job's files as its steps see them. Built-in actions need this, since they run in the worker."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path

from stoker.worker.files import globs
from stoker.worker.job_containers.lazy_runtime import LazyRuntime
from stoker.worker.workspace import JobFolders


class JobFiles:
    """The files of a job whose steps see the same files as the worker. Other executors override what differs."""

    def __init__(self, folders: JobFolders, containers: LazyRuntime) -> None:
        self._folders = folders
        self._containers = containers

    def inside(self, value: str | Path) -> str:
        """Translate a path of the host to the one that steps see. Any other value is returned unchanged."""
        return str(value)

    def outside(self, path: str) -> str | Path | None:
        """Translate a path that steps see to the host's. Return None if it does not exist on the host."""
        return path

    def readable(self, path: Path) -> Path:
        """Return a path at which the worker can open one of the job's files."""
        return path

    def provide(self, *tools: Path) -> None:
        """Make files of the tool cache available to steps."""

    def reading(
        self, patterns: list[globs.GlobPattern], follow: bool, keep_links: bool = False
    ) -> AbstractContextManager[globs.PathResolver | None]:
        """Provide the resolver for a glob search. Any copies that it makes last until the end of the block."""
        return nullcontext()

    def writing(self, path: Path) -> AbstractContextManager[Path]:
        """Provide the host path to write to, so that steps find the file or folder at `path` after the block."""
        return nullcontext(path)

    def checking_out(self, folder: Path, clean: bool) -> AbstractContextManager[Path]:
        """Provide the folder in which the worker may run git for a checkout into `folder`, a real path of the host."""
        return nullcontext(folder)

    def hash_files(self, lines: list[str], follow: bool) -> str:
        """Return the value of `hashFiles()` for these patterns."""
        workspace = self._folders.workspace
        patterns = globs.parse(_translate_patterns(lines, self.on_host), workspace, self._folders.home)
        with suppress(PermissionError):
            return globs.hash_files(patterns, workspace, follow)
        with self._containers.own_files():
            return globs.hash_files(patterns, workspace, follow)

    def on_host(self, path: str) -> str:
        """Return the host's form of a path in the job's folders, which a workflow may have written in either form."""
        return str(self.outside(path) or path) if path.startswith("/") else path

    def resolve(self, written: str) -> Path:
        """Return the absolute path, as steps see it, for a path in an action's input."""
        if written == "~" or written.startswith("~/"):
            return Path(self.inside(self._folders.home) + written[1:])
        return Path(self.inside(self._folders.workspace), self.inside(written))

    def patterns(self, lines: Iterable[str]) -> list[globs.GlobPattern]:
        """Parse glob patterns into the paths that steps see."""
        translated = _translate_patterns(map(str.strip, lines), self.inside)
        return globs.parse(translated, self.resolve("."), self.resolve("~"))


def _translate_patterns(lines: Iterable[str], translate: Callable[[str], str]) -> list[str]:
    return ["!" + translate(line[1:]) if line.startswith("!") else translate(line) for line in lines]
