"""`stoker logs`."""

import sys
import time
from collections.abc import Callable, Iterator

import click

from stoker.cli import output
from stoker.cli.lookup import find_runs, is_named, split_run
from stoker.config.files import home
from stoker.errors import StokerError, suggest
from stoker.store.history.records import JobRecord, StepRecord
from stoker.store.store import Store

_POLL = 0.1


class _Reader:
    """Remembers how far each step's log was read."""

    def __init__(self, store: Store, wanted: Callable[[JobRecord, StepRecord], bool]) -> None:
        self._store = store
        self._wanted = wanted
        self._offsets: dict[tuple[int, int], int] = {}
        self._done: set[int] = set()

    def steps(self, job: JobRecord) -> list[StepRecord]:
        """Last comes the job's own log, which tells of its set-up and its clean-up."""
        started = [step for step in self._store.runs.steps(job.id) if step.started_at]
        return [step for step in (*started, StepRecord(job.id, 0, "")) if self._wanted(job, step)]

    def news(self, job: JobRecord) -> Iterator[bytes]:
        for step in () if job.id in self._done else self.steps(job):
            key = job.id, step.number
            if key not in self._offsets and step.number:
                yield f"> {output.one_line(step.name)}\n".encode()
            for lines in self._store.logs.read(job, step.number, self._offsets.setdefault(key, 0)):
                self._offsets[key] += len(lines)
                yield lines
        if job.status == "completed":
            self._done.add(job.id)


def _check_named(store: Store, jobs: list[JobRecord], patterns: tuple[str, ...], number: int | None) -> None:
    for pattern in patterns:
        if not any(is_named(job, pattern) for job in jobs):
            raise StokerError(f"there is no job '{pattern}'", suggest(pattern, (job.path for job in jobs)))
    if number and not any(step.number == number for job in jobs for step in store.runs.steps(job.id)):
        raise StokerError(f"there is no step {number}", "'stoker show' numbers the steps")


@click.command()
@click.argument("words", nargs=-1, metavar="[RUN] [JOB]...")
@click.option("--job", "patterns", multiple=True, metavar="JOB", help="Only this job, by id, name or glob.")
@click.option("--step", "number", type=click.IntRange(0), metavar="N", help="Only this step, by its number.")
@click.option("--failed", is_flag=True, help="Only the steps that failed.")
@click.option("--follow", "-f", is_flag=True, help="Go on until the run ends.")
@click.option("--all", "replaced", is_flag=True, help="Also the tries that a rerun or a retry replaced.")
@output.json_option
def logs(
    words: tuple[str, ...],
    patterns: tuple[str, ...],
    number: int | None,
    failed: bool,
    follow: bool,
    replaced: bool,
    as_json: bool,
) -> None:
    """Print a run's logs.

    RUN defaults to all that this project's last command started.
    """
    run_id, names = split_run(words)
    patterns += names

    def wanted(job: JobRecord, step: StepRecord) -> bool:
        at_fault = step.outcome == "failure" or (job.timed_out and step.outcome == "cancelled")
        at_fault |= not step.number and job.conclusion == "failure"
        return number in (None, step.number) and (at_fault or not failed)

    with Store(home()) as store:
        runs, reader = find_runs(store, run_id), _Reader(store, wanted)
        while True:
            every = [job for run in runs for job in store.runs.jobs(run.id, replaced)]
            jobs = [job for job in every if not patterns or any(is_named(job, pattern) for pattern in patterns)]
            for job in () if as_json else jobs:
                prefix = f"[{output.one_line(job.name)}] ".encode()
                for lines in reader.news(job):
                    try:
                        output.write_all(sys.stdout, output.readable(lines, prefix))
                    except BrokenPipeError:
                        return
            if not follow or all(run.status == "completed" for run in runs):
                break
            time.sleep(_POLL)
            store.close_abandoned()
            runs = [store.runs.get(run.id) for run in runs]
        _check_named(store, every, patterns, number)
        if as_json:
            entries = [
                {"run": job.run, "job": job.path, "name": job.name, "step": step.number, "step_name": step.name}
                | {"text": b"".join(store.logs.read(job, step.number)).decode(errors="replace")}
                for job in jobs
                for step in reader.steps(job)
            ]
            output.document({"logs": entries})
