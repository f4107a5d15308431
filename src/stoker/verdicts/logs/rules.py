"""Loads the built-in log rules, and applies them and a project's own to single lines."""

import re
import time
import tomllib
from collections.abc import Mapping
from functools import cache
from importlib.resources import files

import msgspec
from msgspec import Struct
from msgspec.structs import replace

PROJECT_RULE_SECONDS = 0.2
"""How long each of a project's rules may take for one job, in all."""


class Kind(Struct, frozen=True, forbid_unknown_fields=True):
    """A kind of failure."""

    title: str
    infrastructure: bool = False
    advice: str = ""
    """What to do about it. Only set-up failures have advice, which takes the place of a sweep."""


class Rule(Struct, frozen=True, forbid_unknown_fields=True):
    """What a line means if it matches one of the patterns. With no `kind`, it is an error of no known kind."""

    patterns: tuple[str, ...]
    kind: str = ""
    title: str = ""
    advice: str = ""
    infrastructure: bool | None = None
    ignore: bool = False
    """The line is no error."""
    secondary: bool = False
    """The error usually follows from an earlier one, so it is chosen only if there is none."""
    vague: bool = False
    """The line only looks like an error, so an earlier line of a known kind may explain it."""
    within: int = 12
    """The error did not end the step if more lines of ordinary output than this follow it."""
    within_wrapper: int = 100
    """The same limit for an error that a secondary one follows, which shows that something before it failed."""

    def reaches(self, distance: float, is_wrapped: bool) -> bool:
        return int(distance) <= (self.within_wrapper if is_wrapped else self.within)


class _RuleFile(Struct, frozen=True, forbid_unknown_fields=True):
    quotes: tuple[str, ...]
    continuations: tuple[str, ...]
    recoveries: tuple[str, ...]
    kinds: dict[str, Kind]
    rules: tuple[Rule, ...]


@cache
def built_in() -> _RuleFile:
    return msgspec.convert(tomllib.loads(files(__package__).joinpath("rules.toml").read_text("utf-8")), _RuleFile)


@cache
def _compile(patterns: tuple[str, ...]) -> list[re.Pattern[str]]:
    return [re.compile(pattern) for pattern in patterns]


def _matches(patterns: tuple[str, ...], line: str) -> bool:
    return any(pattern.search(line) for pattern in _compile(patterns))


def _with_defaults_of_kind(rule: Rule) -> Rule:
    kind = built_in().kinds.get(rule.kind) or Kind(rule.kind.replace("-", " ").replace("_", " "))
    infrastructure = kind.infrastructure if rule.infrastructure is None else rule.infrastructure
    return replace(
        rule, title=rule.title or kind.title, advice=rule.advice or kind.advice, infrastructure=infrastructure
    )


class RuleSet:
    """The rules for one job: a project's own, by name, and then the built-in ones."""

    def __init__(self, own: Mapping[str, Rule] = {}) -> None:
        self._own = own
        self._seconds_left = dict.fromkeys(own, PROJECT_RULE_SECONDS)

    @property
    def too_slow(self) -> list[str]:
        """The names of the project's rules that used up their time, and were left out from then on."""
        return [name for name, seconds in self._seconds_left.items() if seconds <= 0]

    def _own_rule_matches(self, name: str, line: str) -> bool:
        import regex  # unlike `re`, it can stop a search that takes too long

        if self._seconds_left[name] <= 0:
            return False
        patterns = [regex.compile(pattern) for pattern in self._own[name].patterns]
        started = time.thread_time()
        try:
            return any(pattern.search(line, timeout=self._seconds_left[name]) for pattern in patterns)
        except TimeoutError:
            self._seconds_left[name] = 0
            return False
        finally:
            self._seconds_left[name] -= time.thread_time() - started

    def is_recovery(self, line: str) -> bool:
        return _matches(built_in().recoveries, line)

    def is_continuation(self, line: str) -> bool:
        return _matches(built_in().continuations, line)

    def match(self, line: str, distance: float = 0, is_wrapped: bool = False) -> Rule | None:
        """Return the first rule that matches a line, unless the `distance` to the next error is too great for it."""
        if _matches(built_in().quotes, line):
            return Rule((), ignore=True)
        for name, rule in self._own.items():
            if (rule.ignore or rule.reaches(distance, is_wrapped)) and self._own_rule_matches(name, line):
                return _with_defaults_of_kind(rule)
        in_reach = (rule for rule in built_in().rules if rule.reaches(distance, is_wrapped))
        if not any(_matches(rule.patterns, line) for rule in in_reach):  # far from the end, few rules are left to try
            return None
        first = next(rule for rule in built_in().rules if _matches(rule.patterns, line))
        return _with_defaults_of_kind(first) if first.reaches(distance, is_wrapped) else None

    def matches_rule(self, rule: Rule, line: str) -> bool:
        """Return whether `rule` is the first that matches a line. This is quick for the lines that it is not."""
        is_built_in = all(rule.patterns != own.patterns for own in self._own.values())
        return (not is_built_in or _matches(rule.patterns, line)) and self.match(line) == rule

    def for_kind(self, kind: str) -> Rule:
        """Return a rule for a failure whose kind is known by other means than a pattern."""
        return _with_defaults_of_kind(Rule((), kind))
