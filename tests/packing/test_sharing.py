"""Which jobs may share a GPU, and who gets memory when. These are pure functions."""

from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from stoker.config.labels import GpuRequirements
from stoker.config.settings import RunnerConfig
from stoker.engine import retries
from stoker.engine.launch_record import LaunchRecord
from stoker.gpu.leasing.footprint import LAST_STEP, Footprint, combine
from stoker.gpu.leasing.forecast import expected_starts_on_machine
from stoker.gpu.leasing.placement import GpuRequest
from stoker.gpu.leasing.schedule import schedule
from stoker.gpu.leasing.shares import machine_size
from stoker.gpu.leasing.sharing import MAX_CHECK_AGE, count_copies, find_blockers
from stoker.gpu.leasing.states import FullCheck, GpuState, LeaseHolder, MachineSize, QueueEntry, Sharer, machine_state
from stoker.gpu.model import Gpu
from stoker.protocol.events import Finished, FootprintMeasured, Released
from stoker.supervisor.limits.deadlines import Deadlines
from stoker.supervisor.packing.shared_health import find_inherited_checks

GIB = 2**30
NOW = 10_000.0
LARGE_MACHINE = MachineSize(64, 1024 * GIB)
GPUS = [Gpu(f"g{n}", "nvidia", "sm90", "H100", f"b{n}", str(n), memory=80 * GIB) for n in range(4)]


def needs(gib, **rest):
    return Footprint(**{"gpu_memory": int(gib * GIB), "seconds_using": 10, "seconds": 10, "cores": 1} | rest)


def asks(footprint, count=1, seconds=None):
    return GpuRequest(GpuRequirements(count), footprint=footprint, seconds=(("H100", seconds),) if seconds else ())


def sharer(name, footprint, gpus=("g0",), ends=None, **rest):
    return Sharer(LeaseHolder(name, "", 0, name, expected_end=ends), gpus, footprint, **{"since": NOW} | rest)


def starts(queue, sharers=(), gpus=GPUS[:1], size=LARGE_MACHINE, whole=(), **state):
    """Return the GPUs of each request that starts, as text."""
    states = []
    for gpu in gpus:
        here = tuple(one for one in sharers if gpu.id in one.gpus)
        states.append(GpuState(gpu, "leased" if here or gpu.id in whole else "free", sharers=here, **state))
    found = schedule(queue, machine_state(states, size), NOW).starts
    return [" ".join(gpu.id for gpu in found.get(index, ())) for index in range(len(queue))]


def test_jobs_fill_one_gpu_with_a_margin_before_they_take_the_next():
    assert starts([asks(needs(20))] * 5, gpus=GPUS) == ["g0", "g0", "g0", "g1", "g1"]


def test_a_job_without_a_footprint_shares_with_nobody():
    assert starts([asks(None), asks(needs(1))]) == ["g0", ""]
    assert starts([asks(needs(1)), asks(None)]) == ["g0", ""]


@pytest.mark.parametrize("facts", [{"memory": None}, {"shares_memory": True}, {"takes_one_process": True}])
def test_some_gpus_are_never_shared(facts):
    assert starts([asks(needs(1))] * 2, gpus=[replace(GPUS[0], **facts)]) == ["g0", ""]


def test_a_job_with_several_gpus_shares_each():
    assert starts([asks(needs(1), 2), asks(needs(1), 3)], gpus=GPUS) == ["g0 g1", "g0 g1 g2"]


def test_no_more_jobs_share_than_the_cores_and_the_memory_carry():
    assert starts([asks(needs(1, cores=1.05))] * 3, size=MachineSize(2, 100 * GIB)) == ["g0", "g0", ""]
    assert starts([asks(needs(1, memory=40 * GIB))] * 3, size=MachineSize(64, 100 * GIB)) == ["g0", "g0", ""]


def test_jobs_that_have_gpus_to_themselves_keep_their_part_of_the_cores():
    found = starts([asks(needs(1))] * 3, gpus=GPUS, size=MachineSize(8, 100 * GIB), whole=("g1", "g2", "g3"))
    assert found == ["g0", "g0", ""]


def test_jobs_whose_kernels_run_all_the_time_take_free_gpus_first():
    busy = asks(needs(1, utilisation=0.9))
    assert starts([busy] * 4, gpus=GPUS[:2]) == ["g0", "g1", "g0", "g0"]
    assert starts([busy] * 5)[-1] == ""


def test_large_jobs_start_early_only_as_far_as_their_builds_cover_the_wait():
    builds = asks(needs(70, seconds_before=25))
    assert starts([builds] * 5) == ["g0", "g0", "g0", "", ""]
    assert starts([builds] * 2, gpus=GPUS) == ["g0", "g1"]
    assert starts([asks(needs(70))] * 2) == ["g0", ""]


def test_a_job_that_is_past_its_gpu_steps_reserves_nothing():
    assert starts([asks(needs(70))], [sharer("a", needs(70), stage="using")]) == [""]
    assert starts([asks(needs(70))], [sharer("a", needs(70), stage="done")]) == ["g0"]


def test_what_a_job_uses_beyond_its_reservation_counts():
    assert starts([asks(needs(10))], [sharer("a", needs(1), stage="using", used=75 * GIB)]) == [""]


def test_small_jobs_cannot_starve_one_that_waits_for_the_whole_gpu():
    running = [sharer("a", needs(1), ends=NOW + 60)]
    queue = [asks(None), asks(needs(1)), asks(needs(1), seconds=90), asks(needs(1), seconds=30)]
    assert starts(queue, running) == ["", "", "", "g0"]


def test_a_gpu_takes_no_further_job_after_leftovers_or_long_after_its_full_check():
    assert starts([asks(needs(1))], [sharer("a", needs(1))], has_leftovers=True) == [""]
    checks = {"g0": FullCheck(NOW - MAX_CHECK_AGE - 1, True)}
    assert starts([asks(needs(1))], [sharer("a", needs(1), checks=checks)]) == [""]


def test_the_first_job_on_a_gpu_checks_it_while_the_others_wait():
    first, second = sharer("a", needs(1), joined_at=1), sharer("b", needs(1), ("g0", "g1"), joined_at=2)
    assert find_inherited_checks(first, [second]) == {}
    assert find_inherited_checks(second, [first]) is None
    checks = {"g0": FullCheck(NOW, True)}
    assert find_inherited_checks(second, [replace(first, checks=checks)]) == checks


@given(
    st.lists(st.tuples(st.integers(1, 90), st.sets(st.sampled_from(GPUS), min_size=1)), min_size=1, max_size=8),
    st.randoms(use_true_random=False),
)
def test_reservations_never_exceed_a_gpu_and_every_job_gets_its_turn(jobs, random):
    """Jobs ask, are granted and finish in any order."""
    state = {
        str(number): sharer(str(number), needs(gib), tuple(gpu.id for gpu in gpus))
        for number, (gib, gpus) in enumerate(jobs)
    }
    for clock in range(3 * len(jobs)):
        movable = [
            name
            for name, one in state.items()
            if one.stage in ("preparing", "using")
            or (one.stage == "waiting" and not find_blockers(one, list(state.values()), list(jobs[int(name)][1])))
        ]
        assert movable, "deadlock"
        name = random.choice(movable)
        stage = {"preparing": "waiting", "waiting": "using", "using": "done"}[state[name].stage]
        state[name] = replace(state[name], stage=stage, since=clock)
        for gpu in GPUS:
            using = (one for one in state.values() if one.stage == "using" and gpu.id in one.gpus)
            assert sum(one.footprint.reservation(gpu.memory) for one in using) <= gpu.memory
    assert {one.stage for one in state.values()} == {"done"}


def test_a_small_job_does_not_take_the_memory_that_an_earlier_one_waits_for():
    using, large = sharer("a", needs(30), stage="using"), sharer("b", needs(60), stage="waiting", since=1)
    small = sharer("c", needs(10), stage="waiting", since=2)
    assert find_blockers(small, [using], GPUS[:1]) == []
    assert find_blockers(small, [using, large], GPUS[:1]) == [using, large]


def test_a_footprint_covers_all_executions_and_every_step_once_the_steps_have_changed():
    early, late = needs(9, first_step=2, last_step=3), needs(4, first_step=3, last_step=5, cores=3)
    both = combine([early, late], [early, late], 0)
    assert (both.gpu_memory, both.first_step, both.last_step, both.cores) == (9 * GIB, 2, 5, 3)
    changed = combine([early, late], [], 0)
    assert (changed.gpu_memory, changed.first_step, changed.last_step) == (9 * GIB, 0, LAST_STEP)


@pytest.mark.parametrize(
    ("footprint", "copies"),
    [
        (needs(15), 4),
        (needs(70), 1),
        (needs(70, seconds=30), 3),
        (needs(1, utilisation=0.4), 2),
        (needs(1, cores=20), 3),
    ],
)
def test_the_gain_is_set_by_what_runs_out_first(footprint, copies):
    assert count_copies(footprint, GPUS[0], LARGE_MACHINE) == copies


@pytest.mark.parametrize(("was_shared", "conclusion"), [(True, "cancelled"), (False, "failure")])
def test_a_failure_while_sharing_does_not_stand_when_the_run_is_cancelled(was_shared, conclusion):
    launch = LaunchRecord.new()
    launch.outcome, launch.measured = Finished("failure"), FootprintMeasured(None, was_shared=was_shared)
    step = retries.decide(launch, Released(), retries.RetryConditions(is_cancelled=True))
    assert step.outcome.conclusion == conclusion


def test_a_container_around_stoker_limits_the_machines_size(tmp_path, monkeypatch):
    monkeypatch.setenv("STOKER_SYSROOT", str(tmp_path))
    whole = machine_size()
    (cgroup := tmp_path / "sys/fs/cgroup").mkdir(parents=True)
    for cpu, memory, size in [("max 100000", "max", whole), ("50000 100000", "4096", MachineSize(1, 4096))]:
        (cgroup / "cpu.max").write_text(f"{cpu}\n")
        (cgroup / "memory.max").write_text(f"{memory}\n")
        assert machine_size() == size


def test_the_time_limit_goes_on_after_two_waits_for_memory_that_overlap():
    deadlines = Deadlines(
        SimpleNamespace(runner=SimpleNamespace(entry=RunnerConfig()), timeout=60, cancel_timeout=1), 0
    )
    without_waits = deadlines.kill_at
    deadlines.pause(10)
    deadlines.pause(15)
    deadlines.resume(30)
    assert deadlines.kill_at == without_waits + 20


def test_a_job_that_may_share_is_expected_to_start_when_there_is_room_for_it():
    running = (sharer("a", needs(25), ends=NOW + 10), sharer("b", needs(25), ends=NOW + 100))
    requests = [asks(needs(25), seconds=50), asks(needs(25), seconds=50), asks(None, seconds=5)]
    queue = [QueueEntry(running[0].holder, request) for request in requests]
    found = expected_starts_on_machine([GpuState(GPUS[0], "leased", sharers=running)], queue, LARGE_MACHINE, NOW)
    assert found == [NOW + 10, NOW + 60, NOW + 110]
