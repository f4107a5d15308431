"""Reads the outcome of a try from its finished run."""

import statistics
from collections import Counter
from collections.abc import Sequence

from stoker.errors import StokerError, suggest
from stoker.results.model import JobObservation
from stoker.results.queries import count_in_job, find_tests
from stoker.store.history.records import JobRecord
from stoker.store.results.bisections import BisectionRecord, TryOutcome, TryRecord
from stoker.store.results.observations import source_for_job
from stoker.store.store import Store
from stoker.verdicts.explanations import join_names

TEST_IS_ABSENT = "the test did not run"
SECONDS_PER_UNIT = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1.0}


def bisected_jobs(bisection: BisectionRecord, jobs: Sequence[JobRecord]) -> list[JobRecord]:
    """Return the legs of the bisected job, without the jobs that it needs."""
    return [job for job in jobs if job.is_selected_by(bisection.job, ())]


def observations_of(store: Store, project: str, jobs: Sequence[JobRecord]) -> list[JobObservation]:
    return list(filter(None, (store.observations.find(project, source_for_job(job.id)) for job in jobs)))


def failed_the_test(store: Store, jobs: Sequence[JobObservation], tests: Sequence[int]) -> dict[int, bool]:
    """Return whether any of the tests failed, for each observation in which one ran."""
    counts = {job: [count_in_job(ran, test) for test in tests] for job, ran in store.results.tests(jobs).items()}
    return {job: any(failures for _, failures in found) for job, found in counts.items() if any(map(any, found))}


def _failure_of(store: Store, job: JobRecord) -> str:
    step = store.runs.failed_step(job)
    return f"'{job.name}' failed in the step '{step.name}'" if step else f"'{job.name}' failed: {job.reason}"


class TryReader:
    """Fills in the records of one bisection's tries."""

    def __init__(self, store: Store, bisection: BisectionRecord) -> None:
        self._store = store
        self._bisection = bisection

    def read_cost(self, record: TryRecord) -> None:
        jobs = self._store.runs.jobs(record.run, replaced=True)
        record.gpu_seconds = sum(job.gpu_seconds for job in jobs)
        record.executions = sum(bool(job.started_at) for job in bisected_jobs(self._bisection, jobs))

    def read(self, record: TryRecord) -> None:
        """Raise StokerError if the bad commit's reports do not have the test or the benchmark."""
        self.read_cost(record)
        jobs = self._store.runs.jobs(record.run)
        legs = [job for job in bisected_jobs(self._bisection, jobs) if job.started_at]
        failed = next((job for job in (*legs, *jobs) if job.failed), None)
        record.job = next((job.id for job in (failed, *legs) if job), 0)
        record.has_failed_job = bool(failed and failed.started_at)
        record.reason = _failure_of(self._store, failed) if failed else ""
        if faulty := next((job for job in jobs if job.machine_fault or job.internal_error), None):
            record.outcome, record.reason, record.job = "not_counted", faulty.reason, faulty.id
            record.machine_fault = faulty.machine_fault
        elif not jobs or (not failed and any(job.conclusion == "cancelled" for job in jobs)):
            record.outcome, record.reason = "cancelled", ""
        elif not legs:
            skipped = next(iter(bisected_jobs(self._bisection, jobs) or jobs))
            record.outcome = "no_result"
            record.reason = record.reason or f"'{skipped.name}' was skipped: {skipped.reason}"
        elif self._bisection.benchmark:
            self._read_benchmark(record, observations_of(self._store, self._bisection.project, legs))
        elif self._bisection.test:
            self._read_test(record, observations_of(self._store, self._bisection.project, legs))
        elif failed and failed in legs:
            record.outcome = "failed"
            record.steps = {step.name: step.conclusion for step in self._store.runs.steps(failed.id)}
        else:
            record.outcome, record.reason = "passed", ""

    def _read_test(self, record: TryRecord, jobs: list[JobObservation]) -> None:
        wanted, names = self._bisection.test, self._store.results.names(self._bisection.project)
        tests, has_report = find_tests(names, wanted), bool(self._store.results.tests(jobs))
        is_bad = record.sha == self._bisection.bad
        if results := failed_the_test(self._store, jobs, tests):
            record.outcome, record.reason = "failed" if any(results.values()) else "passed", ""
            self._bisection.test = names[tests[0]] if len(tests) == 1 else wanted
        elif is_bad and (not record.has_failed_job or (has_report and not tests)):
            hint = suggest(wanted, names) or f"'stoker tests {record.run}' lists the tests that the job reported"
            raise StokerError(f"--test: '{wanted}' did not run at the bad commit", hint)
        elif has_report and not is_bad and not self._may_hide_the_test(record, jobs, wanted):
            record.outcome, record.reason = "passed", TEST_IS_ABSENT
        else:
            record.outcome, record.reason = "no_result", record.reason or "the job left no test report"

    def _may_hide_the_test(self, record: TryRecord, jobs: list[JobObservation], wanted: str) -> bool:
        """Return whether a report may lack the test because the job broke off, or its file could not be loaded."""
        failed = (name for job in jobs for name in self._store.results.failed_tests(job))
        return record.has_failed_job or any(wanted.startswith(name) for name in failed)

    def _read_benchmark(self, record: TryRecord, jobs: list[JobObservation]) -> None:
        wanted, every = self._bisection.benchmark, self._store.results.series(jobs)
        if record.sha == self._bisection.bad and (every or not record.has_failed_job):
            wanted = self._bisection.benchmark = _only_benchmark(wanted, [series.benchmark for series in every])
        series = next((series for series in every if series.benchmark == wanted), None)
        if not series or (value := statistics.median(value for _, value in series.samples)) <= 0:
            record.outcome, record.reason = "no_result", record.reason or "the benchmark has no value above zero"
            return
        if len(legs := [job.job for job in jobs if job.id in dict(series.samples)]) > 1:
            raise StokerError(f"--benchmark: {join_names(legs)} all measure '{wanted}'", "pick one leg with --matrix")
        record.outcome, record.reason = "measured", ""
        record.value, record.unit, record.higher_is_better = value, series.unit, series.better == "higher"
        record.throttled = any(job.throttled for job in jobs)
        units = (other.unit for other in self._store.bisections.tries(self._bisection) if other.outcome == "measured")
        if (usual := next(units, series.unit)) != series.unit and not {usual, series.unit} <= SECONDS_PER_UNIT.keys():
            record.outcome, record.reason = "no_result", f"it is measured in {series.unit}, and not in {usual}"
            record.value = None


def _only_benchmark(wanted: str, reported: list[str]) -> str:
    names = list(dict.fromkeys(reported))
    found = [names[index] for index in find_tests(names, wanted)]
    if len(found) > 1:
        raise StokerError(f"--benchmark: '{wanted}' fits {join_names(found, 5)}", "give more of a name")
    if not found:
        known = f"it measures {join_names(names, 5)}" if names else "the job must write a benchmark report"
        raise StokerError(
            f"--benchmark: '{wanted}' was not measured at the bad commit", suggest(wanted, names) or known
        )
    return found[0]


def _failed_step(record: TryRecord) -> str:
    """A job that timed out has its step cancelled."""
    return next((name for name, ended in record.steps.items() if ended in ("failure", "cancelled")), "")


def _outcome_beside(record: TryRecord, bad: TryRecord) -> TryOutcome:
    """A step's name changes with its command, so the step that failed is looked up in the other try if need be."""
    symptom, own = _failed_step(bad), _failed_step(record)
    if record.steps.get(symptom) == "skipped" or (symptom not in record.steps and bad.steps.get(own) == "success"):
        return "no_result"
    if record.steps.get(symptom) == "success" or (symptom not in record.steps and bad.steps.get(own) == "skipped"):
        return "passed"
    return "failed"


def judge_by_step(tries: Sequence[TryRecord], bad: str) -> list[TryRecord]:
    """Judge the failed tries of a whole job by the step in which the bad commit mostly fails. Return those that change.

    A try that failed before that step has no result, as when its commit does not build. One that failed later passed.
    """
    failed = [record for record in tries if record.steps]
    at_bad = [record for record in reversed(failed) if record.sha == bad]
    failures_in = Counter(map(_failed_step, at_bad))
    typical = max(at_bad, key=lambda record: failures_in[_failed_step(record)], default=None)
    changed = []
    for record in failed:
        if typical and (outcome := _outcome_beside(record, typical)) != record.outcome:
            record.outcome = outcome
            changed.append(record)
    return changed
