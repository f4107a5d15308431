"""Leads one job's tools to their warm caches, on the host and in its containers."""

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

import msgspec

from stoker.config.warm_cache_paths import IN_CONTAINER, OWN, is_warm
from stoker.config.warm_caches import WarmCacheScope
from stoker.worker.warm_caches import folders
from stoker.worker.warm_caches.tools import TOOLS, CachingTool, is_moved, unclaimed_tools


class JobCaches:
    """The warm caches that a job is using."""

    def __init__(self, folder: Path, tools: list[CachingTool]) -> None:
        self.folder = folder
        self.own = f"{folder}/{OWN}"
        """The folder for the steps that run as Stoker's user."""
        self._tools = tools

    def offer(self, user_folder: str, home: Path | None, given: Mapping[str, str]) -> dict[str, str]:
        """Return the variables for the tools that `given` does not move, and make the links in the home folder.

        With no `home`, every tool gets a variable.
        """
        variables = {}
        for tool in self._tools:
            cache, link = f"{user_folder}/{tool.name}", home / tool.default if home and tool.is_linked else None
            if link:
                _remove_link(link)
            if is_moved(tool, given):
                continue
            if link:
                with suppress(OSError):
                    _link(link, cache)
            else:
                variables[tool.variable] = cache
                variables |= {name: value for name, value in tool.settings.items() if name not in given}
        return variables

    def volumes(self) -> list[str]:
        """Return the engine options that show the caches to a container."""
        return [f"--volume={self.folder}:{place}" for place in (self.folder, IN_CONTAINER)]

    def default_of(self, path: Path) -> str | None:
        """If the path is in a warm cache, return its counterpart in the tool's default place, relative to the home."""
        for top in (self.folder, Path(IN_CONTAINER)):
            parts = path.relative_to(top).parts[1:] if path.is_relative_to(top) else ()
            for tool in TOOLS:
                if parts[:1] == (tool.name,):
                    return "/".join((tool.default, *parts[1:]))
        return None

    def has(self, tool: CachingTool) -> bool:
        return tool in self._tools

    def withdraw(self, tool: CachingTool, home: Path, *environments: dict[str, str]) -> None:
        """Leave the tool with its default cache for the rest of the job."""
        if not self.has(tool):
            return
        self._tools = [other for other in self._tools if other is not tool]
        if tool.is_linked:
            _remove_link(home / tool.default)
        for variables in environments:
            if is_warm(variables.get(tool.variable, "")):
                del variables[tool.variable]

    def withdraw_all(self, home: Path) -> None:
        for tool in TOOLS:
            self.withdraw(tool, home)


def _link(link: Path, target: str) -> None:
    link.parent.mkdir(parents=True, exist_ok=True)
    link.symlink_to(target)


def _remove_link(link: Path) -> None:
    with suppress(OSError):
        if is_warm(os.readlink(link)):
            link.unlink()


def without_overridden(variables: dict[str, str]) -> dict[str, str]:
    """Return a process's variables without the warm caches that would override a place which the job has chosen."""
    overridden = {
        tool.variable
        for tool in TOOLS
        if any(variables.get(name) for name in tool.weaker_variables) and is_warm(variables.get(tool.variable, ""))
    }
    return {name: value for name, value in variables.items() if name not in overridden} if overridden else variables


UNAVAILABLE = (
    "This job runs without the warm caches: they are over their size limit until the jobs that use them have ended, "
    "or cannot be written."
)
_current: JobCaches | None = None


def current() -> JobCaches | None:
    """Return the warm caches of this worker's job. Like their lock, they belong to the whole process."""
    return _current


def start_using(scope: WarmCacheScope | None, store: Path, keep: Iterable[str], steps: object) -> None:
    """Take the job's warm caches, if they can be had now, for the rest of the worker's life.

    `steps` is whatever describes the job's steps and its container, and can be written as JSON.
    """
    global _current
    for folder in folders.shared_folders(scope, store):
        if folders.hold(folder):
            _current = JobCaches(folder, unclaimed_tools(keep, msgspec.json.encode(steps).decode()))
            for tool in TOOLS:
                if tool.is_linked:  # no tool creates the target of a link
                    with suppress(OSError):
                        os.mkdir(f"{_current.own}/{tool.name}")
