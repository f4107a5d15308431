"""How items are divided among shards, and how an item gets its time from the names of tests."""

import json
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.shared import SHARED, needs_shared

from stoker.items.shards import split_items
from stoker.results.item_matching import match_items

NAMES = st.text("abc/. é", min_size=1, max_size=3)
TIMES = st.dictionaries(NAMES, st.sampled_from([0.0, 1.0, 2.0]) | st.floats(0, 1e9), max_size=40)


def longest(shards, times):
    return max(sum(times[item] for item in shard) for shard in shards)


@settings(deadline=None)
@given(TIMES, st.lists(NAMES, max_size=20), st.integers(1, 9), st.randoms())
def test_every_item_lands_in_exactly_one_shard_in_whatever_order_each_leg_lists_them(times, more, total, random):
    items = [*times, *more]
    legs = [split_items(random.sample(items, len(items)), times, total)[index] for index in range(total)]
    assert Counter(item for shard in legs for item in shard) == Counter(set(items))
    unknown = [sum(item not in times for item in shard) for shard in legs]
    assert max(unknown) - min(unknown) <= 1
    assert sum(map(bool, legs)) == min(total, len(set(items)))


def test_swaps_improve_on_taking_the_longest_first():
    times = {"a": 3, "b": 3, "c": 2, "d": 2, "e": 2}
    assert sorted(split_items(times, times, 2)) == [["a", "b"], ["c", "d", "e"]]


def test_the_shortest_shards_get_the_unknown_items_that_are_left_over():
    assert split_items("abcx", {"a": 9, "b": 5, "c": 7}, 3) == [["a"], ["c"], ["b", "x"]]


@needs_shared
def test_eight_shards_of_pytorchs_test_files_are_within_2_percent_of_the_lower_bound():
    times = json.loads((SHARED / "data/test-times.json").read_text())
    lower_bound = max(sum(times.values()) / 8, *times.values())
    assert longest(split_items(times, times, 8), times) <= 1.02 * lower_bound
    assert longest(split_items(times, {}, 8), times) == pytest.approx(1.76 * lower_bound, rel=0.01)


TESTS = {
    "tests/test_a.py::test_one": 1,
    "tests/test_a.py::TestB::test_two[1.5-x/y]": 2,
    "tests/test_a.py::TestB::test_two[2]": 4,
    "tests/test_ab.py::test_one [nccl]": 8,
    "tests/test_ab.py::test_one [gloo]": 16,
    "tests/v1/2/test_c.py::test_three": 32,
    "Gemm.Square": 64,
}


@pytest.mark.parametrize(
    ("item", "seconds"),
    [
        ("tests/test_a.py", 7),
        ("tests/test_ab.py", 24),
        ("tests/", 63),
        ("tests/test_a.py::TestB", 6),
        ("tests/test_a.py::TestB::test_two", 6),
        ("tests/test_a.py::TestB::test_two[1.5-x/y]", 2),
        ("tests.test_a", 7),
        ("tests/v1.2/test_c.py", 32),  # JUnit does not say which dots are slashes
        ("test_a.py", 7),  # listed in the folder `tests`
        ("python/tests/test_a.py", 7),  # pytest's root is the folder `python`
        ("test_one", 25),
        ("Gemm.*", 64),
        ("tests/test_new.py", None),
        ("tests/test_new.py::test_one", None),
        ("tests/test_a.py::TestB::test_two[3]", None),
        (".", None),
    ],
)
def test_an_item_takes_as_long_as_the_tests_in_it(item, seconds):
    assert match_items([item], TESTS).get(item) == seconds
