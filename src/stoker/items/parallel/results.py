"""What became of each item, and the exit status that follows."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from msgspec import Struct

from stoker.errors import MachineError

INTERRUPTED = 130


class ItemResult(Struct, frozen=True):
    """An item's last try, as `--json` shows it."""

    item: str
    status: int | None = None
    """The command's exit status, as a shell would report it. None if the item never ran."""
    gpus: tuple[str, ...] = ()
    seconds: float = 0
    conclusion: Literal["success", "failure", "cancelled"] = "failure"
    tries: int = 0
    machine_fault: bool = False
    reason: str = ""
    """Why it did not succeed."""


class Summary(Struct, frozen=True):
    items: list[ItemResult]
    """In the order of the command line."""
    reports: list[Path] = []
    was_interrupted: bool = False
    found_no_tests: bool = False
    """Whether pytest had no test to run for any of the items."""

    @property
    def unsuccessful(self) -> Sequence[ItemResult]:
        return [result for result in self.items if result.conclusion != "success"]

    @property
    def exit_status(self) -> int:
        if self.was_interrupted:
            return INTERRUPTED
        if any(result.machine_fault for result in self.items):
            return MachineError.status
        return 1 if self.unsuccessful or self.found_no_tests else 0
