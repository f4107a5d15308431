"""Decides which names of GitHub's runners stand for machines. No I/O."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from stoker.github.importing.actions import GitHubJob, GitHubRun
from stoker.store.results.imports import ImportedJobRunner

_HOSTED_NAME = re.compile(r"GitHub Actions( \d+)?|Hosted Agent")
_ONE_SHOT_THRESHOLD = 5
"""So many names that are used only once, for one job of a workflow or one set of labels, are no coincidence."""

_Reason = Literal["hosted", "one-shot"]


class UnknownMachineGroup(Struct):
    """Jobs whose runners' names say nothing about a machine. The fields are keys of `stoker import --json`."""

    reason: _Reason
    hardware: str
    jobs: int
    example: str


def is_hosted(job: GitHubJob) -> bool:
    """Return whether GitHub hosts the job's runner. Its name may come up again, but never for the same machine."""
    return job.runner_group_name == "GitHub Actions" or bool(_HOSTED_NAME.fullmatch(job.runner_name or ""))


def hardware_labels(run: GitHubRun, job: GitHubJob) -> str:
    """Return the labels that identify the job's kind of hardware. Runners that share them are compared.

    A label that is specific to one runner or one run is dropped or masked, since it would leave nothing to compare.
    """
    labels = {label.lower().replace(str(run.id), "*") for label in job.labels}
    general_labels = labels - {"self-hosted", (job.runner_name or "").lower()}
    return ",".join(sorted(general_labels or labels))


def machine_name(runner: str, pattern: str) -> str:
    """Return what the pattern's first matching group, or else the pattern, finds in the name. Default to the name."""
    match = re.search(pattern, runner) if pattern else None
    if not match:
        return runner
    return next(filter(None, match.groups()), match[0]) or runner


def assign_machines(
    placements: Sequence[ImportedJobRunner], pattern: str
) -> tuple[dict[int, str], list[UnknownMachineGroup]]:
    """Return each observation's machine, or "" if it is unknown, and the groups of unknown ones, largest first."""
    hosted = [job for job in placements if job.hosted]
    self_hosted = [job for job in placements if not job.hosted]
    names = {job.observation: "" if job.hosted else machine_name(job.runner, pattern) for job in placements}
    uses = Counter(names.values())
    used_once = [job for job in self_hosted if uses[names[job.observation]] == 1]
    # An autoscaler shows in the labels that it serves or, if it makes up a label each time, in the jobs.
    by_labels = Counter(job.hardware for job in used_once)
    by_job = Counter((job.workflow, job.job) for job in used_once)
    unknown: defaultdict[tuple[_Reason, str], list[str]] = defaultdict(list)
    for job in used_once:
        if max(by_labels[job.hardware], by_job[job.workflow, job.job]) >= _ONE_SHOT_THRESHOLD:
            names[job.observation] = ""
            shared_labels = job.hardware if by_labels[job.hardware] > 1 else ""
            unknown["one-shot", shared_labels].append(job.runner)
    for job in hosted:
        unknown["hosted", job.hardware].append(job.runner)
    groups = [
        UnknownMachineGroup(reason, labels, len(runners), runners[0]) for (reason, labels), runners in unknown.items()
    ]
    return names, sorted(groups, key=lambda group: -group.jobs)
