"""The verdict on one sweep. It is `blame` on a history of that sweep alone, so the two agree."""

from collections.abc import Sequence

from msgspec import Struct

from stoker.results.model import History, Observation
from stoker.verdicts.blame import Inquiry
from stoker.verdicts.findings import Culprit
from stoker.verdicts.rates import describe, interval, percent
from stoker.wording import plural


class Count(Struct, frozen=True):
    """One job's tries. Only jobs of the same name and hardware are compared."""

    machine: str
    boards: tuple[str, ...]
    hardware: str
    tries: int
    failures: int
    name: str = ""


class Outcome(Struct, frozen=True):
    bad: list[Culprit]
    suspects: list[Culprit]
    sentence: str


def _no_culprit(counts: Sequence[Count]) -> str:
    failures, tries = sum(one.failures for one in counts), sum(one.tries for one in counts)
    places: dict[tuple[str, tuple[str, ...]], int] = {}
    for one in counts:
        places[one.machine, one.boards] = places.get((one.machine, one.boards), 0) + one.tries
    if not failures:
        bound = percent(interval(0, min(places.values()))[1])
        return f"0 of {tries} tries failed; a rate under {bound} in one place could still go unseen."
    kinds = {(one.hardware, one.name) for one in counts if one.failures}
    alike = [one for one in counts if (one.hardware, one.name) in kinds]
    tries, failing = sum(one.tries for one in alike), {(one.machine, one.boards) for one in alike if one.failures}
    where = f" on {', '.join(sorted({hardware for hardware, _ in kinds}))}" * (len(alike) < len(counts))
    seen = f"{failures} of {tries} tries failed{where} ({describe(failures, tries)})"
    if len({(one.machine, one.boards, one.hardware, one.name) for one in alike}) == len(kinds):
        return f"{seen}, with no peer of the same hardware to compare with."
    if failures == tries:
        return f"Every try failed{where}, in {plural(len(failing), 'place')}: look at the code or its set-up."
    if len(failing) == 1:
        return f"{seen}, all in one place, which is too little evidence: sweep again with a higher --repeat."
    return f"{seen}, in {plural(len(failing), 'place')}, and none stands out: look at the test or the code."


def judge(counts: Sequence[Count], workflow: str = "", job: str = "") -> Outcome:
    """`workflow` and `job` go into the command that would settle a suspicion."""
    if not (counts := [one for one in counts if one.tries]):
        return Outcome([], [], "Nothing was tried.")
    jobs = [
        Observation(
            id=number,
            project="",
            source="",
            time=0,
            commit="swept",
            workflow=workflow,
            job=one.name,
            job_key=job,
            machine=one.machine,
            boards=one.boards,
            hardware=one.hardware,
            conclusion="failure" if one.failures else "success",
            sweep="sweep",
            tries=one.tries,
            failed_tries=one.failures,
        )
        for number, one in enumerate(counts)
    ]
    found = [case.finding for case in Inquiry(History(jobs, {}, [])).cases]
    bad, suspects = [one for one in found if not one.sweep], [one for one in found if one.sweep]
    sentences = [one.sentence + f" To settle it: {one.sweep}" * bool(one.sweep) for one in bad + suspects]
    return Outcome(bad, suspects, " ".join(sentences) or _no_culprit(counts))
