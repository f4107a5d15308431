"""What a job ran with, apart from the project's own commit, and how that differs between two jobs."""

import re
from collections.abc import Iterator, Sequence
from typing import Literal, get_args

from msgspec import Struct

from stoker.wording import one_line, plural

Kind = Literal["image", "driver", "toolkit", "checkout", "workflow", "action", "python", "package", "system"]
"""In the order in which a change is suspected."""

_INSTALLED_KINDS = ("toolkit", "python", "package")
"""What steps can replace, so that its state depends on how far the job got."""
_GPU_PACKAGES = re.compile(r"torch|triton|jax|tensorflow|cupy|numba|numpy|nvidia|cuda|rocm|nccl|flash-attn|xformers")
_PACKAGING_TOOLS = ("pip", "setuptools", "wheel")
_LONG_HASH = re.compile(r"\b([0-9a-f]{8})[0-9a-f]{32,56}\b")
_SUBJECTS: dict[Kind, str] = {
    "image": "the image {}",
    "driver": "the {} driver",
    "checkout": "the checkout of {}",
    "workflow": "the workflow {}",
    "action": "the action {}",
}
_MOVING_KINDS = ("image", "checkout", "workflow", "action")


class Inventory(Struct, frozen=True, omit_defaults=True):
    """The versions of everything of one kind, in one place."""

    kind: Kind
    versions: dict[str, str]
    """A version, a digest or a commit, by name."""
    place: str = ""
    """A virtual environment or a container that a step started. Empty for where the steps themselves run."""
    changed_in_step: int = 0
    """The number of the last step that installed something here, or 0."""


class Environment(Struct, frozen=True, omit_defaults=True):
    """What a job ran with. A kind or a place that has no inventory is unknown."""

    inventories: tuple[Inventory, ...] = ()
    stopped_in_step: int | None = None
    """The number of the step in which the job failed or was cancelled. Later steps may have installed more."""


class EnvironmentChange(Struct, frozen=True):
    """One difference between two environments. `before` is None for what was added, and `after` for what is gone."""

    kind: Kind
    name: str
    before: str | None
    after: str | None
    place: str = ""

    def describe(self) -> str:
        """Return a phrase such as "torch went from 2.9.0 to 2.10.0"."""
        subject = _SUBJECTS.get(self.kind, "{}").format(self.name)
        place = f" in {self.place}" if self.place else ""
        if self.before is None:
            return one_line(f"{subject} ({short_version(self.after or '')}) is new{place}")
        if self.after is None:
            return one_line(f"{subject} ({short_version(self.before)}) is gone{place}")
        verb = "moved" if self.kind in _MOVING_KINDS else "went"
        return one_line(f"{subject} {verb} from {short_version(self.before)} to {short_version(self.after)}{place}")


def short_version(version: str) -> str:
    """Cut the digests and commits in a version to eight digits."""
    return _LONG_HASH.sub(r"\1", version)


def environment_changes(before: Environment | None, after: Environment | None) -> list[EnvironmentChange]:
    """Return what is known to differ, with the likeliest causes of a failure or a slowdown first."""
    if before is None or after is None:
        return []
    earlier = {(inventory.kind, inventory.place): inventory for inventory in before.inventories}
    changes: list[EnvironmentChange] = []
    for new in after.inventories:
        if old := earlier.get((new.kind, new.place)):
            changes += _inventory_changes(old, before.stopped_in_step, new, after.stopped_in_step)
    return sorted(changes, key=_suspicion_order)


def _inventory_changes(
    old: Inventory, old_stop: int | None, new: Inventory, new_stop: int | None
) -> Iterator[EnvironmentChange]:
    old_is_partial, new_is_partial = _stopped_too_early(old_stop, new), _stopped_too_early(new_stop, old)
    if new.kind in _INSTALLED_KINDS:
        for inventory, stop, is_partial in ((old, old_stop, old_is_partial), (new, new_stop, new_is_partial)):
            if is_partial and inventory.changed_in_step < (stop or 0):
                return  # one job never installed what the other did, so it only shows what the machine came with
    for name in old.versions.keys() | new.versions.keys():
        before, after = old.versions.get(name), new.versions.get(name)
        is_unknown = (before is None and old_is_partial) or (after is None and new_is_partial)
        if before != after and not is_unknown:
            yield EnvironmentChange(new.kind, name, before, after, new.place)


def _stopped_too_early(stopped_in_step: int | None, other: Inventory) -> bool:
    """Return whether a job may have stopped before it got all that the other job's inventory holds."""
    if stopped_in_step is None:
        return False
    return other.kind not in _INSTALLED_KINDS or stopped_in_step <= other.changed_in_step


def _suspicion_order(change: EnvironmentChange) -> tuple[object, ...]:
    is_package = change.kind == "package"
    gpu_package = _GPU_PACKAGES.search(change.name) if is_package else None
    return (
        change.kind in _MOVING_KINDS and None in (change.before, change.after),  # the workflow asked for that
        get_args(Kind).index(change.kind),
        _GPU_PACKAGES.pattern.index(gpu_package[0]) if gpu_package else len(_GPU_PACKAGES.pattern),
        is_package and change.name in _PACKAGING_TOOLS,
        change.before is None,
        _common_release_parts(change) if is_package else 0,
        change.name,
        change.place,
    )


def _common_release_parts(change: EnvironmentChange) -> int:
    """Return 0 for a new major version, 1 for a new minor version, and so on."""
    pairs = zip((change.before or "").split("."), (change.after or "").split("."), strict=False)
    return next((index for index, (before, after) in enumerate(pairs) if before != after), 0)


def describe_changes(changes: Sequence[EnvironmentChange], named: int = 2) -> str:
    """Return one phrase that names the first changes and counts the rest. It is empty if there are none."""
    if len(changes) == named + 1:
        named += 1
    phrases = [change.describe() for change in changes[:named]]
    if rest := changes[named:]:
        noun = "package" if all(change.kind == "package" for change in rest) else "thing"
        follows_its_kind = noun == "thing" or changes[named - 1].kind == "package"
        phrases.append(f"{plural(len(rest), f'more {noun}' if follows_its_kind else noun)} changed")
    if len(phrases) <= 2:
        return " and ".join(phrases)
    return f"{', '.join(phrases[:-1])}, and {phrases[-1]}"
