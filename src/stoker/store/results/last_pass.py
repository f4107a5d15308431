"""Finds a job's last pass, and what has changed since."""

from msgspec import Struct

from stoker.results.environment import EnvironmentChange, describe_changes, describe_unpaired, environment_changes
from stoker.results.model import JobObservation
from stoker.store.store import Store

_USUAL_DEFAULT_BRANCHES = ("main", "master")


class SinceLastPass(Struct, frozen=True):
    """How a job differs from its last pass."""

    last_pass: JobObservation
    same_commit: bool
    environment_known: bool
    """Whether both jobs recorded an environment. If not, `changes` is empty."""
    changes: list[EnvironmentChange]
    unpaired: str
    """A clause on what could not be compared, or an empty string."""

    @property
    def sentence(self) -> str:
        """A whole sentence for a verdict. It is empty if nothing is known of the environment."""
        if not self.environment_known:
            return ""
        commit = "on the same commit" if self.same_commit else f"at {self.last_pass.commit[:7]}"
        unchanged = "no change of the environment was recorded"
        changes = describe_changes(self.changes) or (
            f"the environment may have changed: {self.unpaired}" if self.unpaired else unchanged
        )
        return f"Since the last pass (run {self.last_pass.run}, {commit}), {changes}."


def since_last_pass(store: Store, observation: JobObservation, default_branch: str = "") -> SinceLastPass | None:
    """Compare a job with its last pass on the same kind of hardware: on its branch, or else on the default branch.

    Without `default_branch`, the one that the job's run knew is taken.
    """
    passed = _last_pass(store, observation, observation.branch)
    if not passed:
        branches = (default_branch,) if default_branch else default_branches(store, observation)
        passed = next(filter(None, (_last_pass(store, observation, branch) for branch in branches)), None)
    if not passed:
        return None
    before, after = store.environments.of(passed), store.environments.of(observation)
    return SinceLastPass(
        last_pass=passed,
        same_commit=bool(passed.commit) and passed.commit == observation.commit,
        environment_known=before is not None and after is not None,
        changes=environment_changes(before, after),
        unpaired=describe_unpaired(before, after),
    )


def _last_pass(store: Store, job: JobObservation, branch: str) -> JobObservation | None:
    """Someone's manual run is no baseline for a job of the service."""
    where = (
        "project = ? AND workflow = ? AND job = ? AND hardware = ? AND branch = ? AND time <= ? AND id != ?"
        " AND (? OR NOT by_hand) AND conclusion = 'success' AND NOT failed_tries AND NOT bisection"
        " ORDER BY time DESC, id DESC LIMIT 1"
    )
    values = (job.project, job.workflow, job.job, job.hardware, branch, job.time, job.id, job.by_hand)
    return next(iter(store.observations.select(where, *values)), None)


def default_branches(store: Store, observation: JobObservation) -> tuple[str, ...]:
    """Return the default branch that the job's run knew, or the usual names if that run is not stored."""
    is_own = observation.source.startswith("stoker:") and observation.run.isdecimal()
    known = is_own and store.runs.default_branch(int(observation.run))
    return (known,) if known else _USUAL_DEFAULT_BRANCHES
