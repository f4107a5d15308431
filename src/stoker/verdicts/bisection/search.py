"""The strategy of a bisection: compare the two ends until it is known whether they differ, then look between them."""

from collections import Counter
from collections.abc import Collection, Hashable, Sequence
from functools import cached_property, partial
from typing import Literal, NamedTuple

import numpy as np

from stoker.verdicts.arrays import Flags, Floats, Ints
from stoker.verdicts.bisection.belief import Belief, Model, Sample
from stoker.verdicts.bisection.choice import ATTEMPTS, chance_of_a_result, information
from stoker.verdicts.bisection.failures import fit_failures
from stoker.verdicts.bisection.slowdowns import fit_slowdowns

DEFAULT_MAX_TRIES = 500
CONFIDENCE = 0.993
"""A commit is named, or all are cleared, once that is so probable."""
_ALWAYS_FAILS = 0.9
_ENDS_DIFFER = 0.997
_TRIES_OF_EACH_END = 2
_HISTORY_SHARE = 0.5
"""The share of the prior that follows the stored history. The rest is even, since that history may mislead."""
_CROWDED_SHARE = 0.7
_CANDIDATES_SHARE = 0.99
_WORTH_A_TRY = 0.3
"""Another try starts beside those under way if it teaches at least this share of what a try by itself would."""


class NextTry(NamedTuple):
    commit: int
    place: Hashable = None
    """Where it must run, or None for wherever there is room."""


class Finding(NamedTuple):
    """The end of a search. `stretch` means that the culprit is among commits that cannot be tried."""

    kind: Literal["commit", "stretch", "always_fails", "no_difference"]
    confidence: float


def ancestry(parents: Sequence[Sequence[int]]) -> Flags:
    """Return whether each commit has each other in its history. Parents come first, and the good commit is 0."""
    contains = np.eye(len(parents), dtype=bool)
    for commit, its_parents in enumerate(parents):
        for parent in its_parents:
            contains[commit] |= contains[parent]
    return contains


class Search:
    """A range of commits, and what is known of it before any try."""

    def __init__(self, contains: Flags, min_change: float | None, history: Sequence[Sample] = ()) -> None:
        """`min_change` is None for a job or a test.

        The `history` is from other days, when the environment may have differed. So it suggests where to look, and has
        no say in whether a commit is at fault.
        """
        self.contains = contains
        self.is_benchmark = min_change is not None
        self._model: Model = fit_failures if min_change is None else partial(fit_slowdowns, min_change)
        self._prior = np.append(0, np.full(len(contains) - 1, 1 / (len(contains) - 1)))
        if history:
            suggested = self.fit(history).culprits + 1e-12 * self._prior
            self._prior = (1 - _HISTORY_SHARE) * self._prior + _HISTORY_SHARE * suggested / suggested.sum()

    def groups(self, commits: Sequence[int]) -> tuple[Ints, Ints]:
        """Group the possible culprits that tries of these commits cannot tell apart.

        Return one member of each group, and the group of each commit after the good one.
        """
        patterns = np.ascontiguousarray(np.packbits(self.contains[sorted({0, *commits}), 1:], axis=0).T)
        _, members, group = np.unique(patterns.view(f"V{patterns.shape[1]}")[:, 0], True, True)
        return members + 1, group

    def fit(self, samples: Sequence[Sample]) -> Belief:
        """Return the belief, with a probability for each commit of the range."""
        commits = [sample.commit for sample in samples]
        members, group = self.groups(commits)
        prior = np.bincount(group, self._prior[1:]).astype(float)
        belief = self._model(samples, self.contains[commits][:, members].T, prior)
        return belief._replace(culprits=self._prior * np.append(0, (belief.culprits / prior)[group]))


class SearchState:
    """What the tries so far show, and what to try next."""

    def __init__(
        self,
        search: Search,
        samples: Sequence[Sample],
        without_result: Sequence[int] = (),
        places: Sequence[Hashable] = (),
        first_seen_on: Hashable = None,
    ) -> None:
        """`without_result` has the commit of each try that did not get as far as the test.

        `places` are those that a try can be sent to, and `first_seen_on` is where the failure was first seen.
        """
        self._search = search
        self._samples = samples
        self._bad = len(search.contains) - 1
        self._tries_of = Counter(sample.commit for sample in samples)
        self._tries_on = Counter(sample.place for sample in samples)
        self._without_result = Counter(commit for commit in without_result if commit not in self._tries_of)
        self._first_seen_on = first_seen_on
        has_peers = len(places) > 1 or search.is_benchmark  # a lone place cannot be found bad
        self.belief = search.fit(samples if has_peers else [sample._replace(place=None) for sample in samples])
        self.ends_differ = float(self.belief.culprits.sum())
        """The chance that a commit is at fault."""
        self._places = [place for place in places if place not in self.belief.bad_places] or list(places)

    def cannot_be_tried(self, commit: int) -> bool:
        return self._without_result[commit] >= ATTEMPTS

    @property
    def confidence_without_results(self) -> float:
        """The chance that the ends do not differ, if each try that gave no result is taken for a failure."""
        failures = [Sample(commit, None, 1) for commit in self._without_result.elements()]
        return 1 - float(self._search.fit(failures).culprits.sum())

    @property
    def _has_repeated_the_ends(self) -> bool:
        return min(self._tries_of[0], self._tries_of[self._bad]) >= _TRIES_OF_EACH_END

    @property
    def is_comparing_ends(self) -> bool:
        return not self._has_repeated_the_ends or self.ends_differ < _ENDS_DIFFER

    @cached_property
    def _crowded_places(self) -> set[Hashable]:
        """The place that has had nearly all tries although there are others, whose faults would pass for the test's."""
        if self._search.is_benchmark or len(self._samples) < 2 * _TRIES_OF_EACH_END:
            return set()
        ((place, tries),) = self._tries_on.most_common(1)
        has_others = place is not None and any(other != place for other in self._places)
        return {place} if has_others and tries > _CROWDED_SHARE * len(self._samples) else set()

    @property
    def candidates(self) -> dict[int, float]:
        """The commits that may be at fault if any is, likeliest first, with the probability of each."""
        culprits = self.belief.culprits
        order = np.argsort(-culprits, kind="stable")[:-1]
        count = np.searchsorted(np.cumsum(culprits[order]), _CANDIDATES_SHARE * self.ends_differ) + 1
        return {int(commit): float(culprits[commit]) for commit in order[:count]}

    def _like_the_likeliest(self, commits: Sequence[int]) -> Floats:
        """Return the probabilities of the likeliest culprit, and of all that `commits` cannot tell from it."""
        group, culprits = self._search.groups(commits)[1], self.belief.culprits[1:]
        alike: Floats = culprits[group == group[culprits.argmax()]]
        return alike

    @cached_property
    def finding(self) -> Finding | None:
        """The result, once the tries suffice."""
        if not self._has_repeated_the_ends:
            return None
        if 1 - self.ends_differ >= CONFIDENCE and not self._crowded_places:
            always = self.belief.always_fails
            if always >= _ALWAYS_FAILS:
                return Finding("always_fails", always)
            if self._search.is_benchmark or not all(sample.value for sample in self._samples):
                return Finding("no_difference", 1 - self.ends_differ) if always < 0.5 else None
        likeliest = float(self.belief.culprits.max())
        if likeliest >= CONFIDENCE and len(self._like_the_likeliest(list(self._tries_of))) == 1:
            return Finding("commit", likeliest)
        if any(map(self.cannot_be_tried, self._without_result)):
            stretch = self._like_the_likeliest([at for at in range(self._bad + 1) if not self.cannot_be_tried(at)])
            if len(stretch) > 1 and stretch.sum() >= CONFIDENCE:
                return Finding("stretch", float(stretch.sum()))
        return None

    def next_try(self, pending: Sequence[NextTry]) -> NextTry | None:
        """Return what to try beside the `pending` tries, or None if it is better to wait for them."""
        if self.is_comparing_ends:
            # Most failures show every time, and then a few tries settle it.
            return self._next_end(pending) if len(pending) < max(_TRIES_OF_EACH_END, len(self._samples)) else None
        chance = chance_of_a_result(self._bad + 1, self._tries_of, self._without_result)
        worth = chance * information(self._search.contains, self.belief, [other.commit for other in pending])
        if pending:
            worth[[other.commit for other in pending if other.commit in self._without_result]] = 0
            if worth.max() < _WORTH_A_TRY * (chance * information(self._search.contains, self.belief, ())).max():
                return None
        return NextTry(int(worth.argmax()), self._place(pending))

    def _next_end(self, pending: Sequence[NextTry]) -> NextTry | None:
        """The bad commit goes first, and the good one follows it to the same place."""
        owed = Counter(sample.place for sample in self._samples if sample.commit == self._bad)
        owed -= Counter(sample.place for sample in self._samples if sample.commit == 0)
        owed -= Counter(other.place for other in pending if other.commit == 0)
        owed_places = [place for place in owed if place is None or place in self._places]
        has_failed = self._search.is_benchmark or any(sample.value for sample in self._samples)
        good_tries = self._tries_of[0] + sum(other.commit == 0 for other in pending)
        if self.cannot_be_tried(self._bad):
            return None if pending else NextTry(0)
        if owed_places and (has_failed or good_tries < _TRIES_OF_EACH_END):
            return NextTry(0, owed_places[0])
        origin = self._first_seen_on
        if not has_failed and origin in self._places and 2 * self._tries_on[origin] < len(self._samples):
            return None if NextTry(self._bad, origin) in pending else NextTry(self._bad, origin)
        return NextTry(self._bad, self._place(pending, self._crowded_places))

    def _place(self, pending: Sequence[NextTry], crowded: Collection[Hashable] = ()) -> Hashable:
        """Return where a try must run, or None if the pool may choose."""
        busy = Counter(other.place for other in pending)
        if self._search.is_benchmark:  # a new place has a new level, which takes tries to learn
            known = [place for place, _ in self._tries_on.most_common() if place in self._places]
            return next((place for place in known if not busy[place]), None)
        if not crowded and not self.belief.bad_places:
            return None
        others = (place for place in self._places if place not in crowded)
        return min(others, key=lambda place: (busy[place], self._tries_on[place]), default=None)
