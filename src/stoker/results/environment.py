"""What a job ran with, apart from the project's own commit, and how that differs between two jobs."""

import re
from collections.abc import Iterator, Sequence
from typing import Literal, get_args

from msgspec import Struct

from stoker.wording import one_line, plural

Kind = Literal[
    "hardware", "image", "driver", "toolkit", "checkout", "workflow", "action", "python", "package", "system"
]
"""In the order in which a change is suspected."""

_FRAMEWORKS = ("torch", "triton", "jax", "tensorflow", "numpy")
_GPU_PACKAGES = (*_FRAMEWORKS, "cupy", "numba", "nvidia", "cuda", "rocm", "nccl", "flash-attn", "xformers")
"""Parts of the names of the packages that are suspected before the others, in this order."""
_PACKAGING_TOOLS = ("pip", "setuptools", "wheel")
_LONG_HASH = re.compile(r"\b([0-9a-f]{8})[0-9a-f]{32,56}\b")
_SUBJECTS: dict[Kind, str] = {
    "hardware": "the {}",
    "image": "the image {}",
    "driver": "the {} driver",
    "checkout": "the checkout of {}",
    "workflow": "the workflow {}",
    "action": "the action {}",
}
_MOVING_KINDS = ("image", "checkout", "workflow", "action")
_VARYING_PART = re.compile(r"^(?:/tmp|\$RUNNER_TEMP)/[^/]+|\btmp\.?\w{6,}|[a-f]*[0-9][0-9a-f]*")
"""What may differ between jobs in the path of one virtual environment: a temporary folder, a number or a hash."""


class Inventory(Struct, frozen=True, omit_defaults=True):
    """The versions of everything of one kind, in one place."""

    kind: Kind
    versions: dict[str, str]
    """A version, a digest or a commit, by name."""
    place: str = ""
    """A virtual environment or a container that a step started. Empty for where the steps themselves run."""
    chosen_in_step: int = 0
    """The number of the step that put this installation on PATH, or 0."""
    installed_in_step: dict[str, int] = {}
    """For each name that the job itself installed, the number of the step."""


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


def describe_environment(environment: Environment) -> list[str]:
    """Return a phrase for each thing that a job ran with. Packages are counted, and only frameworks are named."""
    phrases: list[str] = []
    for inventory in sorted(environment.inventories, key=lambda inventory: get_args(Kind).index(inventory.kind)):
        place = f" in {inventory.place}" if inventory.place else ""
        subject = _SUBJECTS.get(inventory.kind, "{}").removeprefix("the ")
        named = {name: f"{subject.format(name)} {short_version(value)}" for name, value in inventory.versions.items()}
        if inventory.kind != "package":
            phrases += (phrase + place for phrase in named.values())
        elif named:
            main = ", ".join(named[name] for name in _FRAMEWORKS if name in named)
            phrases.append(f"{plural(len(named), 'package')}{place}" + (f" ({main})" if main else ""))
    return list(map(one_line, phrases))


def short_version(version: str) -> str:
    """Cut the digests and commits in a version to eight digits."""
    return _LONG_HASH.sub(r"\1", version)


def _packages_by_place(environment: Environment) -> dict[str, dict[str, str]]:
    return {one.place: one.versions for one in environment.inventories if one.kind == "package"}


def _earlier_places(before: Environment, after: Environment) -> dict[str, str]:
    """Return the counterpart in `before` of each place in `after` that holds packages and has one.

    Places with different paths are paired only if nothing else fits either, and if they hold much the same packages.
    """
    old, new = _packages_by_place(before), _packages_by_place(after)
    pairs = {place: place for place in new if place in old}
    alike: dict[str, tuple[list[str], list[str]]] = {}
    for side, places in enumerate((old, new)):
        for place in places.keys() - pairs.keys():
            alike.setdefault(_VARYING_PART.sub("*", place), ([], []))[side].append(place)
    for old_places, new_places in alike.values():
        if len(old_places) == len(new_places) == 1:
            old_names, new_names = old[old_places[0]].keys(), new[new_places[0]].keys()
            if 2 * len(old_names & new_names) >= min(len(old_names), len(new_names)):
                pairs[new_places[0]] = old_places[0]
    return pairs


def describe_unpaired(before: Environment | None, after: Environment | None) -> str:
    """Return a clause that names the places whose packages only one of two jobs recorded, or an empty string."""
    if before is None or after is None:
        return ""
    pairs = _earlier_places(before, after)
    places = {
        place or "the Python on PATH"
        for environment, paired in ((before, pairs.values()), (after, pairs.keys()))
        for place, packages in _packages_by_place(environment).items()
        if packages and place not in paired
    }
    names = one_line(", ".join(sorted(places)))
    return f"the packages in {names} were recorded in only one of the two jobs" if places else ""


def environment_changes(before: Environment | None, after: Environment | None) -> list[EnvironmentChange]:
    """Return what is known to differ, with the likeliest causes of a failure or a slowdown first."""
    if before is None or after is None:
        return []
    earlier = {(inventory.kind, inventory.place): inventory for inventory in before.inventories}
    places = _earlier_places(before, after)
    changes: list[EnvironmentChange] = []
    for new in after.inventories:
        if old := earlier.get((new.kind, places.get(new.place, new.place))):
            changes += _inventory_changes(old, before.stopped_in_step, new, after.stopped_in_step)
    return sorted(changes, key=_suspicion_order)


def _inventory_changes(
    old: Inventory, old_stop: int | None, new: Inventory, new_stop: int | None
) -> Iterator[EnvironmentChange]:
    if _missed_step(old_stop, old.chosen_in_step, new.chosen_in_step):
        return
    if _missed_step(new_stop, new.chosen_in_step, old.chosen_in_step):
        return
    for name in old.versions.keys() | new.versions.keys():
        before, after = old.versions.get(name), new.versions.get(name)
        if before != after and not _is_unknown(name, old, old_stop, new) and not _is_unknown(name, new, new_stop, old):
            yield EnvironmentChange(new.kind, name, before, after, new.place)


def _missed_step(stopped_in_step: int | None, own_step: int, other_step: int) -> bool:
    """Return whether a job stopped before it did what another job did in `other_step`. It last did so in `own_step`."""
    return stopped_in_step is not None and own_step < stopped_in_step <= other_step


def _is_unknown(name: str, inventory: Inventory, stopped_in_step: int | None, other: Inventory) -> bool:
    """Return whether a job stopped too early to tell which version it would have had."""
    if inventory.kind == "package":
        own_step, other_step = inventory.installed_in_step.get(name, 0), other.installed_in_step.get(name, 0)
        return _missed_step(stopped_in_step, own_step, other_step)
    return stopped_in_step is not None and name not in inventory.versions


def _suspicion_order(change: EnvironmentChange) -> tuple[object, ...]:
    is_workflows_own_change = change.kind in _MOVING_KINDS and None in (change.before, change.after)
    among_packages = _package_order(change) if change.kind == "package" else ()
    return is_workflows_own_change, get_args(Kind).index(change.kind), among_packages, change.name, change.place


def _package_order(change: EnvironmentChange) -> tuple[int, ...]:
    ranks = (rank for rank, part in enumerate(_GPU_PACKAGES) if part in change.name)
    return (
        change.name not in _FRAMEWORKS,
        next(ranks, len(_GPU_PACKAGES)),
        change.name in _PACKAGING_TOOLS,
        change.before is None,
        _common_release_parts(change),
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
