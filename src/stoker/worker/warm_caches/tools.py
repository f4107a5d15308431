"""The tools that have a warm cache, and the ways in which a user can give each a cache of their own."""

import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from msgspec import Struct

from stoker.config.settings import kept_folder

_XDG = "XDG_CACHE_HOME"


class CachingTool(Struct, frozen=True):
    name: str
    variable: str
    """Names the tool's cache."""
    default: str
    """Where the tool caches otherwise, relative to the home folder."""
    weaker_variables: tuple[str, ...]
    """These move the cache too, but `variable` would override them."""
    settings: dict[str, str] = {}
    """Further variables that go with the warm cache."""
    is_linked: bool = False
    """The tool is led to its warm cache by a link at `default`, and not by `variable`."""
    is_divisible: bool = False
    """The files and folders at the top of the cache can be evicted one by one."""


PIP = CachingTool("pip", "PIP_CACHE_DIR", ".cache/pip", (_XDG,))
# With hard links, a job that patches an installed package would patch the cache.
UV = CachingTool("uv", "UV_CACHE_DIR", ".cache/uv", (_XDG,), {"UV_LINK_MODE": "copy"})
INLINE_DEPENDENCIES = "# /// script"
"""The line that opens a script's list of its own dependencies. A job with such a script cannot share uv's cache.

uv keeps the script's environment in its cache, under the script's path. That path is the same in every sandbox, so jobs
of different commits would change each other's packages.
"""

TOOLS = (
    PIP,
    UV,
    # The token is beside the hub cache, and so stays in the job's home. A model that shares no file can be evicted.
    CachingTool(
        "huggingface",
        "HF_HUB_CACHE",
        ".cache/huggingface/hub",
        ("HUGGINGFACE_HUB_CACHE", "HF_HOME", _XDG),
        {"HF_HUB_DISABLE_SHARED_BLOBS": "1"},
        is_divisible=True,
    ),
    # CCACHE_DIR would override `cache_dir` in the job's ccache.conf, and would move that file into the shared folder.
    CachingTool("ccache", "CCACHE_DIR", ".cache/ccache", (_XDG,), is_linked=True),
    # Its entries hold absolute paths, so the cache must have the same path in every job.
    CachingTool("triton", "TRITON_CACHE_DIR", ".triton/cache", ("TRITON_HOME",), is_divisible=True),
)

RESTORES_CACHE = {
    "actions/setup-python": ("cache", "pip", PIP),
    "astral-sh/setup-uv": ("enable-cache", "true", UV),
}
"""With this value of this input, the action unpacks an archive into whichever folder the tool uses for its cache."""

CACHE_VARIABLES = frozenset(name for tool in TOOLS for name in (tool.variable, *tool.weaker_variables))
"""Every variable that moves one of the caches."""

_WEAKER = "|".join(sorted({name for tool in TOOLS for name in tool.weaker_variables}))
_SETS_WEAKER = re.compile(rf"""({_WEAKER})(?:["']|=(?![\\"']*\$\{{?\1\b(?!:?[-=][^}}])))""")
"""Matches a key of `env` and an assignment in a script, but not `echo NAME=$NAME`."""
_NAMES_DEFAULT = {
    tool.name: re.compile(re.escape(tool.default.removesuffix("/hub")) + r"(?![\w-]|/token)") for tool in TOOLS
}
_LISTS_ALL_CACHES = re.compile(r'(?:"|\\n) *~/\.cache/? *(?:"|\\n)')
"""Matches `~/.cache` as an action's input, or as a line of one. An archive of it must hold no link to a warm cache."""
_MOUNTS_ALL_CACHES = re.compile(r'-v(?:olume)?[ =][\\"]*(?:~|\$\{?HOME\}?)[\\"]*(?:/\.cache)?/?[\\"]*:')
"""Matches a container's mount of `~/.cache` or the home folder. In there a link to a warm cache would lead nowhere."""


def overlaps(first: Path, second: Path) -> bool:
    return first.is_relative_to(second) or second.is_relative_to(first)


def is_moved(tool: CachingTool, variables: Mapping[str, str]) -> bool:
    """Return whether the variables give the tool another cache."""
    return tool.variable in variables or any(variables.get(name) for name in tool.weaker_variables)


def _claimed_by_steps(steps: str) -> Iterator[CachingTool]:
    """Yield each tool whose cache the steps move, count on finding in its default place, or cannot share."""
    set_by_steps = {match[1] for match in _SETS_WEAKER.finditer(steps) if steps[match.start() - 1] not in "${"}
    takes_all_caches = ("~/.cache" in steps and _LISTS_ALL_CACHES.search(steps)) or _MOUNTS_ALL_CACHES.search(steps)
    for tool in TOOLS:
        if (
            set_by_steps.intersection(tool.weaker_variables)
            or (takes_all_caches and tool.default.startswith(".cache/"))
            or (tool is UV and INLINE_DEPENDENCIES in steps)
            or (_NAMES_DEFAULT[tool.name].search(steps) and tool.variable not in steps)
        ):
            yield tool


def unclaimed_tools(keep: Iterable[str], steps: str) -> list[CachingTool]:
    """Return the tools whose caches neither a `keep` folder nor the job's steps, given as JSON, take care of."""
    kept, claimed = list(map(kept_folder, keep)), list(_claimed_by_steps(steps))
    return [
        tool
        for tool in TOOLS
        if tool not in claimed and not any(overlaps(folder, Path.home() / tool.default) for folder in kept)
    ]
