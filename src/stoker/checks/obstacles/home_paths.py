"""Finds paths that a job expects under `~`, which on GitHub or the project's own runner would be there."""

import os
import re
from collections.abc import Iterator
from itertools import takewhile
from pathlib import PurePosixPath

from stoker.checks.obstacles.activities import Activity, Called
from stoker.checks.obstacles.installs import Installs, unguarded_calls
from stoker.checks.obstacles.model import Obstacle, Placement
from stoker.checks.obstacles.operands import needed_paths, written_paths
from stoker.workflow.shell_calls import WRAPPERS

_PATH = re.compile(r"(?:--?[\w-]+=)?(?:~|\$HOME|\$\{HOME\})/(?P<rest>[\w.+@-][^\s:]*)")
_NEED_NO_PATH = WRAPPERS.keys() | frozenset(
    "[ [[ test echo printf export rm sed grep docker podman ssh scp rsync".split()
)
_ENTERS_HOME = re.compile(r"(?:cd|pushd)(?: (?:~|\$HOME|\$\{HOME\})/?)?")
_MADE_BY_TOOLS = frozenset((".cache", ".ccache", ".config", ".docker", ".local", ".triton"))


def _is_kept(path: str, placement: Placement) -> bool:
    home = f"{placement.machine.home}/" if placement.machine else "~/"
    kept = (PurePosixPath(name.removeprefix("~/").removeprefix(home)) for name in placement.runner.entry.keep)
    return any(PurePosixPath(path).is_relative_to(folder) or folder.is_relative_to(path) for folder in kept)


def _is_missed(word: str, rest: str, called: Called, installs: Installs, placement: Placement) -> bool:
    """Return whether the job is likely to miss the path that a word of its call names. `rest` follows `~/` in it."""
    needed = needed_paths(called)
    if word in needed and installs.nothing:
        return True
    is_run = word == needed[0] or (word in needed and called.call.name in ("source", "."))
    if is_run and not installs.anything:  # a package manager puts no program or script there
        return True
    machine = placement.machine
    return machine is not None and not rest.startswith(".") and os.path.exists(machine.home / rest)


def _check_call(called: Called, installs: Installs, placement: Placement) -> Iterator[Obstacle]:
    for word in (word.text for word in called.call.words):
        if not (match := _PATH.fullmatch(word)) or word in written_paths(called):
            continue
        rest = match["rest"]
        top = rest.partition("/")[0]
        if "$" in top or top in _MADE_BY_TOOLS or installs.may_provide(top) or _is_kept(rest, placement):
            continue
        if _is_missed(word, rest, called, installs, placement):
            certainty = called.certainty(installs.nothing and word in needed_paths(called))
            message = f"it uses ~/{rest}, but a job's HOME is its own, and starts empty"
            hint = f"to let jobs use yours, add \"~/{top}\" to 'keep' under {placement.table}"
            yield called.place.obstacle("home", certainty, f"~/{top}", message, hint)


def _stays_out_of_home(activity: Activity) -> bool:
    return not (isinstance(activity, Called) and _ENTERS_HOME.fullmatch(activity.call.command.text))


def check(activities: list[Activity], placement: Placement) -> Iterator[Obstacle]:
    """The search ends where the job enters its home folder, since any relative path may then be one in it."""
    for called, installs in unguarded_calls(takewhile(_stays_out_of_home, activities)):
        if called.call.name not in _NEED_NO_PATH:
            yield from _check_call(called, installs, placement)
