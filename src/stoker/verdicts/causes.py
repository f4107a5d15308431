"""The likeliest reason why one job failed, in a sentence."""

import numpy as np

from stoker.verdicts.blame import Inquiry
from stoker.verdicts.findings import Cause, listed, short, unknown_cause
from stoker.verdicts.rates import describe

_CLEAN_RUNS = 5
"""After this many passes and no failure, a first failure at a new commit is more often the commit's than not."""


def _commit_cause(evidence: str) -> Cause:
    return Cause("commit", f"Likely the commit. {evidence}", evidence=evidence)


def _hardware(inquiry: Inquiry, job: int, is_sure: bool) -> Cause | None:
    for case in inquiry.cases:
        found = case.finding
        if job in case.failed and is_sure == (found.sweep is None):
            if not is_sure:
                return Cause("unknown", f"{found.sentence} To settle it: {found.sweep}")
            kind = "board" if found.boards else "machine"
            sentence = f"Likely the {kind}. {found.sentence}"
            if found.until is not None:
                return Cause("unknown", sentence, evidence=found.sentence)
            boards = found.boards or inquiry.fleet.jobs[job].boards
            return Cause("board" if found.boards else "machine", sentence, found.machine, boards, found.sentence)
    return None


def _tests(inquiry: Inquiry, job: int) -> Cause | None:
    fleet = inquiry.fleet
    judged = next(one for one in inquiry.sheets if fleet.work[one.sheet.jobs[0]] == fleet.work[job])
    sheet = judged.sheet
    failures = np.flatnonzero(sheet.jobs[sheet.row] == job)
    columns = {fleet.name_of(sheet.tests[sheet.column[one]], job): one for one in failures.tolist()}
    flaky = [one for one in inquiry.flaky if one.test in columns]
    if flaky and len(flaky) == len(columns):
        worst, others = flaky[0], f" So are {len(flaky) - 1} more of its failed tests." * (len(flaky) > 2)
        others += f" So is {flaky[-1].test}." * (len(flaky) == 2)
        evidence = worst.sentence + others
        return Cause("flaky", f"Likely a flaky {worst.kind}. {evidence}", evidence=evidence)
    known = {one.test for one in flaky}
    strays = np.bincount(sheet.column, judged.stray & (sheet.jobs[sheet.row] != job), len(sheet.tests))
    passes = {
        name: int(judged.tries[sheet.column[one]]) - 1
        for name, one in columns.items()
        if name not in known and not sheet.flip[one] and not strays[sheet.column[one]]
    }
    if steady := [name for name, count in passes.items() if count >= _CLEAN_RUNS]:
        runs, commit = min(passes[name] for name in steady), short(fleet.jobs[job].commit)
        history = f"{listed(steady)} had failed in none of {runs} other runs on sound code ({describe(0, runs)})"
        return _commit_cause(f"{history} before {commit}; a rerun would confirm it.")
    return None


def cause_of(inquiry: Inquiry, observation: int) -> Cause:
    """A broken commit comes first, since the job would have failed anywhere."""
    job = next(number for number, one in enumerate(inquiry.fleet.jobs) if one.id == observation)
    if found := [one.finding for one in inquiry.breaks if job in one.failed]:
        more = f" {len(found) - 1} more of its failed tests {'is' if len(found) == 2 else 'are'} broken." * bool(
            found[1:]
        )
        return _commit_cause(found[-1].sentence + more)
    likely = _hardware(inquiry, job, is_sure=True) or _hardware(inquiry, job, is_sure=False) or _tests(inquiry, job)
    return likely or unknown_cause(inquiry.fleet.jobs[job])
