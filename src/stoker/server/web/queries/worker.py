"""The query worker: a process that answers the query in its argument, as JSON on its standard output."""

import os
import sys

import msgspec

from stoker.config.files import home
from stoker.config.settings import Settings
from stoker.errors import MachineError, StokerError
from stoker.server.web.queries import analyses, messages
from stoker.server.web.views.telemetry import job_telemetry
from stoker.store.diff.runs import compare_runs, find_attempt
from stoker.store.results.causes import likely_causes
from stoker.store.store import Store
from stoker.store.usage.report import usage_report


def _query_store(store: Store, query: messages.Query) -> object:
    match query:
        case messages.CausesQuery():
            return likely_causes(store, query.project, query.jobs)
        case messages.TelemetryQuery():
            return job_telemetry(store, query.job)
        case messages.ResultsQuery():
            if query.view in ("blame", "heatmap"):
                return analyses.analyse_tests(store, query)
            return analyses.analyse_benchmarks(store, query)
        case messages.DiffQuery():
            before, after = find_attempt(store, *query.before), find_attempt(store, *query.after)
            return compare_runs(store, before, after, query.min_change)
        case messages.UsageQuery():
            settings = msgspec.json.decode(query.settings, type=Settings)
            return usage_report(store, settings, query.by, query.projects, query.days)


def _execute(query: messages.Query) -> object:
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
