"""Finds paths that a job expects in a home folder, which on GitHub or the project's own runner would be there."""

import os
import re
from collections.abc import Iterator
from pathlib import PurePosixPath

from stoker.checks.obstacles.activities import Activity, Called
from stoker.checks.obstacles.installs import Installs
from stoker.checks.obstacles.model import Obstacle, Placement
from stoker.workflow.shell_calls import SHELLS, WRAPPERS

_PATH = re.compile(r"(?:--?[\w-]+=)?(?:~|\$HOME|\$\{HOME\}|(?P<home>/home/[\w.-]+))/(?P<rest>[\w.+@-][^\s:]*)")
_NEED_THEIR_FIRST_ARGUMENT = re.compile(r"source|\.|cd|pushd|cat|ls|cp|mv|python[\d.]*")
_NEED_NO_PATH = WRAPPERS.keys() | frozenset(
    "[ [[ test echo printf export rm mkdir touch tee sed grep docker podman ssh scp rsync".split()
)
_ENTERS_HOME = re.compile(r"(?:cd|pushd)(?: (?:~|\$HOME|\$\{HOME\})/?)?")
_MADE_BY_TOOLS = frozenset((".cache", ".ccache", ".config", ".docker", ".local", ".triton"))


def _paths(called: Called) -> Iterator[tuple[re.Match[str], bool]]:
    """Yield each path of a call that is in a home folder, with whether the call fails if nothing is there."""
    call = called.call
    if call.name in _NEED_NO_PATH:
        return
    reads_first = bool(_NEED_THEIR_FIRST_ARGUMENT.fullmatch(call.name) or SHELLS.fullmatch(call.name))
    operands = [word for word in call.words if not word.text.startswith("-")]
    for word in call.words:
        if match := _PATH.fullmatch(word.text):
            is_first = any(word is operand for operand in operands[: 1 + reads_first])
            if is_first or call.name not in ("cp", "mv", "ln"):
                yield match, is_first


def _is_kept(path: str, placement: Placement) -> bool:
    home = f"{placement.machine.home}/" if placement.machine else "~/"
    kept = (PurePosixPath(name.removeprefix("~/").removeprefix(home)) for name in placement.runner.entry.keep)
    return any(PurePosixPath(path).is_relative_to(folder) or folder.is_relative_to(path) for folder in kept)


def _check_call(called: Called, installs: Installs, placement: Placement) -> Iterator[Obstacle]:
    machine = placement.machine
    for match, is_needed in _paths(called):
        home, rest = match["home"], match["rest"]
        top = rest.partition("/")[0]
        if "$" in top or (not home and installs.may_provide(top)):
            continue
        if home:
            if machine and is_needed and not os.path.exists(home) and not installs.may_provide(home):
                message = f"it needs {home}/{rest}, and this machine has no {home}"
                hint = "use $HOME or $GITHUB_WORKSPACE in the workflow, or create that path"
                yield called.place.obstacle("home", called.certainty(not installs.anything), home, message, hint)
        elif top not in _MADE_BY_TOOLS and not _is_kept(rest, placement):
            is_sure = is_needed and installs.nothing
            if is_sure or (machine and not top.startswith(".") and os.path.exists(machine.home / rest)):
                message = f"it uses ~/{rest}, but a job's HOME is its own, and starts empty"
                hint = f"to let jobs use yours, add \"~/{top}\" to 'keep' under {placement.table}"
                yield called.place.obstacle("home", called.certainty(is_sure), f"~/{top}", message, hint)


def check(activities: list[Activity], placement: Placement) -> Iterator[Obstacle]:
    if not any(isinstance(activity, Called) and any(_paths(activity)) for activity in activities):
        return
    installs = Installs()
    for activity in activities:
        if isinstance(activity, Called) and _ENTERS_HOME.fullmatch(activity.call.command.text):
            return  # from here on, any relative path may be one in the home folder
        if isinstance(activity, Called) and not activity.is_guarded:
            yield from _check_call(activity, installs, placement)
        installs.add(activity)
