"""Reads which versions of uv a workflow accepts."""

import re
from typing import NamedTuple

from msgspec import Struct

from stoker.worker.actions.builtin.python.version_ranges import COMPARISONS, Bound, parse_range

_PEP_440_CLAUSE = re.compile(r"\s*(===?|!=|~=|[<>]=?)\s*v?([0-9]{1,9}(?:\.[0-9]{1,9}){0,2})(\.\*)?\s*")

Release = tuple[int, ...]
"""The three numbers of a release of uv. It has no pre-releases."""


class _Clause(NamedTuple):
    """One clause of a PEP 440 specifier, such as `>=0.8` or `!=0.9.*`."""

    comparison: str
    numbers: tuple[int, ...]
    wildcard: str = ""

    def __str__(self) -> str:
        return f"{self.comparison}{'.'.join(map(str, self.numbers))}{self.wildcard}"

    def allows(self, release: Release) -> bool:
        padded = (*self.numbers, 0, 0)[:3]
        if self.comparison == "~=":
            return release >= padded and release[: len(self.numbers) - 1] == self.numbers[:-1]
        if self.comparison in ("==", "===", "!="):
            is_same = release[: len(self.numbers)] == self.numbers if self.wildcard else release == padded
            return is_same != (self.comparison == "!=")
        return bool(COMPARISONS[self.comparison](release, padded))


class UvVersions(Struct, frozen=True):
    """The releases of uv that a workflow accepts: those that meet every clause of any alternative."""

    text: str
    alternatives: list[list[_Clause]]

    def __contains__(self, release: Release) -> bool:
        return any(all(clause.allows(release) for clause in clauses) for clauses in self.alternatives)

    @property
    def is_range(self) -> bool:
        """Whether there is a choice to make, which `latest` and an exact version do not leave."""
        return any(clause.comparison != "==" for clauses in self.alternatives for clause in clauses)

    def requirements(self) -> list[str]:
        """Return each alternative as a requirement for a package index."""
        return [f"uv{','.join(map(str, clauses))}" for clauses in self.alternatives]


def _as_clause(bound: Bound) -> _Clause:
    """Translate a bound of a semver range. A release comes after all of its pre-releases."""
    if bound.version.is_final:
        return _Clause(bound.comparison, bound.version.numbers)
    if bound.comparison == "==":
        return _Clause("<", (0,))  # no release fits
    return _Clause(">=" if bound.comparison.startswith(">") else "<", bound.version.numbers)


def parse_uv_versions(text: str) -> UvVersions | None:
    """Read `latest`, a version, a semver range or a PEP 440 specifier. Return None if the text is none of them.

    As in the real action, a text that both syntaxes allow is a semver range.
    """
    if text in ("latest", "latest-known"):
        return UvVersions(text, [[]])
    if semver := parse_range(text):
        return UvVersions(text, [list(map(_as_clause, bounds)) for bounds in semver.alternatives])
    clauses = []
    for written in text.split(","):
        if not (match := _PEP_440_CLAUSE.fullmatch(written)):
            return None
        clauses.append(_Clause(match[1], tuple(map(int, match[2].split("."))), match[3] or ""))
    return UvVersions(text, [clauses])
