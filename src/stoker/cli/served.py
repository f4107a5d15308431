"""Reports on the runs that a command has asked the server to start."""

import time

from stoker.cli import output, summary, verdicts
from stoker.server.control import ControlReply
from stoker.store.history import documents
from stoker.store.store import Store

_POLL_INTERVAL = 0.2


def _wait(store: Store, run_ids: list[int]) -> None:
    """Wait for the runs to end.

    Each job that needs approval is named once, since it could keep the user waiting for days.
    """
    named: set[int] = set()
    while unfinished := [run_id for run_id in run_ids if store.runs.get(run_id).status != "completed"]:
        for job in (job for run_id in unfinished for job in store.runs.jobs(run_id)):
            if job.awaits_approval and job.id not in named:
                named.add(job.id)
                output.note(output.one_line(f"'{job.name}' waits for {job.reason}: stoker approve {job.run}"))
        time.sleep(_POLL_INTERVAL)


def report(store: Store, reply: ControlReply, wait: bool, as_json: bool) -> int:
    """Print the runs' links and, with `wait`, their results. Return the exit status.

    Interrupting the wait does not cancel the runs.
    """
    for run in map(store.runs.get, reply.runs):
        name = output.one_line(run.title or run.workflow)
        output.say(f"Run {run.id}, {name}: {reply.url}/runs/{run.id}", aside=as_json)
    if wait:
        _wait(store, reply.runs)
    runs = [store.runs.get(run_id) for run_id in reply.runs]
    awaited = runs if wait else []
    causes = {}
    has_machine_fault = False
    for run in awaited:
        jobs = store.runs.jobs(run.id)
        causes.update(verdicts.causes(store, run, jobs))
        has_machine_fault |= any(job.machine_fault for job in jobs)
        sentences = {job_id: cause.sentence for job_id, cause in causes.items()}
        output.say("\n" + summary.closing(store, run, jobs, sentences), aside=as_json)
    if as_json:
        output.document({"runs": [documents.of_run(store, run, causes) for run in runs]})
    if has_machine_fault:
        return 3
    return 1 if any(run.conclusion in ("failure", "cancelled") for run in awaited) else 0
