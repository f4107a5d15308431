"""Keeps apart the results of a test or benchmark that one job ran under several settings.

A report does not record its settings, so its path stands for them: `nccl.xml` and `gloo.xml` differ in a word. What
changes from run to run, or only numbers a shard or a round, is not such a word. docs/reference/reports.md has the rule.
"""

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache

from msgspec.structs import replace

from stoker.results.model import ParsedReport
from stoker.results.names import split_setting, with_setting

_Words = tuple[str, ...]
_Known = frozenset[str]

_EXTENSIONS = re.compile(r"(\.(xml|jsonl?|ndjson|csv|tsv|sql|txt|log|out|dat|zip))+(?=/|$)")
_RELEASE = r"\.".join([r"[1-9]?\d"] * 3)
_CHANGING = re.compile(
    r"(?P<kept>(?<![a-z0-9])((size|len|ctx)[-_=]?|[a-z]=)\d{5,7}(?![a-z0-9])"  # a size, which only looks like an id
    rf"|(?<![\d.])(?!\d\d\.\d\d\.\d\d){_RELEASE}(?!\.?\d))"  # a version, which only looks like a time
    r"|[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}"  # a UUID
    r"|(?<![a-z0-9])tmp[._-]?\w{6,10}"  # a name from mktemp
    r"|(?<![a-z0-9])(?=[a-f]*\d)[0-9a-f]{6,}(?![a-z0-9])"  # a hash, or a random id
    r"|\d{4}-?\d\d-?\d\d(t[\d:.hms-]+z?)?|\d+(\.\d+){2,}"  # a date or a time
    r"|(?<![a-z0-9])\d\d?h\d\d[ms\d]*|(?<![a-z])(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)(?![a-z])"
    r"|\d{5,}"  # a process id, or a run's number
)
_NUMBERED_SETTING = re.compile(r"(?<![a-z0-9])([tpde]p|gpus|size|bs|len|ctx|qps|sm|cuda(?=.\d\d))[-_](\d+)(?![.\d])")
"""A number alone is taken for a round or a shard, except after these words."""
_WORD = re.compile(r"[^\W\d_]*\d{1,2}(?:\.\d{1,2}){1,2}[^\W\d_]*(?![^\W_])|[^\W_]+(?:=[^\W_]+)?")
"""A version such as 12.4.1 or py3.11, a word, or a pair such as tp=2."""
_RETRY = re.compile(r"(retry|retries|retried|rerun|reruns|again|failed|failures|lastfailed|lf)\d*")
_NEUTRAL = re.compile(
    r"(?:(?:junit|xunit|pytest|gtest|test|report|result|out|output|log|xml|json|bench|benchmark|tmp|temp"
    r"|shard|part|split|chunk|group|of|gw|worker|rank|pid|run|round|loop|iter|iteration|repeat|rep|try|attempt|pass"
    r"|first|second|third|initial|last|final|re)s?|=|\d)+"
)
"""Words that name a report, a part of a suite or a repetition, and so no setting."""


def _all_words(path: str) -> list[str]:
    lasting = _CHANGING.sub(lambda match: match["kept"] or " ", _EXTENSIONS.sub("", path.lower()))
    return _WORD.findall(_NUMBERED_SETTING.sub(r"\1\2", lasting))


def setting_words(path: str) -> _Words:
    """Return the words of a report's path that may name a setting."""
    words = (word for word in _all_words(path) if not (_NEUTRAL.fullmatch(word) or _RETRY.fullmatch(word)))
    return tuple(dict.fromkeys(words))


@lru_cache(maxsize=256)
def _choose_settings(files: frozenset[_Words], known: _Known) -> dict[_Words, str]:
    """Return the setting of each of the files that hold one test. `known` has its settings in earlier runs."""
    shared = set.intersection(*map(set, files))
    fresh = {words: " ".join(word for word in words if word not in shared) for words in files}
    recalled = {
        words: max(sorted(setting for setting in known if set(setting.split()) <= set(words)), key=len, default="")
        for words in files
    }
    tells_all_apart = len(set(recalled.values())) == len(files)
    return recalled if tells_all_apart and all(recalled[words] or not fresh[words] for words in files) else fresh


class _File:
    """A report, with what decides its setting."""

    def __init__(self, report: ParsedReport) -> None:
        self.words = setting_words(report.file)
        self.retry_words = set(filter(_RETRY.fullmatch, _all_words(report.file)))
        skipped = set(report.skipped)
        self.names = {test for index, test in enumerate(report.tests) if index not in skipped}
        """The tests that ran, and the benchmarks."""
        self.names.update(sample.benchmark for sample in report.measurements)
        self.failed = {report.tests[index] for index in report.failures}

    def retries(self, other: "_File", known: dict[str, _Known]) -> bool:
        """Return whether this file holds further tries of the tests that failed in the other."""
        if other.retry_words - self.retry_words or self.names.isdisjoint(other.failed):
            return False
        if self.retry_words - other.retry_words:
            return True
        settings = {setting for name in self.names for setting in known.get(name, ())}
        is_known_setting = any(set(setting.split()) <= set(self.words) for setting in settings)
        return self.names <= other.failed and self.names < other.names and not is_known_setting


def _join_retries(files: list[_File], known: dict[str, _Known]) -> None:
    """Give each retry the words of the file that it retries, or of the one most like it if there are several."""
    with_failures = [file for file in files if file.failed]
    for file in files:
        if retried := [other for other in with_failures if file.retries(other, known)]:
            file.words = max(retried, key=lambda other: len(set(other.words) & set(file.words))).words


def _known_settings(earlier_names: Iterable[str]) -> dict[str, _Known]:
    known: dict[str, _Known] = {}
    for name, setting in map(split_setting, earlier_names):
        if setting:
            known[name] = known.get(name, frozenset()) | {setting}
    return known


def separate_settings(
    reports: Sequence[ParsedReport], earlier_names: Iterable[str] = (), stored: Sequence[ParsedReport] = ()
) -> list[ParsedReport]:
    """Return one job's reports, with the setting added to each name that the job ran under several.

    `earlier_names` holds the names in the job's recent runs. They keep a name the same when a run ends before its
    second setting. `stored` holds the reports that this run already has, whose names can no longer change.
    """
    known = _known_settings(earlier_names)
    if not known and len({setting_words(report.file) for report in (*reports, *stored)}) < 2:
        return list(reports)
    files = [_File(report) for report in (*reports, *stored)]
    _join_retries(files, known)
    holders: dict[str, set[_Words]] = {}
    for file in files:
        for name in file.names:
            holders.setdefault(name, set()).add(file.words)

    def rename(name: str, words: _Words) -> str:
        ran_in = holders.get(name, set())
        if len(ran_in) < 2 and name not in known:
            return name
        return with_setting(name, _choose_settings(frozenset({words, *ran_in}), known.get(name, frozenset()))[words])

    return [
        replace(
            report,
            tests=[rename(test, file.words) for test in report.tests],
            measurements=[replace(one, benchmark=rename(one.benchmark, file.words)) for one in report.measurements],
        )
        for report, file in zip(reports, files, strict=False)
    ]
