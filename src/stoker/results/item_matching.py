"""Works out how long an item takes from the times of tests. An item is a folder, a file, a node id or a test's name.

Names are compared as lists of words, since JUnit writes `tests/test_a.py::TestB` as `tests.test_a.TestB`.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping

from stoker.results.names import clean_name, split_setting

_Words = tuple[str, ...]
_EXTENSION = re.compile(r"\.py(?=$|:)")
_WORD = re.compile(r"[^/.:*]+")
_MAX_FOLDERS_ABOVE = 8


def _words(name: str) -> _Words:
    """A test's parameters are its last word, whatever they contain."""
    path, bracket, parameters = clean_name(name).partition("[")
    words = tuple(_WORD.findall(_EXTENSION.sub("", path)))
    return (*words, bracket + parameters) if bracket else words


def _shorter_forms(item: str) -> list[_Words]:
    """Return the item without one, two or more of its leading folders, as a tool that ran inside them names it."""
    words = _words(item)
    folders = _words(re.split(r"::|\[", item)[0].rstrip("/").rpartition("/")[0])
    return [words[count:] for count in range(1, min(len(folders), _MAX_FOLDERS_ABOVE) + 1)]


def _add_up(wanted: set[_Words], tests: Mapping[str, float]) -> tuple[dict[_Words, float], dict[_Words, float]]:
    """Return the total time of the tests that begin with each of `wanted`, and of those that have it further on."""
    lengths: dict[str, set[int]] = defaultdict(set)
    for words in filter(None, wanted):
        lengths[words[0]].add(len(words))
    at_start: dict[_Words, float] = defaultdict(float)
    further_on: dict[_Words, float] = defaultdict(float)
    for name, seconds in tests.items():
        words = _words(split_setting(name)[0])
        for start, first in enumerate(words):
            for length in lengths.get(first, ()):
                if len(part := words[start : start + length]) == length and part in wanted:
                    (further_on if start else at_start)[part] += seconds
    return at_start, further_on


def match_items(items: Iterable[str], tests: Mapping[str, float]) -> dict[str, float]:
    """Return the seconds of each item that is one of `tests`, or contains some of them.

    An item's time does not depend on which other items are asked for.
    """
    distinct = set(items)
    times = {item: tests[item] for item in distinct if item in tests}
    forms = {item: [_words(item), *_shorter_forms(item)] for item in distinct - times.keys()}
    if not forms:
        return times
    at_start, further_on = _add_up({words for found in forms.values() for words in found}, tests)
    for item, (whole, *shorter) in forms.items():
        for seconds in (at_start.get(whole), further_on.get(whole), *map(at_start.get, shorter)):
            if seconds is not None:
                times[item] = seconds
                break
    return times
