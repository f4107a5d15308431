"""The strategy of a bisection, on simulated ranges. benchmarks/bisection.py has the full figures."""

from random import Random

import pytest
from support.bisections import SimulatedRange, bisect

from stoker.verdicts.bisection.belief import Sample
from stoker.verdicts.bisection.search import Search, SearchState, ancestry

ALWAYS = {"before": 0, "after": 1, "bad_gpu_rate": 0}


def ranges(count, **settings):
    return [SimulatedRange(Random(seed), **settings) for seed in range(count)]


def named(outcome):
    return outcome.candidates[0] if outcome.kind == "commit" else None


@pytest.mark.parametrize(
    ("settings", "at_once"),
    [({}, 8), ({"bad_gpu_rate": 1}, 8), (ALWAYS, 1), ({"slowdown": 0.1}, 1), ({"slowdown": 9, "noise": 0}, 4)],
)
def test_the_culprit_is_named(settings, at_once):
    simulated = ranges(8, **settings)
    assert [named(bisect(one, at_once)) for one in simulated] == [one.culprit for one in simulated]


@pytest.mark.parametrize(
    ("settings", "kind"),
    [
        ({"before": 1, "after": 1}, "always_fails"),
        ({"before": 1, "after": 1, "gpus": 1}, "always_fails"),
        ({"before": 0.4, "after": 0.4}, "no_difference"),
        ({"before": 0, "after": 0, "bad_gpu_rate": 1, "gpus": 2}, "no_difference"),
        ({"slowdown": 0}, "no_difference"),
    ],
)
def test_only_the_ends_are_tried_if_they_do_not_differ(settings, kind):
    outcomes = [bisect(one) for one in ranges(8, **settings)]
    assert {outcome.kind for outcome in outcomes} == {kind}
    assert kind != "always_fails" or max(len(outcome.tries) for outcome in outcomes) < 16
    assert {commit for outcome in outcomes for commit, _ in outcome.tries} == {0, 64}


def test_a_long_stretch_that_does_not_build_is_stepped_over_and_a_culprit_inside_it_is_not_guessed():
    outside = bisect(SimulatedRange(Random(1), broken=range(10, 50), culprit=55, **ALWAYS))
    assert named(outside) == 55 and len(outside.tries) < 25
    inside = bisect(SimulatedRange(Random(1), broken=range(30, 34), culprit=32, **ALWAYS))
    assert (inside.kind, sorted(inside.candidates)) == ("stretch", [30, 31, 32, 33, 34])


def test_stored_history_saves_tries_and_cannot_name_an_innocent_commit():
    def history(first_failure):
        return [Sample(commit, None, float(commit >= first_failure)) for commit in range(65)]

    def outcome(stored, **settings):
        return bisect(SimulatedRange(Random(1), culprit=40, **(ALWAYS | settings)), history=stored)

    assert len(outcome(history(40)).tries) < len(outcome(()).tries)
    assert named(outcome(history(40))) == named(outcome(history(20))) == 40
    assert outcome(history(20), before=1).kind == "always_fails"


@pytest.mark.parametrize("culprit", range(1, 7))
def test_any_commit_of_a_history_with_a_merge_is_found(culprit):
    contains = ancestry([[], [0], [1], [0], [3], [2, 4], [5]])
    search, samples = Search(contains, None), []
    while not (state := SearchState(search, samples)).finding:
        commit = state.next_try([]).commit
        samples.append(Sample(commit, None, float(contains[commit, culprit])))
    assert (state.finding.kind, list(state.candidates)) == ("commit", [culprit])
