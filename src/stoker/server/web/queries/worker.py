"""The query worker: a process that answers the query in its argument, as JSON on its standard output."""

import os
import sys
import time

import msgspec

from stoker.config.files import home
from stoker.errors import MachineError, StokerError
from stoker.gpu.health import quarantine
from stoker.gpu.inventory import discover
from stoker.gpu.leasing.leases import read_gpu_states
from stoker.gpu.model import find_gpu
from stoker.gpu.status import machine_status
from stoker.results.model import JobObservation, ResultHistory
from stoker.results.selection import select_for_blame
from stoker.server.web.queries import messages
from stoker.server.web.views.heatmap import build_heatmaps
from stoker.server.web.views.telemetry import job_telemetry
from stoker.store.history.queries import HistoryQueries
from stoker.store.results.causes import likely_causes
from stoker.store.results.observations import source_for_job
from stoker.store.store import Store

_MAX_JOBS = 100_000


def _select_jobs(store: Store, query: messages.ResultsQuery) -> list[JobObservation]:
    since = time.time() - query.days * 86_400 if query.days else 0
    jobs = store.observations.latest(query.project, since, _MAX_JOBS)
    if query.by_hand:
        jobs = [job for job in jobs if job.by_hand]
    if not query.public:
        return jobs
    # An anonymous viewer gets the results of the runs that they may open: none ingested, imported or run by hand.
    visible = set(map(source_for_job, HistoryQueries(store.database, query.public).visible_jobs(query.project)))
    return [job for job in jobs if job.source in visible]


def _analyse_tests(store: Store, query: messages.ResultsQuery) -> object:
    from stoker.verdicts.failures.blame import blame

    jobs = select_for_blame(_select_jobs(store, query))
    history = ResultHistory(jobs, store.results.tests(jobs), store.results.names(query.project))
    if not query.public:
        history.failures = store.failures.of_all(jobs)
    report = blame(history)
    return report if query.view == "blame" else build_heatmaps(history, report)


def _analyse_benchmarks(store: Store, query: messages.ResultsQuery) -> object:
    from stoker.server.web.views.benchmark_charts import build_benchmark_page
    from stoker.store.results.benchmark_history import analyse_benchmarks

    report = analyse_benchmarks(store, query.project, _select_jobs(store, query), query.verdicts, bool(query.public))
    return report if query.view == "trends" else build_benchmark_page(report)


def _query_store(store: Store, query: messages.StoreQuery) -> object:
    match query:
        case messages.CausesQuery():
            return likely_causes(store, query.project, query.jobs)
        case messages.TelemetryQuery():
            return job_telemetry(store, query.job)
        case messages.ResultsQuery():
            if query.view in ("blame", "heatmap"):
                return _analyse_tests(store, query)
            return _analyse_benchmarks(store, query)


def _execute(query: messages.Query) -> object:
    match query:
        case messages.GpuStatusQuery():
            inventory = discover()
            return machine_status(*read_gpu_states(inventory), inventory.notes)
        case messages.ReleaseGpuQuery():
            gpus = quarantine.known_gpus(discover().gpus)
            return quarantine.release_if_quarantined(find_gpu(query.gpu, gpus), gpus)
        case _:
            os.nice(5)
            with Store(home()) as store:
                return _query_store(store, query)


def main() -> None:
    query = msgspec.json.decode(sys.argv[1], type=messages.Query)
    reply: messages.QueryResult | messages.QueryFailure
    try:
        reply = messages.QueryResult(msgspec.Raw(msgspec.json.encode(_execute(query))))
    except StokerError as error:
        reply = messages.QueryFailure(error.message, error.hint, isinstance(error, MachineError))
    sys.stdout.buffer.write(msgspec.json.encode(reply))


if __name__ == "__main__":
    main()
