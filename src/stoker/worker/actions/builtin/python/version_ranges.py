"""Reads version ranges as npm's `semver` package does, since the real set-up actions use that package."""

import operator
import re
from typing import NamedTuple

from msgspec import Struct

_NUMBER = r"0|[1-9][0-9]{0,14}"
_PART = rf"{_NUMBER}|[xX*]"
_LABEL = r"[0-9A-Za-z-]{1,250}(?:\.[0-9A-Za-z-]{1,250})*"
_VERSION = re.compile(rf"v?({_NUMBER})\.({_NUMBER})\.({_NUMBER})(?:-({_LABEL}))?")
_CONDITION = re.compile(rf"(~>?|\^|[<>]?=?)[v=]*({_PART})(?:\.({_PART})(?:\.({_PART})(?:-({_LABEL}))?)?)?")
_BUILD = re.compile(rf"\+{_LABEL}")
_SPACE_AFTER_OPERATOR = re.compile(r"(?<=[<>=~^]) ")
COMPARISONS = {"<": operator.lt, "<=": operator.le, "==": operator.eq, ">=": operator.ge, ">": operator.gt}


class Version(NamedTuple):
    """A version such as 3.14.0-rc.1. The order of the fields makes versions compare as they should."""

    numbers: tuple[int, ...]
    is_final: bool = True
    label: tuple[tuple[bool, int | str], ...] = ()
    """The parts of a pre-release's label, each with whether it is a word. Numbers come before words."""

    def __str__(self) -> str:
        numbers = ".".join(map(str, self.numbers))
        return numbers if self.is_final else f"{numbers}-{'.'.join(str(part) for _, part in self.label)}"


def _version(numbers: tuple[int, ...], label: str | None = None) -> Version:
    """Return a version. Missing numbers are zero."""
    padded = (*numbers, 0, 0, 0)[:3]
    if not label:
        return Version(padded)
    parts = tuple((False, int(part)) if part.isdigit() else (True, part) for part in label.split("."))
    return Version(padded, False, parts)


def parse_version(text: str) -> Version | None:
    """Return the version that a text names in full, or None."""
    match = _VERSION.fullmatch(text)
    return _version((int(match[1]), int(match[2]), int(match[3])), match[4]) if match else None


class Bound(NamedTuple):
    """One comparison, such as `>=3.9.0`."""

    comparison: str
    version: Version


_NO_LIMIT = Bound(">=", _version(()))


class VersionRange(Struct, frozen=True):
    """A version is in the range if it is within all the bounds of any alternative."""

    alternatives: list[list[Bound]]

    def __contains__(self, version: Version) -> bool:
        return any(_is_within(version, bounds) for bounds in self.alternatives)


def _is_within(version: Version, bounds: list[Bound]) -> bool:
    """A pre-release counts only if one of the bounds names a pre-release of the same version."""
    if not all(COMPARISONS[bound.comparison](version, bound.version) for bound in bounds):
        return False
    prereleases = [bound.version.numbers for bound in bounds if not bound.version.is_final]
    return version.is_final or version.numbers in prereleases


def _below(numbers: tuple[int, ...]) -> Bound:
    """Return the bound that excludes a version together with its pre-releases."""
    return Bound("<", _version(numbers, "0"))


def _next(numbers: tuple[int, ...]) -> tuple[int, ...]:
    return (*numbers[:-1], numbers[-1] + 1)


def _bounds(sign: str, numbers: tuple[int, ...], label: str | None) -> list[Bound]:
    """Return the bounds for one condition. `numbers` are those that it gives before any wildcard."""
    if not numbers:
        return [_below(())] if sign in ("<", ">") else []
    is_complete = len(numbers) == 3
    version = _version(numbers, label if is_complete else None)
    if sign in ("~", "~>"):
        return [Bound(">=", version), _below(_next(numbers[:2]))]
    if sign == "^":  # the first number that is not zero must stay
        kept = next((place + 1 for place, number in enumerate(numbers) if number), len(numbers))
        return [Bound(">=", version), _below(_next(numbers[:kept]))]
    if is_complete:
        return [Bound(sign if sign in COMPARISONS else "==", version)]
    lower, upper = Bound(">=", version), _below(_next(numbers))
    partial = {"<": _below(numbers), "<=": upper, ">=": lower, ">": Bound(">=", _version(_next(numbers)))}
    return [partial[sign]] if sign in partial else [lower, upper]


def _parse_condition(text: str) -> list[Bound] | None:
    if not (match := _CONDITION.fullmatch(text)):
        return None
    sign, *parts, label = match.groups()
    given = next((place for place, part in enumerate(parts) if not (part and part.isdigit())), 3)
    return _bounds(sign, tuple(map(int, parts[:given])), label)


def parse_range(text: str, skip_invalid: bool = False) -> VersionRange | None:
    """Return the range that a text describes, or None if it is invalid.

    With `skip_invalid`, a condition that cannot be read is left out, as long as another one remains.
    """
    alternatives = []
    for alternative in _BUILD.sub("", text).split("||"):
        words = alternative.split()
        if len(words) == 3 and words[1] == "-":
            words = [f">={words[0]}", f"<={words[2]}"]
        conditions = list(map(_parse_condition, _SPACE_AFTER_OPERATOR.sub("", " ".join(words)).split()))
        valid = [bounds for bounds in conditions if bounds is not None]
        if len(valid) < len(conditions) and not skip_invalid:
            return None
        if valid or not conditions:
            alternatives.append([bound for bounds in valid for bound in bounds if bound != _NO_LIMIT])
    if [] in alternatives:  # "any version" replaces the other alternatives, and with them their pre-releases
        return VersionRange([[]])
    return VersionRange(alternatives) if alternatives else None
