"""Weighs all that is known of one failed job, and words its verdict."""

from collections.abc import Callable

from msgspec import Struct

from stoker.results.environment import EnvironmentChange
from stoker.results.failure import JobFailure
from stoker.results.model import JobObservation
from stoker.verdicts.commands import bisect_command, explain_placeholders, sweep_command
from stoker.verdicts.explanations import join_names, short_commit
from stoker.verdicts.failures.findings import Attribution, BaseComparison, CauseKind, FailureCause
from stoker.verdicts.logs.intermittence import FIX_OR_RERUN, may_be_intermittent
from stoker.wording import plural

UNKNOWN_CAUSE = "Too little evidence to attribute the failure to the commit, the test or the machine."
OPENINGS: dict[CauseKind, str] = {
    "commit": "Likely the commit.",
    "flaky": "Likely a flaky test.",
    "machine": "Likely the machine.",
    "board": "Likely the physical GPU.",
    "environment": "Likely the environment.",
    "base": "Likely the base branch.",
    "setup": "The job's set-up failed.",
    "unknown": "",
}
_MAX_CHANGES = 50


class LastPass(Struct, frozen=True):
    """A job's last pass, and how the environment has changed since."""

    job: JobObservation
    environment_known: bool
    changes: list[EnvironmentChange]
    sentence: str
    unpaired: str = ""
    """A clause on the part of the environment that could not be compared, if any."""


class FailedJob(Struct, frozen=True):
    """What is known of a failed job without statistics."""

    job: JobObservation
    failure: JobFailure | None = None
    advice: str = ""
    """What to do, if the job's set-up failed."""
    last_pass: LastPass | None = None
    base: BaseComparison | None = None
    similar_jobs: int = 0
    has_failed_tests: bool = False
    """Whether its reports hold a test that never passed in it."""

    @property
    def changes(self) -> list[EnvironmentChange]:
        return self.last_pass.changes if self.last_pass else []

    @property
    def same_commit_passed(self) -> bool:
        return self.last_pass is not None and self.last_pass.job.commit == self.job.commit != ""

    @property
    def failed_by_its_tests(self) -> bool:
        """Whether tests failed, and the log shows nothing else, such as a crash or a time limit."""
        if self.advice or self.failure is None:
            return self.has_failed_tests and not self.advice
        return bool(self.failure.tests) or (self.has_failed_tests and self.failure.kind in ("", "assertion"))

    @property
    def is_infrastructure(self) -> bool:
        return self.failure is not None and self.failure.infrastructure

    @property
    def is_worth_a_sweep(self) -> bool:
        has_sign = may_be_intermittent(self.job, self.failure, self.has_failed_tests)
        return not self.advice and (has_sign or (self.same_commit_passed and not self.is_infrastructure))


def _choose_kind(failed: FailedJob, attribution: Attribution) -> CauseKind:
    if attribution.kind in ("machine", "board"):
        return attribution.kind
    # Another try may get past a failed collective, but a commit that makes ranks disagree is as likely a cause.
    if failed.failure and failed.failure.infrastructure and not failed.failure.kind.startswith("collective-"):
        return "environment"
    if attribution.known_flaky:
        return "flaky"
    if failed.base and failed.base.whole:
        return "base"
    # To the statistics, a commit that passes and then fails is flaky, even if its image was replaced in between.
    if failed.same_commit_passed and failed.changes:
        return "environment"
    has_never_passed = bool(attribution.bad) and not attribution.good
    if not failed.advice or (attribution.kind == "commit" and not has_never_passed):
        return attribution.kind
    is_compile_error = failed.failure is not None and failed.failure.kind == "compile"
    if is_compile_error and failed.last_pass and not failed.same_commit_passed and not failed.changes:
        return "commit"
    return "setup"


def _opening(failed: FailedJob, attribution: Attribution, kind: CauseKind) -> str:
    if kind == "flaky" and not attribution.test:
        return "Likely a flaky job."
    if kind == "commit" and failed.changes:
        return "Likely the commit, or else the environment, which changed too."
    return OPENINGS[kind]


def _base_sentence(base: BaseComparison) -> str:
    where = f"{base.branch} (run {base.run}, at {short_commit(base.commit)})"
    if not base.shared_tests:
        return f"The job already fails in the same way on {where}."
    if base.whole:
        return f"Every test that failed here already fails on {where}."
    total = len(base.shared_tests) + len(base.new_tests)
    return (
        f"Part of the failure is already on {where}: {len(base.shared_tests)} of the {total} failed tests. "
        f"New here: {join_names(base.new_tests)}."
    )


def _evidence(failed: FailedJob, attribution: Attribution, kind: CauseKind) -> list[str]:
    sentences = [failed.failure.describe() if failed.failure else ""]
    if failed.base:
        sentences.append(_base_sentence(failed.base))
    # Without `bad`, the evidence is about the job's own commit, which is innocent if the base has the failure.
    is_of_a_commit = attribution.kind == "commit" and (kind != "base" or bool(attribution.bad))
    if is_of_a_commit or attribution.kind in (kind, "unknown"):
        sentences.append(attribution.evidence)
    if kind == "unknown" and not attribution.evidence:
        sentences.append(UNKNOWN_CAUSE)
    if failed.last_pass and (failed.changes or failed.last_pass.unpaired or kind in ("commit", "setup", "unknown")):
        sentences.append(failed.last_pass.sentence)
    if failed.similar_jobs:
        sentences.append(f"{plural(failed.similar_jobs, 'other recent job')} failed in the same way.")
    return sentences


def _bisection(failed: FailedJob, attribution: Attribution, is_parent: Callable[[str, str], bool]) -> str:
    """Return the command that would find the commit, unless only one commit can be at fault."""
    job, passed = failed.job, failed.last_pass.job if failed.last_pass else None
    good, bad = attribution.good or (passed.commit if passed else ""), attribution.bad or job.commit
    edits = {each.commit for each in (job, passed) if each and each.uncommitted}
    if not good or not bad or good == bad or edits & {good, bad} or (not failed.changes and is_parent(good, bad)):
        return ""
    return bisect_command(job, failed.failure, good, bad, attribution.test)


def _next_command(
    failed: FailedJob, attribution: Attribution, kind: CauseKind, is_parent: Callable[[str, str], bool]
) -> str:
    is_open = kind == "unknown" or (kind == "setup" and bool(failed.changes))
    if (kind == "commit" or (is_open and not attribution.sweep)) and (
        command := _bisection(failed, attribution, is_parent)
    ):
        return command
    if kind != "unknown" and not (kind == "environment" and failed.is_infrastructure and not failed.advice):
        return ""
    if attribution.sweep is not None:
        return attribution.sweep
    return sweep_command(failed.job, failed.failure) if failed.is_worth_a_sweep and not attribution.evidence else ""


def _advice(failed: FailedJob, kind: CauseKind, command: str) -> list[str]:
    if kind == "base":
        return ["Fix it there first."]
    if command:
        return [failed.advice, explain_placeholders(failed.job), f"To settle it: {command}"]
    if kind == "environment" and failed.is_infrastructure:
        return [failed.advice or "Run the job again."]
    return [failed.advice or (FIX_OR_RERUN if kind == "unknown" else "")]


def explain(failed: FailedJob, attribution: Attribution, is_parent: Callable[[str, str], bool]) -> FailureCause:
    """Return the verdict on a failed job. `is_parent` says whether its first commit is the parent of its second."""
    kind = _choose_kind(failed, attribution)
    command = _next_command(failed, attribution, kind, is_parent)
    sentences = [*_evidence(failed, attribution, kind), *_advice(failed, kind, command)]
    evidence = " ".join(filter(None, sentences))
    only_flaky_tests = attribution.known_flaky and bool(attribution.test) and failed.failed_by_its_tests
    return FailureCause(
        kind=kind,
        sentence=f"{_opening(failed, attribution, kind)} {evidence}".strip(),
        machine=attribution.machine,
        boards=attribution.boards,
        evidence=evidence,
        log=failed.failure,
        last_pass_run=failed.last_pass.job.run if failed.last_pass else "",
        changes=tuple(failed.changes[:_MAX_CHANGES]),
        base=failed.base,
        similar_jobs=failed.similar_jobs,
        command=command,
        worth_retrying=failed.is_infrastructure or only_flaky_tests,
    )
