"""`stoker sweep`."""

import re
from collections.abc import Sequence
from typing import Any

import click
from msgspec import Struct
from msgspec.structs import replace

from stoker.cli import output, summary, verdicts
from stoker.cli.flags import RunFlags, Setting, run_options
from stoker.cli.output import faint, one_line
from stoker.cli.session import Ended, drive
from stoker.cli.starting import prepare
from stoker.config.files import home
from stoker.engine.request import RunRequest
from stoker.engine.sweep import Sweep, SweepTry, find_step
from stoker.errors import StokerError
from stoker.pools.fork_server import ForkServer
from stoker.project.choice import Choice
from stoker.store.history.records import JobRecord
from stoker.store.store import Store
from stoker.verdicts.rates import interval
from stoker.wording import plural
from stoker.workflow.model import Job, Workflow
from stoker.workflow.selection import Selection

MAX_REPEATS = 1000


class _Place(Struct):
    """One leg on one set of GPUs, over all of its copies."""

    job: JobRecord
    tries: list[SweepTry] = []
    trouble: str = ""

    @property
    def failures(self) -> int:
        return sum(one.failed for one in self.tries)

    def label(self, with_machine: bool) -> str:
        if not self.job.gpus:
            return self.job.copy.rpartition("#")[0] or self.job.copy
        return f"{self.job.machine}:" * with_machine + ", ".join(self.job.gpus)

    def row(self, with_job: bool, with_machine: bool, bad: bool) -> list[str]:
        cells = [one_line(self.job.leg_name)] * with_job + [
            self.label(with_machine),
            f"{self.failures} of {len(self.tries)}",
        ]
        if self.tries:
            low, high = interval(self.failures, len(self.tries))
            cells += [f"{self.failures / len(self.tries):.0%}", f"{low:.0%} to {high:.0%}"]
        matches = sum(one.matches for one in self.tries)
        remark = faint(one_line(f"{plural(matches, 'matching line') * bool(matches)} {self.trouble}"))
        return [*cells, output.styled("bad ", "red") * bad + remark]

    def is_in(self, machine: str, boards: Sequence[str]) -> bool:
        """With no boards named, the whole machine is meant."""
        return self.job.machine == machine and (not boards or not set(boards).isdisjoint(self.job.boards))

    def document(self) -> dict[str, Any]:
        job, count = self.job, len(self.tries)
        about = {"job": job.leg_name, "machine": job.machine, "gpus": job.gpus, "boards": job.boards}
        rate = {"rate": self.failures / count, "interval": interval(self.failures, count)} if count else {}
        counts = {"tries": count, "failures": self.failures, "matches": sum(one.matches for one in self.tries)}
        return about | counts | {"rate": None, "interval": None} | rate | {"trouble": self.trouble}


def _places(ended: Ended) -> list[_Place]:
    places: dict[tuple[str, str], _Place] = {}
    for job in (job for job in ended.all_jobs if job.copy):
        place = places.setdefault((job.leg_name, job.copy.rpartition("#")[0] or job.copy), _Place(job))
        place.job = place.job if place.job.started_at else job
        place.tries += (tries := ended.tries.get(job.id, []))
        if job.machine_fault or (job.conclusion == "failure" and not tries):
            place.trouble = place.trouble or job.reason
    return list(places.values())


def _swept_job(workflow: Workflow, selection: Selection) -> Job:
    job = next(job for job in workflow.jobs.values() if selection.names(job))
    if not job.call:
        return job
    if job.id in workflow.called and selection.inside(job).jobs:
        return _swept_job(workflow.called[job.id], selection.inside(job))
    raise StokerError(f"'{job.id}' calls a workflow", f"name a job inside it: --job {job.id}/ID")


def _only_request(choice: Choice, requests: list[tuple[RunRequest, Workflow]]) -> tuple[RunRequest, Workflow]:
    if len(requests) > 1:
        files = ", ".join(workflow.file for _, workflow in requests)
        raise StokerError(f"several workflows have this job: {files}", "name one file")
    if not requests:
        reasons = [f"{one.loaded.source.file}: {one.why_not}" for one in choice.workflows]
        raise StokerError(f"there is nothing to sweep. {'; '.join(reasons)}".strip(), "name a workflow's file")
    return requests[0]


def _report(store: Store, setting: Setting, ended: Ended, file: str) -> int:
    from stoker.verdicts.sweeps import Count, judge

    (run,), places, aside = ended.runs, _places(ended), setting.flags.as_json
    counts = [
        Count(job.machine, job.boards, job.hardware, len(tries), sum(one.failed for one in tries), job.leg_name)
        for job in ended.all_jobs
        if (tries := ended.tries.get(job.id))
    ]
    outcome = judge(counts, workflow=file, job=setting.flags.jobs[0]) if counts else None
    if outcome:
        with_job = len({place.job.leg_name for place in places}) > 1
        with_machine = len({place.job.machine for place in places}) > 1
        titles = ["JOB"] * with_job + ["WHERE", "FAILED", "RATE", "95% INTERVAL", ""]
        rows = (
            place.row(with_job, with_machine, any(place.is_in(one.machine, one.boards) for one in outcome.bad))
            for place in places
        )
        table = output.table([list(map(faint, titles)), *rows])
        output.say(f"\n{table}\n\n{output.plain(outcome.sentence)}", aside)
        output.say(faint(f"Logs: stoker logs {run.id} --failed"), aside)
        for culprit in outcome.bad:
            verdicts.quarantine(setting.settings, culprit.machine, culprit.boards, culprit.sentence)
    else:
        output.say(f"\n{summary.closing(store, run, ended.all_jobs, {})}\n\nNo try was made.", aside)
    if setting.flags.as_json:
        verdict = {"bad": outcome.bad, "suspects": outcome.suspects, "verdict": outcome.sentence} if outcome else {}
        empty: dict[str, Any] = {"bad": [], "suspects": [], "verdict": "No try was made."}
        output.document({"run": run.id, "places": [place.document() for place in places]} | empty | verdict)
    return ended.status or int(not counts or any(place.failures for place in places))


@click.command()
@click.option(
    "--repeat",
    type=click.IntRange(1, MAX_REPEATS),
    default=30,
    metavar="N",
    show_default=True,
    help="Tries in each place.",
)
@click.option("--step", default="", metavar="NAME", help="Repeat just this step, by id or name, after a single set-up.")
@click.option("--fail-pattern", default="", metavar="REGEX", help="A try whose output has a matching line has failed.")
@click.option(
    "--gpus", type=click.IntRange(1), metavar="N", help="GPUs for each try. Default: the runner's count, or 1."
)
@run_options
@click.pass_obj
def sweep(
    helper: ForkServer | None, /, repeat: int, step: str, fail_pattern: str, gpus: int | None, **given: Any
) -> int:
    """Run one job over and over on every fitting GPU, and compare their failure rates.

    The jobs that it needs run once. The status is 1 if any try failed.
    """
    flags = RunFlags(**given)
    if len(flags.jobs) != 1:
        raise StokerError("a sweep takes one job", "name it with --job ID; 'stoker plan' lists the jobs")
    try:
        re.compile(fail_pattern)
    except re.error as error:
        raise StokerError(f"--fail-pattern: {error}", "put a backslash before a bracket or another sign") from None
    setting = Setting(flags)
    with Store(home()) as store:
        request, workflow = _only_request(*prepare(setting, store))
        job = _swept_job(workflow, setting.selection)
        if step:
            find_step(job, step)
        request = replace(request, sweep=Sweep(repeat, step, fail_pattern, gpus))
        ended = drive(
            store, setting.settings, helper, flags, setting.secrets, lambda engine: [engine.submit(request, workflow)]
        )
        return _report(store, setting, ended, workflow.file)
