"""Which runner names stand for machines. No I/O."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence

from msgspec import Struct

from stoker.github.actions import Job, Run
from stoker.store.results.imports import Placement

_HOSTED = re.compile(r"GitHub Actions( \d+)?|Hosted Agent")
_ENOUGH = 5
"""So many names that never return, for one job of a workflow, are no chance."""


class Unknowable(Struct):
    """Jobs whose runners' names say nothing about a machine."""

    reason: str
    """`hosted` or `one-shot`."""
    hardware: str
    jobs: int
    example: str


def is_hosted(job: Job) -> bool:
    """Such a name may come up again, but never for the same machine."""
    return job.runner_group_name == "GitHub Actions" or bool(_HOSTED.fullmatch(job.runner_name or ""))


def hardware(run: Run, job: Job) -> str:
    """Runners that are asked for by the same labels are peers. A label for one runner or one run would leave none."""
    labels = {label.lower().replace(str(run.id), "*") for label in job.labels}
    return ",".join(sorted(labels - {"self-hosted", (job.runner_name or "").lower()} or labels))


def machine_of(runner: str, pattern: str) -> str:
    """What the pattern's first group, or else the pattern, matches in the name. With no match, the name itself."""
    match = re.search(pattern, runner) if pattern else None
    return (next(filter(None, match.groups()), match[0]) if match else "") or runner


def machines(placements: Sequence[Placement], pattern: str) -> tuple[dict[int, str], list[Unknowable]]:
    """Each observation's machine, or an empty name; and why those are empty, the commonest cause first."""
    names = {one.observation: "" if one.hosted else machine_of(one.runner, pattern) for one in placements}
    uses = Counter(names.values())
    lone = [one for one in placements if not one.hosted and uses[names[one.observation]] == 1]
    # An autoscaler shows in the labels that it serves or, if it makes up a label each time, in the jobs.
    by_labels, by_job = Counter(one.hardware for one in lone), Counter((one.workflow, one.job) for one in lone)
    causes: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
    for one in lone:
        if max(by_labels[one.hardware], by_job[one.workflow, one.job]) >= _ENOUGH:
            names[one.observation] = ""
            causes["one-shot", one.hardware if by_labels[one.hardware] > 1 else ""].append(one.runner)
    for one in placements:
        if one.hosted:
            causes["hosted", one.hardware].append(one.runner)
    unknowable = [Unknowable(reason, labels, len(found), found[0]) for (reason, labels), found in causes.items()]
    return names, sorted(unknowable, key=lambda group: -group.jobs)
