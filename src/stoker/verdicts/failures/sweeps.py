"""The verdict on one sweep. It runs the blame analysis on a history of that sweep alone, so that the two agree."""

from collections.abc import Sequence

from msgspec import Struct

from stoker.results.failure import JobFailure
from stoker.results.model import JobObservation, ResultHistory
from stoker.verdicts.failures.blame import BlameAnalysis
from stoker.verdicts.failures.findings import HardwareFinding
from stoker.verdicts.failures.rates import format_percent, format_rate, wilson_interval
from stoker.wording import plural


class SweepCount(Struct, frozen=True):
    """The tries and failures of one job of a sweep. Only jobs of the same name and hardware are compared."""

    machine: str
    boards: tuple[str, ...]
    hardware: str
    tries: int
    failures: int
    name: str = ""
    matrix: tuple[str, ...] = ()
    """The values of `--matrix` that pick the job's leg."""


class SweepVerdict(Struct, frozen=True):
    """The bad and suspect hardware that a sweep found, and a summary for the user."""

    bad: list[HardwareFinding]
    suspects: list[HardwareFinding]
    sentence: str


def _describe_without_finding(counts: Sequence[SweepCount]) -> str:
    """Summarise a sweep that found no bad or suspect hardware."""
    failures, tries = sum(count.failures for count in counts), sum(count.tries for count in counts)
    places: dict[tuple[str, tuple[str, ...]], int] = {}
    for count in counts:
        places[count.machine, count.boards] = places.get((count.machine, count.boards), 0) + count.tries
    if not failures:
        bound = format_percent(wilson_interval(0, min(places.values()))[1])
        return f"0 of {tries} tries failed; a failure rate under {bound} in one place could still go undetected."
    kinds = {(count.hardware, count.name) for count in counts if count.failures}
    comparable = [count for count in counts if (count.hardware, count.name) in kinds]
    tries, failing = (
        sum(count.tries for count in comparable),
        {(count.machine, count.boards) for count in comparable if count.failures},
    )
    where = ""
    if len(comparable) < len(counts):
        where = f" on {', '.join(sorted({hardware for hardware, _ in kinds}))}"
    summary = f"{failures} of {tries} tries failed{where} ({format_rate(failures, tries)})"
    if len({(count.machine, count.boards, count.hardware, count.name) for count in comparable}) == len(kinds):
        return f"{summary}, with no peer of the same hardware to compare with."
    if failures == tries:
        return f"Every try failed{where}, in {plural(len(failing), 'place')}: look at the code or its set-up."
    if len(failing) == 1:
        return f"{summary}, all in one place, which is too little evidence: sweep again with a higher --repeat."
    return f"{summary}, in {plural(len(failing), 'place')}, and none stands out: look at the test or the code."


def judge_sweep(counts: Sequence[SweepCount], workflow: str = "", job: str = "") -> SweepVerdict:
    """Return the verdict on a sweep. `workflow` and `job` go into the command that is suggested for a suspect."""
    if not (counts := [count for count in counts if count.tries]):
        return SweepVerdict([], [], "Nothing was tried.")
    jobs = [
        JobObservation(
            id=number,
            project="",
            source="",
            time=0,
            commit="swept",
            workflow=workflow,
            job=count.name,
            job_key=job,
            machine=count.machine,
            boards=count.boards,
            hardware=count.hardware,
            conclusion="failure" if count.failures else "success",
            sweep="sweep",
            tries=count.tries,
            failed_tries=count.failures,
        )
        for number, count in enumerate(counts)
    ]
    legs = {number: JobFailure(matrix=count.matrix) for number, count in enumerate(counts) if count.failures}
    analysis = BlameAnalysis(ResultHistory(jobs, {}, [], legs))
    findings = [attribution.finding for attribution in analysis.hardware_attributions]
    bad = [finding for finding in findings if finding.sweep is None]
    suspects = [finding for finding in findings if finding.sweep is not None]
    sentences = [finding.sentence for finding in bad]
    sentences += [f"{finding.sentence} To settle it: {finding.sweep}" for finding in suspects]
    return SweepVerdict(bad, suspects, " ".join(sentences) or _describe_without_finding(counts))
