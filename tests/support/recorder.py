"""Puts the results of jobs into a store, without running them."""

from stoker.results.model import JobObservation, Measurement, ParsedReport
from stoker.store.results.causes import likely_causes
from stoker.store.results.observations import source_for_job
from stoker.verdicts.failures.blame import blame


class Recorder:
    """Puts jobs into a store, as a run would."""

    def __init__(self, store):
        self.store, self.count = store, 0

    def add(self, commit, machine="m0", failed="", tests="ab", measured=(), **more):
        self.count += 1
        report = ParsedReport(
            digest="1", measurements=[Measurement("gemm", value, "ms", "lower") for value in measured]
        )
        for test in tests:
            report.add(test, "failed" if test in failed else "passed")
        about = {"project": "acme/kernels", "workflow": "ci.yml", "job": "unit", "job_key": "unit", "hardware": "mi300"}
        about |= {"conclusion": "failure" if failed else "success", "commit": str(commit), "machine": machine, **more}
        self.store.results.add(JobObservation(source=source_for_job(self.count), time=self.count, **about), [report])
        return self.count

    def cause(self, number):
        return likely_causes(self.store, "acme/kernels", [number])[number]

    def blame(self):
        return blame(self.store.results.history("acme/kernels"))

    def sweep(self, name, counts, commit="swept"):
        for count in counts:
            tries = {"sweep": name, "tries": count.tries, "failed_tries": count.failures}
            self.add(commit, count.machine, "x" if count.failures else "", "", boards=count.boards, **tries)
