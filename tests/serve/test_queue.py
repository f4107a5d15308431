"""The order in which queued runs start, and the reasons shown for those that wait."""

import re

import pytest
from support.box import until

HOLD = "- run: mark ${{ github.event.head_commit.message }}; await go"


def reason_of_job(server, run):
    return until(lambda: [job["reason"] for job in server.run(run)["jobs"] if job["reason"]], "a reason")[0]


def conclusions(server, *runs):
    return [server.wait(run)["conclusion"] for run in runs]


def test_a_concurrency_group_keeps_only_the_newest_waiting_run(server):
    box = server.box
    box.steps(HOLD, head="on: push\nconcurrency: Lab-${{ github.ref_name }}")
    (first,) = server.push("first")
    box.marked("first")
    (second,) = server.push("second")
    assert server.run(second)["reason"] == f"the concurrency group 'Lab-main', which run {first} holds"
    box.steps(HOLD, job="concurrency: lab-MAIN")
    (third,) = server.push("third")
    assert f"run {third} superseded it" in server.wait(second)["reason"]
    assert f"which run {first} holds" in reason_of_job(server, third)
    box.mark("go")
    assert conclusions(server, first, second, third) == ["success", "cancelled", "success"]
    assert box.marks == ["first", "go", "third"]


def test_cancel_in_progress_lets_the_old_run_clean_up_first(server):
    box = server.box
    steps = f"{HOLD}\n- if: cancelled()\n  run: mark clearing; await cleared"
    box.steps(steps, head="on: push\nconcurrency: {group: g, cancel-in-progress: true}")
    (old,) = server.push("old")
    box.marked("old")
    (new,) = server.push("new")
    box.marked("clearing")
    assert server.run(new)["status"] == "queued"
    box.mark("cleared")
    box.mark("go")
    assert conclusions(server, old, new) == ["cancelled", "success"]


def test_queue_max_keeps_all_in_their_order(server):
    server.box.steps(HOLD, head="on: push\nconcurrency: {group: g, queue: max}")
    runs = [run for name in "abc" for run in server.push(name)]
    server.box.marked("a")
    server.box.mark("go")
    assert conclusions(server, *runs) == ["success"] * 3
    assert server.box.marks == ["a", "go", "b", "c"]


@pytest.mark.parametrize(("label", "holders", "words"), [("ubuntu-latest", 2, "2 slots"), ("gpu", 1, "GPU")])
def test_a_pull_request_goes_before_a_push_and_that_before_a_nightly(server, label, holders, words):
    box, runner = server.box, f"runs-on: {label}"
    matrix = f"{runner}\nstrategy: {{matrix: {{n: {list(range(holders))}}}}}"
    box.steps("- run: mark holds; await go-${{ matrix.n }}", job=matrix, head="on: watch", name="hold.yml")
    box.steps("- run: mark urgent", job=runner, head="on: fork", name="urgent.yml")
    head = "on: {push: , pull_request: , schedule: [cron: '0 0 29 2 *']}"
    box.steps("- run: mark ${{ github.event_name }}", job=runner, head=head)
    box.commit()
    server.send("watch", {"action": "started"})
    until(lambda: len(box.marks) == holders, "the machine to be full")
    runs = [*server.send("schedule", {}), *server.push(), *server.pull_request({"a": label}, number=20 + holders)]
    runs += server.send("fork", {})
    for run in runs:
        assert words in reason_of_job(server, run)
    box.mark("go-0")
    assert conclusions(server, *runs) == ["success"] * 4
    assert box.marks[holders + 1 :] == ["urgent", "pull_request", "push", "schedule"]


def test_a_label_that_no_runner_has_fails_its_job_alone(server):
    server.box.jobs("a:\n  runs-on: builders\n  steps: [run: mark a]\nb:\n  steps: [run: mark b]")
    lacking, other = server.wait(*server.push())["jobs"]
    assert (lacking["conclusion"], lacking["machine_fault"], other["conclusion"]) == ("failure", True, "success")
    assert "builders" in lacking["reason"]


def test_a_waiting_jobs_expected_start_is_in_the_api_and_on_the_pages(server):
    box = server.box
    box.steps(HOLD, job="runs-on: gpu", name="timed.yml")
    box.mark("go")
    assert conclusions(server, *server.push("measured")) == ["success"]
    box.clear_marks()
    with server.store() as store:
        store.database.execute("UPDATE jobs SET started_at = finished_at - 1200 WHERE id = (SELECT max(id) FROM jobs)")
    server.push("holder")
    box.marked("holder")
    (run,) = server.push("waiter")
    (job,) = until(lambda: [job for job in server.run(run)["jobs"] if job["expected_start"]], "an expected start")
    for path in (f"/runs/{run}", f"/jobs/{job['job_id']}", "/fleet"):
        assert re.search(r"expected to start <time [^>]*>in about (19|20) min<", server.http.get(path).text), path
    box.mark("go")
    assert server.wait(run)["jobs"][0]["expected_start"] is None
