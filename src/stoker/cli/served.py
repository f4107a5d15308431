"""Tells of the runs that a command has asked the server for."""

import time

from stoker.cli import output, summary, verdicts
from stoker.server.control import Answer
from stoker.store.history import documents
from stoker.store.store import Store

_POLL = 0.2


def _wait(store: Store, run_ids: list[int]) -> None:
    """A job that needs approval would keep the user waiting for days, so each is named once."""
    named: set[int] = set()
    while going := [run_id for run_id in run_ids if store.runs.get(run_id).status != "completed"]:
        for job in (job for run_id in going for job in store.runs.jobs(run_id)):
            if job.awaits_approval and job.id not in named:
                named.add(job.id)
                output.note(output.one_line(f"'{job.name}' waits for {job.reason}: stoker approve {job.run}"))
        time.sleep(_POLL)


def report(store: Store, answer: Answer, wait: bool, as_json: bool) -> int:
    """Interrupting the wait leaves the runs going."""
    for run in map(store.runs.get, answer.runs):
        name = output.one_line(run.title or run.workflow)
        output.say(f"Run {run.id}, {name}: {answer.url}/runs/{run.id}", aside=as_json)
    if wait:
        _wait(store, answer.runs)
    runs = [store.runs.get(number) for number in answer.runs]
    jobs = {run.id: store.runs.jobs(run.id) for run in runs if wait}
    causes = {job: cause for run in runs if wait for job, cause in verdicts.causes(store, run, jobs[run.id]).items()}
    for run in runs if wait else ():
        sentences = {job: cause.sentence for job, cause in causes.items()}
        output.say("\n" + summary.closing(store, run, jobs[run.id], sentences), aside=as_json)
    if as_json:
        output.document({"runs": [documents.of_run(store, run, causes) for run in runs]})
    if any(job.machine_fault for own in jobs.values() for job in own):
        return 3
    return int(wait and any(run.conclusion in ("failure", "cancelled") for run in runs))
