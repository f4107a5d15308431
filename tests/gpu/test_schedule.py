"""The decision who starts when, on simulated machines."""

import math

from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from stoker.gpu.leasing.forecast import Waiter, expected_starts
from stoker.gpu.leasing.placement import GpuRequest
from stoker.gpu.leasing.schedule import TIE_SECONDS, schedule
from stoker.gpu.leasing.states import MachineState
from stoker.gpu.model import Gpu, GpuRequirements

GPUS = [Gpu(f"gpu{n}", "nvidia", "sm90", "H100", f"board{n}", f"pci{n}") for n in range(8)]
MIXED = [*GPUS[:4], *(replace(gpu, model="T4", arch="sm75") for gpu in GPUS[4:])]
NOW = 1000
properties = settings(deadline=None, max_examples=100, derandomize=True, database=None)


def ask(count, seconds=None, model="", **fields):
    known = (("H100", seconds), ("T4", seconds)) if seconds else ()
    return GpuRequest(GpuRequirements(count, model=model), seconds=known, **fields)


def held(*seconds_left, gpus=GPUS):
    """A machine whose first GPUs are leased for so long."""
    ends = {gpu.id: left and NOW + left for gpu, left in zip(gpus, seconds_left, strict=False)}
    return MachineState(gpus, ends)


def starters(queue, machine):
    return sorted(schedule(queue, machine, NOW).starts)


SIZES = st.sampled_from([1, 1, 2, 3, 4, 8])
LENGTHS = st.integers(1, 30)
PLAIN = st.builds(ask, SIZES, st.none() | LENGTHS)
PICKY = st.builds(
    ask,
    st.sampled_from([1, 2, 4, None]),
    st.none() | LENGTHS,
    st.sampled_from(["", "t4", "h100"]),
    exclusive=st.sampled_from([False, False, False, True]),
    priority=st.integers(0, 1),
)


def simulate(jobs, gpus=GPUS):
    """Run (request, true length) pairs, which arrive at `queued_at`. Yield each decision with what it was made from."""
    waiting, running, now = dict(enumerate(jobs)), {}, NOW
    while waiting:
        running = {gpu: ends for gpu, ends in running.items() if ends[0] > now}
        arrived = [number for number in waiting if jobs[number][0].queued_at <= now]
        arrived.sort(key=lambda number: jobs[number][0].turn)
        machine = MachineState(gpus, {gpu: expected for gpu, (_, expected) in running.items()})
        starts, ends, *_ = schedule([jobs[number][0] for number in arrived], machine, now)
        started = {arrived[index]: chosen for index, chosen in starts.items()}
        yield now, arrived, machine, started
        for number, chosen in started.items():
            request, length = waiting.pop(number)
            for gpu in gpus if request.exclusive else chosen:
                running[gpu.id] = now + length, ends[arrived.index(number)]
        arrivals = [request.queued_at for request, _ in waiting.values() if request.queued_at > now]
        now = min([*arrivals, *(end for end, _ in running.values())])  # which fails if all wait on an idle machine


def start_times(jobs):
    return {number: now for now, _, _, started in simulate(jobs) for number in started}


@properties
@given(st.lists(st.tuples(PLAIN | PICKY, LENGTHS), min_size=1, max_size=15))
def test_everything_starts_on_gpus_that_fit_and_that_nobody_else_has(jobs):
    count = 0
    for _, _, machine, started in simulate(jobs, MIXED):
        taken = list(machine.leased)
        for number, chosen in started.items():
            request = jobs[number][0]
            assert len(chosen) == (request.need.count or sum(map(request.accepts, MIXED)))
            assert all(map(request.accepts, chosen))
            taken += [gpu.id for gpu in (MIXED if request.exclusive else chosen)]
        assert len(taken) == len(set(taken))
        count += len(started)
    assert count == len(jobs)


@properties
@given(st.lists(st.tuples(PLAIN, LENGTHS), min_size=1, max_size=15))
def test_a_job_without_history_never_starts_before_an_earlier_one(jobs):
    times = start_times(jobs)
    for number, (request, _) in enumerate(jobs):
        if not request.seconds:
            assert all(times[earlier] <= times[number] for earlier in range(number))


@properties
@given(st.lists(st.tuples(SIZES, LENGTHS), min_size=1, max_size=15))
def test_backfill_never_delays_the_first_waiter_if_the_lengths_hold(shapes):
    jobs = [(ask(size, length), length) for size, length in shapes]
    times = start_times(jobs)
    for now, arrived, machine, started in simulate(jobs):
        if waiting := [number for number in arrived if number not in started]:
            first = waiting[0]
            in_order = [now + shapes[number][1] for number in started if number < first for _ in started[number]]
            free_at = sorted([*[now] * 8, *machine.leased.values(), *in_order])[-8:]
            assert times[first] == free_at[shapes[first][0] - 1]


@properties
@given(st.lists(st.tuples(st.none() | LENGTHS, LENGTHS), min_size=8, max_size=8), st.integers(2, 8), LENGTHS, LENGTHS)
def test_a_stream_of_small_jobs_starves_nobody_however_wrong_their_lengths_are(holders, size, claimed, real):
    stream = [(ask(1, claimed, queued_at=NOW + second), real) for second in range(1, 80, 2)]
    jobs = [*((ask(1, expected), length) for expected, length in holders), (ask(size), 1), *stream]
    promised = max(max(expected or 0, length) for expected, length in holders)
    started_at = next(now for now, _, _, started in simulate(jobs) if 8 in started)
    assert started_at <= NOW + promised + real


@properties
@given(st.lists(st.tuples(st.just(1) | SIZES, st.integers(50, 70).map(lambda tenths: tenths / 10)), max_size=15))
def test_ties_do_not_add_up(shapes):
    jobs = [(ask(size, length), length) for size, length in [(1, 5), (8, 5), *shapes]]
    assert start_times(jobs)[1] <= NOW + 5 + TIE_SECONDS


def test_a_leg_runs_beside_an_equally_long_one_that_has_just_begun():
    decision = schedule([ask(8), ask(1, 60), ask(1, 61)], held(59.9), NOW)
    assert decision.ends == {1: NOW + 59.9}
    assert starters([ask(8), ask(1, 0.1)], held(None)) == []


def test_only_a_job_that_ends_in_time_is_backfilled_and_the_longest_goes_first():
    queue = [ask(8), ask(1), ask(1, 61), ask(4, 10), ask(4, 60), ask(2, 10), ask(1, 10), ask(1, 10)]
    assert starters(queue, held(60)) == [4, 5, 6]


def test_nothing_is_backfilled_behind_a_holder_whose_end_is_unknown_or_overdue():
    for seconds_left in (None, -5):
        assert starters([ask(8), ask(1, 1)], held(seconds_left)) == []
        assert starters([ask(4), ask(1, 1)], held(*[seconds_left] * 6)) == []
        assert starters([ask(8), ask(1, 1)], held(seconds_left, 60)) == [1]


def test_a_long_job_takes_only_the_gpus_that_the_first_waiter_can_spare():
    assert starters([ask(7), ask(1), ask(1, 999), ask(1, 999)], held(*[60] * 4)) == [2]


def test_a_spare_gpu_is_not_given_away_ahead_of_a_higher_priority():
    queue = [ask(6, priority=1), ask(8, priority=1), ask(1, 999), ask(1, 50)]
    assert starters(queue, held(*[60] * 4)) == [3]


def test_each_kind_of_gpu_is_kept_for_its_own_first_waiter():
    machine = MachineState(MIXED, {"gpu0": NOW + 600, "gpu4": NOW + 10})
    queue = [ask(4, model="h100"), ask(4, model="t4"), ask(1, 60, "t4"), ask(1, 60, "h100")]
    assert starters(queue, machine) == [3]
    assert starters([ask(4, model="h100"), ask(1, model="t4")], machine) == [1]


def test_a_length_counts_only_on_the_model_on_which_it_was_measured():
    assert starters([ask(8), GpuRequest(GpuRequirements(1), seconds=(("B200", 1),))], held(60)) == []


def test_a_caller_learns_from_when_each_gpu_is_kept():
    kept_from = schedule([ask(4)], held(*[60] * 4, 90), NOW).kept_from
    assert list(kept_from.values()) == [NOW + 60] * 4 + [math.inf] * 4
    assert schedule([ask(3)], held(*[60] * 5), NOW).kept_from == {}


def forecast(queue, *machines, engine=""):
    starts = expected_starts([Waiter(request, range(len(machines))) for request in queue], machines, NOW, engine)
    return [start and start - NOW for start in starts]


@properties
@given(st.lists(st.tuples(SIZES, LENGTHS), min_size=1, max_size=15))
def test_the_forecast_comes_true_if_the_lengths_hold(shapes):
    jobs = [(ask(size, length), length) for size, length in shapes]
    times = start_times(jobs)
    assert forecast([request for request, _ in jobs], held()) == [times[number] - NOW for number in range(len(jobs))]


def test_a_forecast_uses_every_machine_and_gives_up_on_a_holder_that_is_long_overdue():
    assert forecast([ask(8, 100)] * 3, held(60), held(10)) == [10, 60, 110]
    assert forecast([ask(8, 100)] * 2, held(-5)) == [0, 100]
    assert forecast([ask(8, 100)] * 2, held(-500)) == [None, None]


def test_nothing_is_forecast_behind_the_jobs_that_another_engine_holds_back():
    queue = [ask(8, 100, engine="a", more_follow=True), ask(8, 100, engine="b")]
    assert forecast(queue, held(60), engine="b") == [60, None]
    assert forecast([*queue, ask(8, 100, engine="a")], held(60), engine="b") == [60, 160, 260]
