"""Legs that are left to another system: those whose runner entry has `skip = true`, and those that ought to be."""

from typing import TYPE_CHECKING

from stoker.config.runners import ResolvedRunner, find_entry_name
from stoker.config.settings import Settings
from stoker.errors import MachineError

if TYPE_CHECKING:
    from stoker.store.history.records import JobRecord


def why_left_out(runner: ResolvedRunner, settings: Settings) -> str | None:
    """Return the reason to show for a leg that is left out, or None if it is not."""
    if not runner.entry.skip:
        return None
    return f"it is left out by 'skip = true' under [runners.\"{find_entry_name(runner.labels, settings)}\"]"


def was_left_out(job: "JobRecord") -> bool:
    """A job of which `--matrix` selects no leg has the same cause, but it never had a runner."""
    return job.skip_cause == "selection" and bool(job.labels)


def other_system_error(runner: ResolvedRunner) -> MachineError | None:
    """Return the error for a Windows or macOS leg, which no pool can run."""
    if not runner.os:
        return None
    label = next((label for label in runner.labels if label.lower().startswith(("windows", "macos"))), runner.label)
    return MachineError(
        f"'{', '.join(runner.labels)}' asks for {runner.os}, and jobs run on Linux only",
        f"to leave it out, set 'skip = true' under [runners.\"{label}\"] in stoker.toml; "
        "to run it on Linux anyway, set 'gpus = 0' there",
    )
