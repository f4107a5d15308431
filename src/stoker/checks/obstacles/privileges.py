"""Finds calls of `sudo` that would be refused, and a required sandbox that cannot be had."""

from collections.abc import Iterator

from stoker.checks.obstacles.activities import Activity, Called, Used
from stoker.checks.obstacles.model import Obstacle, Place, Placement
from stoker.errors import StokerError

_ACTIONS_THAT_NEED_SUDO = ("awalsh128/cache-apt-pkgs-action", "easimon/maximize-build-space", "jimver/cuda-toolkit")


def _why_refused(placement: Placement, is_real: bool) -> StokerError | None:
    """Return why a job on the host cannot use `sudo`, or None if it can or that is unknown."""
    entry, machine, table = placement.runner.entry, placement.machine, placement.table
    if is_real:
        is_missing = machine and not machine.has_program("sudo")
        return StokerError("it is not on this machine's PATH", "install it") if is_missing else None
    others = f"set an 'image' under {table}, or allow the machine's real sudo with --allow-sudo"
    if entry.sudo is False:
        return StokerError(f"{table} has 'sudo = false'", f"remove that, {others}")
    if entry.sandbox is False:
        return StokerError(f"a throwaway root needs a sandbox, and {table} has none", f"turn it on, {others}")
    if machine and (error := machine.sandbox_error() or machine.throwaway_root_error()):
        return StokerError(f"there is no throwaway root here: {error.message}", f"{error.hint}; or {others}")
    return None


def _check_required_sandbox(placement: Placement, is_real: bool, runs_on: Place) -> Iterator[Obstacle]:
    if is_real:
        error: StokerError | None = StokerError("real sudo rules one out", "do without --allow-sudo and 'sudo = true'")
    else:
        error = placement.machine.sandbox_error() if placement.machine else None
    if error:
        message = f"{placement.table} requires a sandbox, but {error.message}"
        yield runs_on.obstacle("sandbox", "certain", placement.runner.label, message, error.hint)


def check(activities: list[Activity], placement: Placement, allow_sudo: bool, runs_on: Place) -> Iterator[Obstacle]:
    """`command -v sudo` is no guard, since what refuses `sudo` is itself a program of that name."""
    if placement.is_rented:
        return
    is_real = allow_sudo or placement.runner.entry.sudo is True
    if placement.runner.entry.sandbox == "required":
        yield from _check_required_sandbox(placement, is_real, runs_on)
    for activity in activities:
        if isinstance(activity, Called) and activity.call.name == "sudo" and not activity.call.is_inline:
            what, certainty = "it calls sudo", activity.certainty()
        elif isinstance(activity, Used) and activity.action.name in _ACTIONS_THAT_NEED_SUDO:
            what, certainty = f"{activity.action.name} calls sudo", "likely"
        else:
            continue
        machine, circumstances = placement.machine, activity.circumstances
        is_needless = machine and any(map(machine.has_program, circumstances.for_want_of))
        if not (circumstances.handled or is_needless) and (error := _why_refused(placement, is_real)):
            yield activity.place.obstacle("sudo", certainty, "sudo", f"{what}, but {error.message}", error.hint)
