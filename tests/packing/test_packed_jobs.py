"""Jobs under `pack = true`, run for real on a stand-in GPU. Legs that both pass a barrier have overlapped."""

import json
import os
import signal
import time

import pytest
from support.box import until
from support.hosts import device_file, ras
from support.packing import SETTINGS, legs, packing_host
from support.runner_fleet import only_in_full

BOTH_ARE_HERE = "mark here $LEG; await here a; await here b"
REPORT = """echo '<testsuite><testcase classname="k" name="t">{}</testcase></testsuite>' > report.xml"""


def only_run(result):
    (run,) = result.json["runs"]
    return run


def shared(run):
    return [job["shared_gpus"] for job in run["jobs"]]


def measure(box, check, names="a, b", **options):
    """Give the legs a history, in which each ran alone."""
    legs(box, names, **options)
    box.command("check", check)
    assert not any(shared(only_run(box.run())))
    box.clear_marks()


def logs(box, run):
    return box.stoker("logs", run).out


def test_small_jobs_share_one_gpu_once_they_have_a_history(box):
    packing_host(box, gpus=2)
    measure(box, "if [ $LEG = a ]; then hold 4 true; else hold 9 true; fi")
    assert logs(box, 1).count("has not yet passed with its GPU memory measured") == 2
    before = box.stoker("usage", "--json").json
    assert sorted(gain["name"] for gain in before["packing"]) == ["a (a)", "a (b)"]
    assert 0.5 <= before["total"]["packable_gpu_hours"] / before["total"]["gpu_hours"] < 1
    assert "With 'pack = true' on their runners, 2 jobs could save" in box.stoker("usage").out

    box.command("check", f"if [ $LEG = a ]; then hold 4 '{BOTH_ARE_HERE}'; else hold 9 '{BOTH_ARE_HERE}'; fi")
    run = only_run(result := box.run())

    assert shared(run) == [True, True] and len({tuple(job["gpus"]) for job in run["jobs"]}) == 1
    assert box.marks.count("checked") == 1, "only the first job may run anything on the GPU to check it"
    assert "is using" not in result.text + logs(box, 2) and "outside Stoker" not in logs(box, 2)
    assert "reserves 5.5 GiB" in logs(box, 2) and "reserves 11.8 GiB" in logs(box, 2)
    shown = box.stoker("show", 2).out
    assert "1 shared GPU, checked; peak 4.0 GiB" in shown and "peak 9.0 GiB" in shown and "13.0 GiB" not in shown
    after = box.stoker("usage", "--json").json["total"]
    charged, ran = (after[key] - before["total"][key] for key in ("gpu_hours", "hours"))
    assert 0.45 < charged / ran < 0.95
    assert after["packable_gpu_hours"] == pytest.approx(before["total"]["packable_gpu_hours"])
    assert not list(box.host.glob("run/lock/stoker/*.share")) and not box.leftovers()


def test_large_jobs_build_together_and_take_turns_on_the_gpu(box):
    packing_host(box)
    legs(box, "a, b")
    box.command("build", "sleep 1.1")
    box.command("check", "hold 50 true")
    box.run()

    box.command("build", BOTH_ARE_HERE)
    box.command("check", "hold 50 'await go'")
    started = box.start("run", "--json")
    until(lambda: "Waiting for GPU memory, behind 1 other job" in box.stoker("logs", 2, status=None).out, "a wait")
    (gpu,) = box.stoker("gpus", "--json").json["gpus"]
    assert gpu["state"] == "leased" and sorted(holder["job"] for holder in gpu["holders"]) == ["a (a)", "a (b)"]
    for listing in (box.stoker("fleet").out, box.stoker("gpus").out):
        assert "a (a)" in listing and "a (b)" in listing
    box.mark("go")
    run = only_run(started.finish())

    assert shared(run) == [True, True] and not run["retried"]
    assert not [mark for mark in box.marks if mark.startswith("refused")]


def test_a_leg_that_suddenly_needs_the_whole_gpu_passes_alone_and_nobody_is_blamed(box):
    packing_host(box)
    measure(box, f"hold 4 true; {REPORT.format('')}")
    complain = f"{REPORT.format('<failure/>')}; echo '::error file=k.py::no memory'"
    greedy = f"await here b; hold 62 true || {{ {complain}; exit 1; }}"
    modest = "hold 4 'mark here b; await refused a'"
    box.command("check", f"if [ $LEG = a ]; then {greedy}; else {modest}; fi; {REPORT.format('')}")

    run = only_run(result := box.run())

    (first_try,) = run["retried"]
    assert (first_try["name"], first_try["conclusion"], first_try["shared_gpus"]) == ("a (a)", "failure", True)
    assert first_try["reason"].startswith("it shared its GPUs, and step 'Run check' failed")
    assert not first_try["machine_fault"] and "likely_cause" not in first_try
    assert {job["name"]: job["shared_gpus"] for job in run["jobs"]} == {"a (a)": False, "a (b)": True}
    assert "k.py" not in result.text.partition("Run 2 passed")[2] and "Failed after" not in result.text
    assert "Analyzed 4 jobs" in box.stoker("blame").out and box.stoker("blame", "--json").json["flaky_tests"] == []
    total = box.stoker("usage", "--json").json["total"]
    assert (total["jobs"], total["flaky_jobs"], total["bad_machine_jobs"]) == (5, 0, 0)

    assert not only_run(box.run())["retried"] and "reserves 64.0 GiB" in logs(box, 3), "its new peak is remembered"


def test_a_job_that_fails_alone_too_has_failed(box):
    packing_host(box)
    measure(box, "hold 4 true")
    box.command("check", f"{BOTH_ARE_HERE}; [ $LEG = b ]")

    run = only_run(box.run(status=1))

    assert [(job["name"], job["conclusion"]) for job in run["retried"]] == [("a (a)", "failure")]
    (failed,) = (job for job in run["jobs"] if job["conclusion"] == "failure")
    assert not failed["shared_gpus"] and failed["likely_cause"]


def test_running_alone_leaves_a_job_its_retry_and_all_three_tries_are_shown(box):
    packing_host(box)
    measure(box, "true")
    worker_dies = f"grep -q died {box.top}/mark || {{ mark died; kill -9 $(cut -d' ' -f4 /proc/$PPID/stat); }}"
    fails_at_first = f"grep -q failed {box.top}/mark || {{ mark failed; exit 1; }}"
    box.command("check", f"{BOTH_ARE_HERE}; if [ $LEG = a ]; then {fails_at_first}; {worker_dies}; fi")

    tries = only_run(box.run())["retried"]

    assert [(job["shared_gpus"], job["machine_fault"]) for job in tries] == [(True, False), (False, True)]
    assert box.stoker("show", 2).out.count(" a (a) ") == 3
    assert box.stoker("blame", "--json").json["flaky_tests"] == []


def test_a_run_that_skipped_the_gpu_step_is_no_history_for_one_that_does_not(box):
    packing_host(box)
    legs(box, "a")
    box.command("check", "hold 4 true")
    box.run("--skip-step", "Run check")
    box.run()
    assert "has not yet passed" in logs(box, 2)

    packable = box.stoker("usage", "--json").json["total"]["packable_gpu_hours"]
    box.run()
    assert "reserves 5.5 GiB" in logs(box, 3)
    assert box.stoker("usage", "--json").json["total"]["packable_gpu_hours"] == packable, "it is packed already"


def test_benchmarks_from_a_shared_gpu_are_measured_again_and_keep_the_job_alone(box):
    packing_host(box)
    measure(box, "hold 4 true")
    results = """echo '[{"name": "gemm", "unit": "ms", "value": 3}]' > benchmark.json"""
    box.command("check", f"{BOTH_ARE_HERE}; if [ $LEG = a ]; then {results}; fi")

    (first_try,) = only_run(box.run())["retried"]
    assert first_try["reason"] == "it shared its GPUs, which spoils its benchmarks"

    assert shared(only_run(box.run())) == [False, False]
    assert "since it has produced benchmarks" in logs(box, 3)
    assert [gain["name"] for gain in box.stoker("usage", "--json").json["packing"]].count("a (b)") == 1


@pytest.mark.parametrize(
    ("job", "setting", "reason"),
    [
        ("environment: release", "", "it would not be safe to run it a second time"),
        ("", "retry_lost = false", "it would not be safe to run it a second time"),
        ("", "exclusive = true", "its runner is exclusive"),
    ],
)
def test_some_jobs_always_run_alone(box, job, setting, reason):
    packing_host(box, settings=SETTINGS.replace("pack = true", f"pack = true\n{setting}"))
    measure(box, "true", "a", job=job)
    box.run()
    assert f"The job has its GPUs to itself, since {reason}" in logs(box, 2)
    assert box.stoker("usage", "--json").json["packing"] == []


def test_a_hardware_fault_reaches_every_job_on_the_gpu(box):
    packing_host(box, gpus=2, settings=SETTINGS + "sample_interval = 0.1\n")
    measure(box, "hold 4 true")
    box.command("check", "if [ $STOKER_GPUS = renderD128 ]; then mark here $LEG; sleep 60; fi")
    started = box.start("run", "--json")
    box.marked("here a")
    box.marked("here b")
    ras(box.host, 0, uncorrectable=1)

    run = only_run(started.finish())

    assert [(job["gpus"], job["machine_fault"]) for job in run["retried"]] == [(["renderD128"], True)] * 2
    assert [(job["gpus"], job["shared_gpus"]) for job in run["jobs"]] == [(["renderD129"], False)] * 2


def test_jobs_that_waited_for_a_check_that_failed_leave_the_gpu_too(box):
    packing_host(box, gpus=2, settings=SETTINGS.replace("mark checked", "probe"))
    box.command("probe", "true")
    measure(box, "true")
    two_have_come = f"until [ $(ls {box.host}/run/lock/stoker/*.share | wc -l) = 2 ]; do sleep 0.05; done"
    box.command("probe", f"grep -q probed {box.top}/mark && exit; {two_have_come}; mark probed; exit 1")

    run = only_run(box.run())

    assert [job["gpus"] for job in run["jobs"]] == [["renderD129"]] * 2 and not run["retried"]


def test_a_whole_gpu_is_given_only_once_the_last_sharer_and_its_leftovers_are_gone(box):
    packing_host(box)
    measure(box, "true")
    box.command("check", "env -i setsid sleep 60 > /dev/null 2>&1 & remember $!; mark here $LEG; await go $LEG")
    started = box.start("run", "--json")
    box.marked("here a")
    box.marked("here b")
    whole = box.start("exec", "--gpus", "1", "--", "mark", "whole")
    whole.wait_for_output("and 1 more")
    box.mark("go a")
    box.marked("ended a")
    until(lambda: len(box.stoker("gpus", "--json").json["gpus"][0]["holders"]) == 1, "the first job to leave")
    assert "whole" not in box.marks

    (holder,) = box.stoker("gpus", "--json").json["gpus"][0]["holders"]
    started.process.send_signal(signal.SIGSTOP)
    os.kill(holder["pid"], signal.SIGKILL)
    started.close()
    whole.finish()

    assert not [left for left in box.leftovers() if isinstance(left, int)]
    assert not list(box.host.glob("run/lock/stoker/*.share"))


def start_waiting_for_memory(box, job=""):
    """Return two runs: one whose job holds the GPU's memory until the mark `go`, and one whose job waits for it."""
    packing_host(box)
    holder, waiter = legs(box, "a", name="holder.yml"), legs(box, "b", job, name="waiter.yml")
    box.command("build", "sleep 1.5")
    box.command("check", "hold 50 true")
    box.run()
    box.command("build", "if [ $LEG = b ]; then mark building; await holding; fi")
    box.command("check", "hold 50 'mark holding; await go'")
    second = box.start("run", waiter)
    box.marked("building")
    first = box.start("run", holder)
    second.wait_for_output("Waiting for GPU memory")
    return first, second


def test_a_job_that_waits_for_memory_can_be_cancelled(box):
    first, second = start_waiting_for_memory(box)
    second.process.send_signal(signal.SIGINT)
    assert "trying once more" not in second.finish(130).text
    box.mark("go")
    first.finish()
    assert box.marks.count("holding") == 1


@only_in_full
def test_the_wait_for_memory_counts_toward_no_time_limit(box):
    first, second = start_waiting_for_memory(box, "timeout-minutes: 0.15\ncancel-timeout-minutes: 0.01")
    time.sleep(25)
    box.mark("go")
    first.finish()
    assert "trying once more" not in second.finish().text


@pytest.mark.parametrize("failure", ["false", REPORT.format("<failure/>")], ids=["step", "test"])
def test_a_forgiven_failure_is_repeated_alone_if_it_is_new_or_a_neighbour_overran(box, failure):
    packing_host(box)
    path = legs(box, "a, b")
    path.write_text(path.read_text().replace("- run: check", "- {run: check, continue-on-error: true}"))
    box.command("check", "hold 4 true")
    box.run()
    for run, (gib, repeated) in enumerate([(4, ["a (a)"]), (4, []), (30, ["a (a)"])]):
        failing = f"mark a {run}; await b {run}; {failure}"
        other = f"hold {gib} 'await a {run}; sleep 0.3; mark b {run}'"
        box.command("check", f"if [ $LEG = a ]; then {failing}; else {other}; fi")
        assert [job["name"] for job in only_run(box.run())["retried"]] == repeated


def test_a_repeat_keeps_its_place_so_that_fail_fast_spares_the_later_legs(box):
    packing_host(box)
    path = legs(box, "a, b, c, d, e, f")
    path.write_text(path.read_text().replace("fail-fast: false", "fail-fast: true"))
    box.command("check", "hold 20 true")
    box.run()
    box.command("check", "mark here $LEG; if [ $LEG = a ]; then await here b; exit 1; fi; hold 20 'await go'")
    box.clear_marks()

    started = box.start("run", "--json")
    until(lambda: "a (a)" in [one["job"] for one in box.stoker("gpus", "--json").json["waiting"]], "the repeat")
    box.mark("go")
    run = only_run(started.finish(1))

    assert {job["name"]: job["conclusion"] for job in run["jobs"]}["a (f)"] == "cancelled" and "here f" not in box.marks


def test_the_cores_that_a_runner_promises_limit_the_packing(box):
    packing_host(box, settings=SETTINGS.replace("pack = true", f"pack = true\ncpus = {len(os.sched_getaffinity(0))}"))
    measure(box, "sleep 0.3")
    assert shared(only_run(box.run())) == [False, False]


def test_a_fault_that_only_a_later_jobs_check_sees_reaches_the_running_job(box):
    packing_host(box, gpus=2)
    first, second = legs(box, "a", name="first.yml"), legs(box, "b", name="second.yml")
    box.command("check", "true")
    box.run()
    box.command("check", "if [ $STOKER_GPUS = renderD128 ]; then mark here; sleep 60; fi")
    started = box.start("run", "--json", first)
    box.marked("here")
    device_file(box.host, 0, "ras/gpu_vram_bad_pages").write_text("0x00000001 : 0x00001000 : F\n")

    later, earlier = only_run(box.run(second)), only_run(started.finish())

    assert [job["gpus"] for job in (*later["jobs"], *earlier["jobs"])] == [["renderD129"]] * 2
    assert not later["retried"] and "it failed the check for another job" in earlier["retried"][0]["reason"]


def test_a_short_job_far_down_the_queue_is_backfilled_onto_a_shared_gpu(box):
    packing_host(box)
    runners = {"long": "small", "a": "whole", "b": "whole", "c": "whole", "short": "small"}
    matrix = {"include": [{"leg": leg, "runner": runner} for leg, runner in runners.items()]}
    job = "name: ${{ matrix.leg }}\nruns-on: ${{ matrix.runner }}\nstrategy: " + json.dumps({"matrix": matrix})
    box.steps("- run: mark ${{ matrix.leg }}; await go", job=job)
    box.mark("go")
    box.run()
    box.clear_marks()
    box.backdate_jobs()

    started = box.start("run")
    box.marked("short")
    box.mark("go")
    started.finish()

    assert box.marks.index("short") < box.marks.index("a")
