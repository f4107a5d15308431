"""Properties of the decision to finish, retry or requeue a job that its pool has released."""

from hypothesis import given
from hypothesis import strategies as st

from stoker.engine.launch_record import LaunchRecord
from stoker.engine.retries import Finish, Requeue, Retry, RetryConditions, decide
from stoker.gpu.health.records import GpuIncident, UsageSummary
from stoker.pools.pool import LaunchState
from stoker.protocol.events import Finished, Released
from stoker.protocol.lost_jobs import WorkerDied

XID = GpuIncident("0", 0, "hardware", "Xid 79", "fell off the bus", quarantines=True)
conclusions = st.sampled_from(["success", "failure", "cancelled"])
outcomes = st.none() | st.builds(Finished, conclusion=conclusions, machine_fault=st.booleans())
releases = st.builds(Released, loss=st.sampled_from([None, WorkerDied(-9)]), lost=st.booleans())
conditions = st.builds(
    RetryConditions, is_cancelled=st.booleans(), is_sweep_copy=st.booleans(), is_safe_to_repeat=st.booleans()
)


@st.composite
def launches(draw):
    started = draw(st.booleans())
    return LaunchRecord(
        LaunchState("key", agent=draw(st.sampled_from(["", "agent"])), started=started),
        UsageSummary(),
        pool=draw(st.sampled_from(["local", "lab"])),
        is_retry=draw(st.booleans()),
        began_a_step=started and draw(st.booleans()),
        hardware_fault=draw(st.sampled_from([None, XID])) if started else None,
        outcome=draw(outcomes),
    )


@given(launches(), releases, conditions)
def test_a_job_is_retried_at_most_once_and_only_for_a_machine_failure(launch, released, conditions):
    if isinstance(step := decide(launch, released, conditions), Retry):
        assert step.failure.machine_fault
        assert not launch.is_retry


@given(launches(), releases, conditions)
def test_a_cancelled_job_is_never_launched_again(launch, released, conditions):
    cancelled = RetryConditions(True, conditions.is_sweep_copy, conditions.is_safe_to_repeat)
    assert isinstance(decide(launch, released, cancelled), Finish)


@given(launches(), releases, conditions)
def test_a_success_is_always_final(launch, released, conditions):
    launch.outcome = Finished("success", {"sum": "3"})
    assert decide(launch, released, conditions) == Finish(launch.outcome)


@given(launches(), releases)
def test_steps_with_side_effects_never_run_twice(launch, released):
    may_have_run = launch.began_a_step or (launch.state.agent and launch.outcome is None)
    step = decide(launch, released, RetryConditions(is_safe_to_repeat=False))
    assert isinstance(step, Finish) or not may_have_run


@given(launches(), releases, conditions)
def test_only_a_job_that_never_started_is_requeued(launch, released, conditions):
    assert not (launch.state.started and isinstance(decide(launch, released, conditions), Requeue))


@given(launches(), releases)
def test_a_first_hardware_failure_is_retried(launch, released):
    launch.is_retry, launch.hardware_fault, launch.outcome = False, XID, Finished("failure")
    step = decide(launch, released, RetryConditions())
    assert step == Retry(Finished("failure", reason=XID.describe(), machine_fault=True))


@given(launches(), conditions)
def test_a_failure_of_the_code_is_final(launch, conditions):
    launch.hardware_fault, launch.outcome = None, Finished("failure", reason="a test failed")
    assert decide(launch, Released(), conditions) == Finish(launch.outcome)
