"""Simulated ranges of commits, and a bisection of them with Stoker's own strategy."""

import math
from dataclasses import dataclass, field
from random import Random

from stoker.verdicts.bisection.belief import Sample
from stoker.verdicts.bisection.search import DEFAULT_MAX_TRIES, Search, SearchState, ancestry


@dataclass
class SimulatedRange:
    """Commit 0 is good, and the last one is bad. With `slowdown`, a try is a benchmark, and otherwise a test."""

    chance: Random
    commits: int = 64
    before: float = 0.02
    after: float = 0.3
    gpus: int = 8
    bad_gpu_rate: float = 0.3
    """The share of tries that one of the GPUs fails by itself, with no sign of a fault."""
    slowdown: float | None = None
    noise: float = 0.02
    broken: range = range(0)
    """The commits that do not build."""
    culprit: int = 0
    speeds: list = field(default_factory=list)

    def __post_init__(self):
        self.culprit = self.culprit or self.chance.randint(1, self.commits)
        self.bad_gpu = self.chance.randrange(self.gpus)
        self.speeds = [self.chance.uniform(0.92, 1.08) for _ in range(self.gpus)]

    def run(self, commit, gpu):
        """Return a try's value, or None if the commit does not build."""
        if commit in self.broken:
            return None
        chance, has_culprit = self.chance, commit >= self.culprit
        if self.slowdown is not None:
            disturbance = chance.uniform(1.1, 1.6) if chance.random() < 0.03 else 1
            return math.log(self.speeds[gpu] * (1 + self.slowdown * has_culprit) * disturbance) + chance.gauss(
                0, self.noise
            )
        fails = chance.random() < (self.after if has_culprit else self.before)
        return float(fails or (gpu == self.bad_gpu and chance.random() < self.bad_gpu_rate))


@dataclass
class Outcome:
    kind: str
    candidates: list
    tries: list
    """The commit and the GPU of each try."""
    rounds: int


def bisect(simulated, at_once=1, max_tries=DEFAULT_MAX_TRIES, history=()):
    """Run tries in rounds. One that may run anywhere gets a random GPU that is free."""
    contains = ancestry([[], *([commit] for commit in range(simulated.commits))])
    search = Search(contains, None if simulated.slowdown is None else 0.02, history)
    samples, without_result, tries, rounds = [], [], [], 0
    while True:
        state = SearchState(search, samples, without_result, range(simulated.gpus))
        if state.finding or len(tries) >= max_tries:
            return Outcome(state.finding.kind if state.finding else "unsure", list(state.candidates), tries, rounds)
        pending = []
        while len(pending) < min(at_once, max_tries - len(tries)) and (wanted := state.next_try(pending)):
            pending.append(wanted)
        free = [gpu for gpu in range(simulated.gpus) if gpu not in {wanted.place for wanted in pending}]
        simulated.chance.shuffle(free)
        rounds += 1
        for wanted in pending:
            gpu = free.pop() if wanted.place is None else wanted.place
            tries.append((wanted.commit, gpu))
            if (value := simulated.run(wanted.commit, gpu)) is None:
                without_result.append(wanted.commit)
            else:
                samples.append(Sample(wanted.commit, gpu, value))
