"""What the service knows of one runner, and what it concludes from that. No I/O."""

from msgspec import Struct

from stoker.config.scale_sets import ScaleSetConfig
from stoker.github.scale_sets.messages import JobCompleted, JobStarted
from stoker.protocol import wire
from stoker.protocol.events import Finished
from stoker.protocol.github_runner import RunnerDownload
from stoker.results.environment import Environment
from stoker.workflow.model import Conclusion

_CONCLUSIONS: dict[str, Conclusion] = {
    "succeeded": "success",
    "succeededwithissues": "success",
    "failed": "failure",
    "abandoned": "failure",
    "canceled": "cancelled",
    "skipped": "skipped",
}


class RunnerState(Struct, omit_defaults=True):
    """This is stored with each change. It holds no credential."""

    job_id: int
    """The id of the runner's record in the store."""
    entry: ScaleSetConfig
    """The set's configuration when the runner was started."""
    set_id: int
    priority: int = 0
    downloads: tuple[RunnerDownload, ...] = ()
    name: str = ""
    """The name under which GitHub may know the runner. It is stored before GitHub is asked to register it."""
    github_id: int = 0
    has_job: bool = False
    refusal: str = ""
    """Why the machine would not run the job."""
    result: str = ""
    """The job's result in GitHub's words, once GitHub has reported it."""
    is_retired: bool = False
    """The runner is not wanted, and GitHub can no longer give it a job."""
    cancel: wire.Cancel | None = None
    """Set once somebody has cancelled the runner's job in Stoker."""
    has_failed: bool = False
    """The runner ended by itself, without a job."""
    outcome: Finished | None = None
    """How the launch ended. Once this is set, the GPUs are free."""
    environment: Environment | None = None
    is_recorded: bool = False
    """The job's record is complete, and only the registration may be left."""

    def is_named_in(self, message: JobStarted | JobCompleted) -> bool:
        if message.runner_name:
            return message.runner_name == self.name
        return bool(message.runner_id) and message.runner_id == self.github_id

    @property
    def is_spare(self) -> bool:
        """Whether the runner is on its way to a job, or waits for one."""
        return not (self.has_job or self.is_retired or self.outcome)

    @property
    def counts_as_busy(self) -> bool:
        """Whether GitHub's count of assigned jobs may include one that this runner has, or has just ended."""
        return not (self.is_spare or self.is_retired or self.result or self.is_recorded)

    @property
    def expects_result(self) -> bool:
        """Whether GitHub may yet report the result of a runner that has ended. One that seems lost may have told it."""
        return bool(self.github_id) and not (self.result or self.refusal or self.is_retired)

    def final_outcome(self) -> Finished:
        """GitHub's result counts, but only the machine can tell why a job did not pass."""
        assert self.outcome
        conclusion = _CONCLUSIONS.get(self.result.lower(), self.outcome.conclusion)
        if self.refusal:
            return Finished("failure", reason=self.refusal)
        if self.cancel and conclusion != "success":  # to GitHub, the job of a runner that is stopped has failed
            return Finished("cancelled", reason=self.cancel.reason)
        from_github = Finished(conclusion, throttled=self.outcome.throttled)
        if self.has_failed and self.result:  # the runner had a job after all
            return from_github
        knows_the_cause = self.outcome.machine_fault or self.outcome.internal_error
        if conclusion == self.outcome.conclusion or (knows_the_cause and conclusion != "success"):
            return self.outcome
        return from_github
