"""Decides what follows when a pool releases a job: it ends, is retried, or is queued again. No I/O."""

from typing import TypeAlias

from msgspec import Struct
from msgspec.structs import replace

from stoker.engine.launch_record import LaunchRecord
from stoker.protocol.events import Finished, Released


class RetryConditions(Struct, frozen=True):
    """What the decision needs to know about the job, besides how its launch went."""

    is_cancelled: bool = False
    is_sweep_copy: bool = False
    is_safe_to_repeat: bool = True
    """Running the job's steps a second time can do no harm."""
    has_benchmarks: bool = False
    """The job has shared its GPUs, and has produced benchmarks."""
    has_doubtful_failures: bool = False
    """The job has shared its GPUs, and a step or a test failed that might pass alone, even if the job passed."""


class Finish(Struct, frozen=True):
    outcome: Finished


class Retry(Struct, frozen=True):
    """Record the machine's failure, and launch the job again, on other hardware if there is any."""

    failure: Finished


class Requeue(Struct, frozen=True):
    """The job never started, and nothing failed. Launch it again, without using up its one retry."""


class RunAlone(Struct, frozen=True):
    """The job shared its GPUs, so its result is in doubt. Launch it again alone, without using up its one retry."""

    outcome: Finished


NextStep: TypeAlias = Finish | Retry | Requeue | RunAlone


def _machine_failure(launch: LaunchRecord, released: Released) -> Finished | None:
    """Return the job's outcome if the machine failed it in a way that another launch might avoid."""
    outcome = launch.outcome
    if launch.filled_the_disk or (outcome and outcome.conclusion == "success"):
        return None
    if launch.hardware_fault:
        return Finished("failure", reason=launch.hardware_fault.describe(), machine_fault=True)
    if outcome is None or released.lost:
        cause = released.loss.describe() if released.loss else "its worker ended without reporting a result"
        return Finished("failure", reason=f"it was lost: {cause}", machine_fault=True)
    remote_machine_is_unfit = launch.pool != "local" and launch.state.agent and not launch.began_a_step
    return outcome if outcome.machine_fault and remote_machine_is_unfit else None


def _gave_up_waiting(launch: LaunchRecord) -> bool:
    """Return whether the job stopped waiting for its GPUs, as it is told to when the service drains."""
    was_cancelled = launch.outcome is not None and launch.outcome.conclusion == "cancelled"
    return was_cancelled and bool(launch.state.agent) and not launch.state.started


def may_retry(launch: LaunchRecord, conditions: RetryConditions) -> bool:
    """Return whether the job gets another launch if the machine fails this one."""
    if launch.is_retry or conditions.is_cancelled:
        return False
    if conditions.is_sweep_copy and (launch.hardware_fault or launch.outcome):  # it is there to test these very GPUs
        return False
    lost_under_an_agent = bool(launch.state.agent) and launch.outcome is None  # what it did since is unknown
    may_have_run_steps = launch.began_a_step or lost_under_an_agent
    return conditions.is_safe_to_repeat or not may_have_run_steps


def failed_by_itself(launch: LaunchRecord, conditions: RetryConditions) -> bool:
    """Return whether the job's own steps failed, and it could have another launch if its failure calls for one."""
    outcome = launch.outcome
    if not outcome or outcome.conclusion != "failure" or outcome.internal_error or launch.filled_the_disk:
        return False
    return not outcome.machine_fault and may_retry(launch, conditions)


def _doubt_after_sharing(launch: LaunchRecord, conditions: RetryConditions) -> Finished | None:
    """Return the outcome of a launch whose result may be owed to the jobs with which it shared its GPUs."""
    measured, outcome = launch.measured, launch.outcome
    if not measured or not measured.was_shared or launch.hardware_fault or launch.filled_the_disk:
        return None
    if outcome is None:
        return Finished("failure", reason="it shared its GPUs, and its worker died")
    if outcome.timed_out or (outcome.conclusion == "failure" and not outcome.internal_error):
        return Finished("failure", reason=f"it shared its GPUs, and {outcome.reason}")
    if outcome.conclusion == "success" and conditions.has_doubtful_failures:
        return Finished("failure", reason="it shared its GPUs, and one of its steps or tests failed")
    if outcome.conclusion == "success" and conditions.has_benchmarks:
        return Finished("cancelled", reason="it shared its GPUs, which spoils its benchmarks")
    return None


def decide(launch: LaunchRecord, released: Released, conditions: RetryConditions) -> NextStep:
    outcome = launch.outcome or Finished("cancelled")
    doubted = _doubt_after_sharing(launch, conditions)
    if conditions.is_cancelled:
        if doubted and outcome.conclusion != "success":  # no try alone will show whether it really fails
            outcome = Finished("cancelled", reason=doubted.reason)
    else:
        if released.requeue:
            return Requeue()
        if doubted and may_retry(launch, conditions):
            return RunAlone(doubted)
        if failure := _machine_failure(launch, released):
            if may_retry(launch, conditions):
                return Retry(failure)
            outcome = failure
        elif _gave_up_waiting(launch):
            return Requeue()
    return Finish(replace(outcome, throttled=launch.usage.throttled))
