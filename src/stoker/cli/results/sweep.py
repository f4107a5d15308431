"""`stoker sweep`: repeats a job on every matching GPU and compares failure rates."""

import re
from collections.abc import Sequence
from typing import Any

import click
from msgspec import Struct
from msgspec.structs import replace

from stoker.cli.runs import failure_causes
from stoker.cli.terminal import output, summary
from stoker.cli.terminal.output import dim
from stoker.cli.workflows.flags import RunFlags, RunSetup, run_options
from stoker.cli.workflows.foreground import FinishedRuns, run_in_foreground
from stoker.cli.workflows.run_requests import only_request, prepare_requests
from stoker.config.files import home
from stoker.engine.sweep import Sweep, find_step
from stoker.engine.sweep_tries import SweepTry
from stoker.errors import StokerError
from stoker.pools.local.fork_server import ForkServer
from stoker.store.history.records import JobRecord
from stoker.store.store import Store
from stoker.verdicts.failures.rates import wilson_interval
from stoker.wording import one_line, plural, strip_escapes
from stoker.workflow.model import JobDefinition, Workflow
from stoker.workflow.selection import JobSelection

MAX_REPEATS = 1000


class _TargetResults(Struct):
    """The results of one matrix leg on one set of GPUs, over all of its copies."""

    job: JobRecord
    tries: list[SweepTry] = []
    trouble: str = ""

    @property
    def failures(self) -> int:
        return sum(sweep_try.failed for sweep_try in self.tries)

    def label(self, with_machine: bool) -> str:
        if not self.job.gpus:
            return self.job.copy.rpartition("#")[0] or self.job.copy
        gpus = ", ".join(self.job.gpus)
        return f"{self.job.machine}:{gpus}" if with_machine else gpus

    def row(self, with_job: bool, with_machine: bool, bad: bool) -> list[str]:
        cells = [one_line(self.job.leg_name)] if with_job else []
        cells += [self.label(with_machine), f"{self.failures} of {len(self.tries)}"]
        if self.tries:
            low, high = wilson_interval(self.failures, len(self.tries))
            cells += [f"{self.failures / len(self.tries):.0%}", f"{low:.0%} to {high:.0%}"]
        matches = sum(sweep_try.matches for sweep_try in self.tries)
        matched = plural(matches, "matching line") if matches else ""
        remark = dim(one_line(f"{matched} {self.trouble}"))
        return [*cells, output.styled("bad ", "red") + remark if bad else remark]

    def is_in(self, machine: str, boards: Sequence[str]) -> bool:
        """Return whether this is on `machine` and uses one of these physical GPUs, or any GPU if none is given."""
        return self.job.machine == machine and (not boards or not set(boards).isdisjoint(self.job.boards))

    def document(self) -> dict[str, Any]:
        job, count = self.job, len(self.tries)
        about = {"job": job.leg_name, "machine": job.machine, "gpus": job.gpus, "boards": job.boards}
        rate = {"rate": self.failures / count, "interval": wilson_interval(self.failures, count)} if count else {}
        counts = {
            "tries": count,
            "failures": self.failures,
            "matches": sum(sweep_try.matches for sweep_try in self.tries),
        }
        return about | counts | {"rate": None, "interval": None} | rate | {"trouble": self.trouble}


def _group_by_target(finished: FinishedRuns) -> list[_TargetResults]:
    targets: dict[tuple[str, str], _TargetResults] = {}
    for job in (job for job in finished.all_jobs if job.copy):
        target = targets.setdefault((job.leg_name, job.copy.rpartition("#")[0] or job.copy), _TargetResults(job))
        target.job = target.job if target.job.started_at else job
        tries = finished.tries.get(job.id, [])
        target.tries += tries
        if job.machine_fault or (job.conclusion == "failure" and not tries):
            target.trouble = target.trouble or job.reason
    return list(targets.values())


def _swept_job(workflow: Workflow, selection: JobSelection) -> JobDefinition:
    """Return the job that --job names, following calls into reusable workflows."""
    job = next(job for job in workflow.jobs.values() if selection.includes(job))
    if not job.call:
        return job
    if job.id in workflow.called and selection.for_callee(job).jobs:
        return _swept_job(workflow.called[job.id], selection.for_callee(job))
    raise StokerError(f"'{job.id}' calls a workflow", f"name a job inside it: --job {job.id}/ID")


def _report(store: Store, setup: RunSetup, finished: FinishedRuns, file: str) -> int:
    """Print the sweep's table and verdict, and return the exit status."""
    from stoker.verdicts.failures.sweeps import SweepCount, judge_sweep

    (run,), targets, to_stderr = finished.runs, _group_by_target(finished), setup.flags.as_json
    counts = [
        SweepCount(
            job.machine,
            job.boards,
            job.hardware,
            len(tries),
            sum(sweep_try.failed for sweep_try in tries),
            job.leg_name,
            job.selector,
        )
        for job in finished.all_jobs
        if (tries := finished.tries.get(job.id))
    ]
    outcome = judge_sweep(counts, workflow=file, job=setup.flags.jobs[0]) if counts else None
    if outcome:
        with_job = len({target.job.leg_name for target in targets}) > 1
        with_machine = len({target.job.machine for target in targets}) > 1
        titles = ["WHERE", "FAILED", "RATE", "95% INTERVAL", ""]
        if with_job:
            titles.insert(0, "JOB")
        rows = (
            target.row(with_job, with_machine, any(target.is_in(bad.machine, bad.boards) for bad in outcome.bad))
            for target in targets
        )
        table = output.table([list(map(dim, titles)), *rows])
        output.echo(f"\n{table}\n\n{strip_escapes(outcome.sentence)}", to_stderr)
        output.echo(dim(f"Logs: stoker logs {run.id} --failed"), to_stderr)
        for culprit in outcome.bad:
            failure_causes.quarantine(setup.settings, culprit.machine, culprit.boards, culprit.sentence)
    else:
        output.echo(f"\n{summary.closing_summary(store, run, finished.all_jobs, {})}\n\nNo try was made.", to_stderr)
    if setup.flags.as_json:
        verdict = {"bad": outcome.bad, "suspects": outcome.suspects, "verdict": outcome.sentence} if outcome else {}
        empty: dict[str, Any] = {"bad": [], "suspects": [], "verdict": "No try was made."}
        output.print_json({"run": run.id, "places": [target.document() for target in targets]} | empty | verdict)
    return finished.status or int(not counts or any(target.failures for target in targets))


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
    fork_server: ForkServer | None, /, repeat: int, step: str, fail_pattern: str, gpus: int | None, **options: Any
) -> int:
    """Run one job repeatedly on every matching GPU, and compare their failure rates.

    The jobs that it needs run once. The status is 1 if any try failed.
    """
    flags = RunFlags(**options)
    if len(flags.jobs) != 1:
        raise StokerError("a sweep takes one job", "name it with --job ID; 'stoker plan' lists the jobs")
    try:
        re.compile(fail_pattern)
    except re.error as error:
        raise StokerError(
            f"--fail-pattern: {error}", "put a backslash before a bracket or another special character"
        ) from None
    setup = RunSetup(flags)
    with Store(home()) as store:
        request, workflow = only_request(*prepare_requests(setup, store), "sweep")
        job = _swept_job(workflow, setup.selection)
        if step:
            find_step(job, step)
        request = replace(request, sweep=Sweep(repeat, step, fail_pattern, gpus))
        finished = run_in_foreground(
            store, setup.settings, fork_server, flags, setup.secrets, lambda engine: [engine.submit(request, workflow)]
        )
        return _report(store, setup, finished, workflow.file)
