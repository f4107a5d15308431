#!/usr/bin/env python3
"""Scores `stoker bisect` on simulated ranges of 64 commits, beside `git bisect` with the same number of tries."""

import argparse
import statistics
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path
from random import Random

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.bisections import SimulatedRange, bisect

COMMITS = 64
# Each case has its settings, and the tries at once.
WITH_A_CULPRIT = {
    "Fails 30% after and 2% before; one GPU of 8 fails 30%": ({}, 8),
    "The same, one try at a time": ({}, 1),
    "The same, and that GPU always fails": ({"bad_gpu_rate": 1}, 8),
    "Always fails after, never before": ({"before": 0, "after": 1, "bad_gpu_rate": 0}, 1),
    "The same, 8 tries at once": ({"before": 0, "after": 1, "bad_gpu_rate": 0}, 8),
    "10% slower, with 2% noise": ({"slowdown": 0.1}, 1),
    "4% slower, with 2% noise": ({"slowdown": 0.04}, 1),
}
WITHOUT = {
    "Always fails": ({"before": 1, "after": 1}, 8),
    "Fails 30%": ({"before": 0.3, "after": 0.3}, 8),
    "Fails 10%": ({"before": 0.1, "after": 0.1}, 8),
    "Only one GPU fails, half the time": ({"before": 0, "after": 0, "bad_gpu_rate": 0.5}, 8),
    "No slower, with 2% noise": ({"slowdown": 0}, 1),
}


class GitBisect:
    """Asks git which commit of a straight history to try next."""

    def __init__(self, folder):
        self.folder = folder
        commit = "commit refs/heads/main\ncommitter t <t@example.com> 0 +0000\ndata 0\n"
        self.git("init", "-q")
        self.git("fast-import", "--quiet", data=commit * (COMMITS + 1))
        self.commits = self.git("rev-list", "--reverse", "main").split()
        self.middle = cache(self._middle)

    def git(self, *words, data=""):
        return subprocess.check_output(["git", *words], cwd=self.folder, input=data, text=True)

    def _middle(self, good, bad):
        return self.commits.index(self.git("rev-list", "--bisect", self.commits[bad], f"^{self.commits[good]}").strip())

    def find(self, simulated, tries, failures_needed):
        """Spread the tries evenly over the steps. A commit is bad if `failures_needed(repeats)` of its tries fail."""
        good, bad, steps_left = 0, COMMITS, COMMITS.bit_length() - 1
        while bad - good > 1:
            commit, repeats = self.middle(good, bad), max(1, tries // max(1, steps_left))
            tries, steps_left = tries - repeats, steps_left - 1
            failures = sum(simulated.run(commit, simulated.chance.randrange(simulated.gpus)) for _ in range(repeats))
            good, bad = (good, commit) if failures >= failures_needed(repeats) else (commit, bad)
        return bad


def share(flags):
    return f"{statistics.fmean(flags):.1%}"


def with_git(git, ranges, outcomes):
    """Score git when any failure counts, and with the threshold that turns out best, which a user would not know."""
    if ranges[0].slowdown is not None:
        return "", ""

    def right(failures_needed):
        pairs = zip(ranges, outcomes, strict=True)
        return [git.find(one, len(outcome.tries), failures_needed) == one.culprit for one, outcome in pairs]

    thresholds = (right(lambda repeats, rate=rate: max(1, rate * repeats)) for rate in (0.1, 0.15, 0.2, 0.25, 0.3))
    return share(right(lambda _: 1)), share(max(thresholds, key=sum))


def simulate(name, settings, at_once, args):
    ranges = [SimulatedRange(Random(f"{args.seed}/{name}/{number}"), **settings) for number in range(args.ranges)]
    return ranges, [bisect(one, at_once) for one in ranges]


def tries_and_rounds(outcomes):
    tries, rounds = [len(outcome.tries) for outcome in outcomes], [outcome.rounds for outcome in outcomes]
    return f"{statistics.fmean(tries):.0f}", f"{statistics.fmean(rounds):.0f}"


def row(*cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranges", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--only", default="", help="a part of the names of the cases to run")
    args = parser.parse_args()
    row("With a culprit", "Right", "Wrong commit", "Tries", "Rounds", "git, any failure", "git, best threshold")
    with tempfile.TemporaryDirectory() as folder:
        git = GitBisect(folder)
        for name, case in WITH_A_CULPRIT.items():
            if args.only in name:
                ranges, outcomes = simulate(name, *case, args)
                named = [outcome.candidates[0] if outcome.kind == "commit" else None for outcome in outcomes]
                right = [commit == one.culprit for commit, one in zip(named, ranges, strict=True)]
                wrong = [commit is not None and not is_right for commit, is_right in zip(named, right, strict=True)]
                row(name, share(right), share(wrong), *tries_and_rounds(outcomes), *with_git(git, ranges, outcomes))
    row("With no culprit", "No commit at fault", "A commit is named", "Tries", "Rounds")
    for name, case in WITHOUT.items():
        if args.only in name:
            outcomes = simulate(name, *case, args)[1]
            cleared = share([outcome.kind in ("always_fails", "no_difference") for outcome in outcomes])
            row(name, cleared, share([outcome.kind == "commit" for outcome in outcomes]), *tries_and_rounds(outcomes))


if __name__ == "__main__":
    main()
