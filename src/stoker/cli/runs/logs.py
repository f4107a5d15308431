"""`stoker logs`: prints or follows a run's logs."""

import sys
import time
from collections.abc import Callable, Iterator

import click

from stoker.cli.runs.arguments import find_runs, job_matches, split_run_id
from stoker.cli.terminal import output
from stoker.config.files import home
from stoker.errors import StokerError, suggest
from stoker.store.history.records import JobRecord, StepRecord
from stoker.store.store import Store
from stoker.wording import one_line

_POLL_SECONDS = 0.1


class _LogReader:
    """Reads a run's logs incrementally, remembering how far each step's log has been read."""

    def __init__(self, store: Store, wanted: Callable[[JobRecord, StepRecord], bool]) -> None:
        self._store = store
        self._wanted = wanted
        self._offsets: dict[tuple[int, int], int] = {}
        self._done: set[int] = set()

    def steps(self, job: JobRecord) -> list[StepRecord]:
        """Return the wanted steps that have started.

        The job's own log of its set-up and clean-up is last, as step 0.
        """
        started = [step for step in self._store.runs.steps(job.id) if step.started_at]
        return [step for step in (*started, StepRecord(job.id, 0, "")) if self._wanted(job, step)]

    def read_new(self, job: JobRecord) -> Iterator[bytes]:
        """Yield the log lines that the job has written since the last call."""
        for step in () if job.id in self._done else self.steps(job):
            key = job.id, step.number
            if key not in self._offsets and step.number:
                yield f"> {one_line(step.name)}\n".encode()
            for lines in self._store.logs.read(job, step.number, self._offsets.setdefault(key, 0)):
                self._offsets[key] += len(lines)
                yield lines
        if job.status == "completed":
            self._done.add(job.id)


def _check_filters(store: Store, jobs: list[JobRecord], patterns: tuple[str, ...], number: int | None) -> None:
    """Raise StokerError if a job pattern or the step number matches nothing."""
    for pattern in patterns:
        if not any(job_matches(job, pattern) for job in jobs):
            raise StokerError(f"there is no job '{pattern}'", suggest(pattern, (job.path or job.name for job in jobs)))
    if number and not any(step.number == number for job in jobs for step in store.runs.steps(job.id)):
        raise StokerError(f"there is no step {number}", "'stoker show' numbers the steps")


@click.command()
@click.argument("words", nargs=-1, metavar="[RUN] [JOB]...")
@click.option("--job", "patterns", multiple=True, metavar="JOB", help="Only this job, by id, name or glob.")
@click.option("--step", "number", type=click.IntRange(0), metavar="N", help="Only this step, by its number.")
@click.option("--failed", is_flag=True, help="Only the steps that failed.")
@click.option("--follow", "-f", is_flag=True, help="Keep printing new lines until the run ends.")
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

    RUN defaults to all the runs that this project's last command started.
    """
    run_id, names = split_run_id(words)
    patterns += names

    def wanted(job: JobRecord, step: StepRecord) -> bool:
        at_fault = step.outcome == "failure" or (job.timed_out and step.outcome == "cancelled")
        at_fault |= not step.number and job.conclusion == "failure"
        return number in (None, step.number) and (at_fault or not failed)

    with Store(home()) as store:
        runs, reader = find_runs(store, run_id), _LogReader(store, wanted)
        while True:
            all_jobs = [job for run in runs for job in store.runs.jobs(run.id, replaced)]
            jobs = [job for job in all_jobs if not patterns or any(job_matches(job, pattern) for pattern in patterns)]
            for job in () if as_json else jobs:
                prefix = f"[{one_line(job.name)}] ".encode()
                for lines in reader.read_new(job):
                    try:
                        output.write_all(sys.stdout, output.format_log_lines(lines, prefix))
                    except BrokenPipeError:
                        return
            if not follow or all(run.status == "completed" for run in runs):
                break
            time.sleep(_POLL_SECONDS)
            store.cancel_abandoned_runs()
            runs = [store.runs.get(run.id) for run in runs]
        _check_filters(store, all_jobs, patterns, number)
        if runs[0].url:
            output.note(f"GitHub has the whole logs of this run: {runs[0].url}")
        if as_json:
            entries = [
                {"run": job.run, "job": job.path, "name": job.name, "step": step.number, "step_name": step.name}
                | {"text": b"".join(store.logs.read(job, step.number)).decode(errors="replace")}
                for job in jobs
                for step in reader.steps(job)
            ]
            output.print_json({"logs": entries})
