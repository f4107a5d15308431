"""A process that answers one question, as JSON on its standard output."""

import os
import sys
import time

import msgspec

from stoker.config.files import home
from stoker.results.model import History, Observation, commit_order
from stoker.results.origins import for_benchmarks, for_verdicts
from stoker.server.web import questions, telemetry
from stoker.server.web.heat import heat_of
from stoker.store.history.queries import Browser
from stoker.store.results.causes import likely_causes
from stoker.store.results.observations import own_source
from stoker.store.store import Store

_MOST_JOBS = 100_000


def _jobs(store: Store, question: questions.Results) -> list[Observation]:
    since = time.time() - question.days * 86_400 if question.days else 0
    jobs = store.observations.latest(question.project, since, _MOST_JOBS)
    if question.by_hand:
        jobs = [job for job in jobs if job.by_hand]
    if not question.public:
        return jobs
    # A stranger gets the results of the runs that they may open, and none that were ingested, imported or run by hand.
    visible = set(map(own_source, Browser(store.database, question.public).visible_jobs(question.project)))
    return [job for job in jobs if job.source in visible]


def _tests(store: Store, question: questions.Results) -> object:
    from stoker.verdicts.blame import blame

    jobs = for_verdicts(_jobs(store, question))
    history = History(jobs, store.results.tests(jobs), store.results.names(question.project))
    return blame(history) if question.kind == "blame" else heat_of(history, blame(history))


def _benchmarks(store: Store, question: questions.Results) -> object:
    from stoker.server.web.trend_charts import gallery
    from stoker.verdicts.changes import trends
    from stoker.verdicts.series import tracks

    jobs = for_benchmarks(_jobs(store, question))
    order = commit_order(jobs)
    for job in jobs:  # a commit keeps its place, even if it was benchmarked long after it was tested
        job.commit_time = order[job.commit] + 1
    report = trends(tracks(jobs, store.results.series(jobs), one_branch=True), question.least_change)
    return report if question.kind == "trends" else gallery(report)


def _answer(store: Store, question: questions.Question) -> object:
    match question:
        case questions.Causes():
            return likely_causes(store, question.project, question.jobs)
        case questions.Telemetry():
            return telemetry.of_job(store, question.job)
        case questions.Results():
            return (_tests if question.kind in ("blame", "heat") else _benchmarks)(store, question)


if __name__ == "__main__":
    os.nice(5)
    with Store(home()) as opened:
        asked = msgspec.json.decode(sys.argv[1], type=questions.Question)
        sys.stdout.buffer.write(msgspec.json.encode(_answer(opened, asked)))
