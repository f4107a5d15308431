"""The service is stopped or killed, and started again."""

import os
import random
import signal
import threading
import time
from collections import Counter

import httpx
import pytest
from support.box import PATIENCE, alive, parent_of, until
from support.forks import logs
from support.hosts import amd_host
from support.server import RUNNERS, Server

KILLS = 50 if os.environ.get("STOKER_TESTS_FULL") else 6


def test_a_job_keeps_running_without_the_service_and_its_log_is_complete(box):
    box.jobs("""
        a:
          outputs: {word: "${{ steps.s.outputs.word }}"}
          steps:
            - id: s
              run: seq 1000; mark started; await away; seq 1001 50000; echo word=kept | tee made >> $GITHUB_OUTPUT
            - run: mark alone
            - {uses: actions/upload-artifact@v4, with: {path: made}}
        b:
          needs: a
          steps:
            - uses: actions/download-artifact@v4
            - run: mark ${{ needs.a.outputs.word }} $(cat artifact/made)
    """)
    box.commit()
    with Server(box) as server:
        (run,) = server.push()
        box.marked("started")
        server.kill()
        box.mark("away")
        box.marked("alone")
        server.start()
        assert server.wait(run)["conclusion"] == "success"
        numbers = [int(line) for line in logs(server, run)["a"].splitlines() if line.isdigit()]
    assert numbers == list(range(1, 50_001))
    assert box.marks == ["started", "away", "alone", "kept word=kept"]


@pytest.mark.parametrize(
    ("job", "is_repeated"),
    [("permissions: read-all", True), ("environment: rented", False), ("permissions: {contents: write}", False)],
)
def test_a_job_that_died_with_the_service_is_retried_only_if_that_is_safe(box, job, is_repeated):
    box.steps("- run: remember $$; mark started; await go", job=job)
    box.commit()
    with Server(box, repo="environments.rented.approval = false") as server:
        (run,) = server.push()
        box.marked("started")
        server.kill()
        (step,) = box.remembered
        worker = parent_of(step)
        supervisor = parent_of(worker)
        for pid in (parent_of(supervisor), supervisor, worker, step):
            os.kill(pid, signal.SIGKILL)
        box.mark("go")
        server.start()
        done = server.wait(run)
    (lost,) = done["retried"] if is_repeated else done["jobs"]
    assert lost["machine_fault"] and "it was lost" in lost["reason"]
    assert (done["conclusion"], box.marks.count("started")) == (("success", 2) if is_repeated else ("failure", 1))


def test_sigterm_lets_running_jobs_end_and_keeps_the_others_for_the_next_start(box):
    amd_host(box.host, 1)
    box.steps("- run: mark $GITHUB_RUN_NUMBER; await go", job="runs-on: gpu")
    box.commit()
    with Server(box, runners="[runners.gpu]\ngpus = 1") as server:
        (first,) = server.push()
        box.marked("1")
        (second,) = server.push()
        until(lambda: server.run(second)["jobs"][0]["reason"], "the second job to wait")
        server.started.process.terminate()
        until(lambda: server.http.get("/healthz").json() == {"status": "draining"}, "the drain")
        (third,) = server.push()
        box.mark("go")
        server.finish()
        assert (server.run(first)["conclusion"], box.marks) == ("success", ["1", "go"])
        server.start()
        assert [server.wait(run)["conclusion"] for run in (second, third)] == ["success"] * 2
    assert box.marks == ["1", "go", "2", "3"]


def test_a_second_signal_leaves_the_jobs_running_and_a_cancel_reaches_them_later(box):
    box.steps("- run: remember $$; mark started; sleep 600")
    box.commit()
    with Server(box) as server:
        (run,) = server.push()
        box.marked("started")
        assert "another 'stoker serve'" in server.stoker("serve", "--listen", "127.0.0.1:0", status=None).err
        server.started.process.terminate()
        server.started.wait_for_output("a second signal")
        server.stop()
        assert alive(*box.remembered)
        server.start()
        server.stoker("cancel", run)
        assert server.wait(run)["conclusion"] == "cancelled"
    assert box.leftovers() == []


def test_kills_at_random_moments_lose_no_event_and_run_no_job_twice(box):
    """With STOKER_TESTS_FULL=1, the service is killed fifty times."""
    box.preloaded = None  # the moments are chosen for a service that starts at its usual speed
    amd_host(box.host, 2)
    mark_job = "mark ${{ github.event.client_payload.n }} $GITHUB_JOB ${{ matrix.leg }}"
    box.jobs(
        f"""
        build:
          concurrency: {{group: "builds-${{{{ github.event.client_payload.group }}}}", queue: max}}
          steps:
            - run: {mark_job}; seq 200; echo made > made
            - {{uses: actions/upload-artifact@v4, with: {{path: made}}}}
        test:
          needs: build
          runs-on: gpu
          strategy: {{matrix: {{leg: [x, y]}}}}
          steps:
            - uses: actions/download-artifact@v4
            - run: {mark_job}; sleep 0.1; grep made artifact/made
        """,
        "name: Load\non: repository_dispatch",
    )
    after = "name: After\non: {workflow_run: {workflows: [Load], types: [completed]}}"
    box.steps("- run: mark after ${{ github.event.workflow_run.id }}", head=after, name="after.yml")
    box.commit()
    rng, acknowledged, enough = random.Random(6), [], threading.Event()
    server = Server(box, runners=f"{RUNNERS}[runners.gpu]\ngpus = 1\n", server="jobs = 4")

    def send():
        """A delivery whose answer was lost is made again, so some arrive twice."""
        while not enough.is_set():
            n = len(acknowledged)
            body = {"action": "go", "client_payload": {"n": n, "group": n % 3}, "repository": server.repository()}
            try:
                server.post("repository_dispatch", body, f"delivery-{n}").raise_for_status()
                acknowledged.append(n)
                time.sleep(0.35)
            except httpx.TransportError:
                time.sleep(0.01)

    with server:
        sender = threading.Thread(target=send)
        sender.start()
        try:
            for number in range(KILLS):
                time.sleep(rng.uniform(0, 1.5))
                server.kill()
                if number % 5 == 4:  # also while it resumes its runs
                    server.launch()
                    time.sleep(rng.uniform(0.3, 1))
                    server.kill()
                server.start()
        finally:
            enough.set()
            sender.join()
        runs = server.settle()
        loads = [run for run in runs if run["workflow"] == "Load"]
        for run in loads:
            assert [line for line in logs(server, run["id"])["build"].split("\n") if line.isdigit()] == [
                str(n) for n in range(1, 201)
            ]
    print(f"{KILLS} kills, {len(acknowledged)} acknowledged events, {len(runs)} runs, {len(box.marks)} jobs")
    assert Counter((run["conclusion"], len(run["retried"])) for run in runs) == {("success", 0): 2 * len(loads)}
    assert len(loads) >= len(acknowledged) > KILLS
    wanted = [f"{n} {job}" for n in range(len(loads)) for job in ("build", "test x", "test y")]
    assert sorted(box.marks) == sorted([*wanted, *(f"after {run['id']}" for run in loads)])
    assert box.leftovers() == []


def test_a_bug_in_handling_one_run_fails_only_that_run(box):
    """SQL triggers stand in for bugs: as a run is submitted, as a job becomes ready, and in a running job's events."""
    bugs = {"runs": "UPDATE ON runs WHEN new.title", "jobs": "INSERT ON jobs WHEN new.name"}
    bugs["steps"] = "INSERT ON steps WHEN new.name"
    head = "on: push\nconcurrency: {group: all, queue: max}"
    box.steps("- run: mark never", head=f"{head}\nrun-name: bug", name="a.yml")
    box.jobs("a:\n  steps: [run: 'true']\nbug:\n  needs: a\n  steps: [run: mark never]", head=head, name="b.yml")
    box.steps("- run: sleep 600 & remember $!\n- {name: bug, run: sleep 600}", head=head, name="c.yml")
    box.steps("- run: mark sound", head=head, name="d.yml")
    with Server(box, server="jobs = 1") as server:
        with server.store() as store:
            for name, when in bugs.items():
                store.database.execute(
                    f"CREATE TRIGGER t_{name} BEFORE {when} = 'bug' BEGIN SELECT RAISE(ABORT, 'a bug'); END"
                )
        runs = list(map(server.wait, server.push()))
        assert [run["conclusion"] for run in runs] == ["failure"] * 3 + ["success"]
        assert all("a bug" in run["reason"] for run in runs[:3])
        until(lambda: not box.leftovers(), "the job of the run that was given up to end")
        server.started.process.terminate()
        assert (server.started.process.wait(PATIENCE), box.marks) == (0, ["sound"])
