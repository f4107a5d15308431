"""Finds absolute paths that a job needs and that this machine lacks, or does not let the job write to."""

import os
import re
from collections.abc import Iterator
from pathlib import PurePosixPath

from stoker.checks.obstacles.activities import Activity, Called
from stoker.checks.obstacles.installs import Installs, unguarded_calls
from stoker.checks.obstacles.model import Kind, Machine, Obstacle, Placement
from stoker.checks.obstacles.operands import needed_paths, written_paths

_LITERAL_PATH = re.compile(r"(?:/[\w.+@-]+)+/?")
_DIFFERENT_IN_A_JOB = re.compile(r"/(?:tmp|var/tmp|dev|proc|sys|run|stoker)(?:/|$)")


def _is_on_the_machine(path: str) -> bool:
    """Return whether what `plan` finds at this path is what the job would find."""
    return bool(_LITERAL_PATH.fullmatch(path)) and not _DIFFERENT_IN_A_JOB.match(path)


def _first_missing(path: str) -> PurePosixPath | None:
    """Return the outermost part of the path that does not exist."""
    whole = PurePosixPath(path)
    return next((part for part in (*reversed(whole.parents), whole) if not os.path.exists(part)), None)


def _check_needed(path: str, called: Called, installs: Installs) -> Iterator[Obstacle]:
    missing = _first_missing(path)
    if not missing or installs.may_provide(str(missing)):
        return
    kind: Kind
    if missing.is_relative_to("/home") and len(missing.parts) <= 3:  # no installer makes a user's home folder
        kind, is_sure = "home", not installs.anything
        hint = "use $HOME or $GITHUB_WORKSPACE in the workflow, or create that path"
    elif installs.anything or installs.system_packages or (installs.language_packages and missing.parent.name == "bin"):
        return
    else:
        kind, is_sure = "path", installs.nothing
        hint = "create that path, or run the job in a pool whose machines have it"
    lack = "which this machine lacks" if missing == PurePosixPath(path) else f"and this machine has no {missing}"
    yield called.place.obstacle(kind, called.certainty(is_sure), str(missing), f"it needs {path}, {lack}", hint)


def _check_written(path: str, called: Called, placement: Placement, machine: Machine) -> Iterator[Obstacle]:
    missing = _first_missing(path)
    changed = str(missing.parent) if missing else path
    changes_nothing = called.call.name == "mkdir" and not missing
    if not (changes_nothing or machine.can_write(changed)):
        message = f"it writes to {path}, and your user cannot change {changed}"
        setting = f"'sudo = \"throwaway\"' under {placement.table}"
        hint = f"let your user write there; or, for /opt and /usr/local/bin, set {setting}"
        yield called.place.obstacle("path", called.certainty(), changed, message, hint)


def check(activities: list[Activity], placement: Placement, machine: Machine) -> Iterator[Obstacle]:
    """Writes are not checked in a job that has `sudo`, which may give it any folder."""
    has_sudo = placement.runner.entry.sudo == "throwaway" or any(
        isinstance(activity, Called) and activity.call.name == "sudo" for activity in activities
    )
    for called, installs in unguarded_calls(activities):
        for path in filter(_is_on_the_machine, needed_paths(called)):
            yield from _check_needed(path, called, installs)
        if not (has_sudo or installs.anything):
            for path in filter(_is_on_the_machine, written_paths(called)):
                yield from _check_written(path, called, placement, machine)
