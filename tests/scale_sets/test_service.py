"""The service's scale sets, with the light stand-in for GitHub's runner."""

import signal

import pytest
from support.box import until
from support.github import Reply
from support.hosts import amd_host, ras
from support.scale_sets import workflow
from support.scale_sets_checks import gpu_states, places_with_credentials, scale_set, settle, stored_jobs
from support.scale_sets_scheduler import Runner

from stoker.errors import StokerError
from stoker.protocol.events import Finished
from stoker.server.configuration import load_settings
from stoker.server.scale_sets import start_failures
from stoker.server.scale_sets.runner_state import RunnerState

JUNIT = """echo '<testsuite><testcase classname="k" name="gemm"><failure/></testcase></testsuite>' > junit.xml"""


def test_a_job_gets_a_downloaded_runner_and_appears_everywhere_and_a_stop_waits_for_it(box, github):
    amd_host(box.host, 2)
    with github.served(scale_set(github, runner="")) as server:
        until(lambda: github.capacities.get("gpu"), "the first poll")
        assert (github.capacities["gpu"][0], gpu_states(server), github.all_runners) == (2, ["free", "free"], {})

        job = github.queue("gpu", workflow('mark "on $STOKER_GPUS"; await go', f"{JUNIT}; exit 1"))
        box.marked("on renderD128")
        until(lambda: gpu_states(server) == ["leased", "free"], "the fleet to show the lease")
        server.started.process.send_signal(signal.SIGTERM)
        until(lambda: github.capacities["gpu"][-1] == 0, "the service to take no more jobs")
        box.mark("go")
        output = server.finish().text

    assert (job.result, github.runners, github.sessions) == ("failed", {}, {})
    assert "renderD128" in job.log
    (run,) = server.runs()
    assert (run["conclusion"], run["jobs"][0]["gpus"]) == ("failure", ["renderD128"])
    assert run["url"].endswith(f"/acme/kernels/actions/runs/{job.run_id}")
    assert "gemm" in server.stoker("tests", "--json", status=None).out
    assert [row["jobs"] for row in server.stoker("usage", "--json").json["rows"]] == [1]
    assert job.runner.config[:400] not in output
    assert not places_with_credentials(github, box.store)


def test_the_faults_of_githubs_queue_lose_no_job_and_repeat_none(box, github):
    amd_host(box.host, 2)
    github.open_session("gpu")
    github.needs_acquiring = github.takes_newest = True

    def run(count=1):
        settle(github, server, *[github.queue("gpu", workflow("true")) for _ in range(count)])

    with github.served(scale_set(github), login="token") as server:
        until(lambda: server.http.get("/healthz").json().get("disconnected_scale_sets") == 1, "the conflict")
        github.end_session("gpu")
        github.lost_acknowledgements = 4
        run(2)
        assert server.http.get("/healthz").json() == {"status": "ready"}

        github.expire_queue_tokens()
        github.expire_admin_tokens()
        github.fault("generatejitconfig", Reply(503, b""))
        run()

        vanished = github.sets["gpu"].id
        github.delete_set("gpu")
        run()
        assert github.sets["gpu"].id != vanished

        assert [(job.result, job.times_run) for job in github.jobs] == [("succeeded", 1)] * 4
        assert [job["conclusion"] for job in stored_jobs(server)] == ["success"] * 4
        assert len(github.all_runners) == 4


def test_a_flood_of_jobs_gets_no_more_runners_than_fit_and_githubs_word_counts_for_one_that_seems_lost(box, github):
    amd_host(box.host, 2)
    script = box.write("bin/Runner.Listener", "#!/bin/sh\necho Running job: a; await go; kill -9 $$", box.top / "shell")
    script.chmod(0o755)
    github.release.sha256 = None
    tables = scale_set(github, runner=box.top / "shell") + scale_set(github, "big", gpus=8, runner="")

    with github.served(tables) as server:
        server.started.wait_for_output("big: its jobs wait on GitHub, since no machine in service has 8 GPUs")
        until(lambda: server.http.get("/healthz").json().get("disconnected_scale_sets") == 1, "the missing release")
        until(lambda: github.capacities.get("gpu"), "the first poll")
        with github.changing():
            jobs = [github.queue("gpu", workflow("true")) for _ in range(30)]
            for job in jobs[2:]:
                job.scale_set = github.sets["gpu"]
                github.assign(job)
        until(lambda: len(github.runners) == 2, "two runners")
        assert server.http.get("/api/v1/fleet").json()["queue"] == []

        with github.changing():
            for job in jobs[2:]:
                github.cancel(job)
            for runner in github.runners.values():
                runner.name = ""  # the messages name a runner only by its id
                github.start(github.offer_job(runner))
        until(lambda: [bool(run["github_run"]) for run in server.runs()] == [True, True], "the jobs' runs")
        box.mark("go")
        until(lambda: "-> RELEASED" in server.started.text(), "a runner's end")
        with github.changing():
            github.complete(jobs[0], "succeeded")
            github.complete(jobs[1], "failed")
        settle(github, server)
        stored = {(job["conclusion"], job["machine_fault"]) for job in stored_jobs(server)}
        assert stored == {("success", False), ("failure", True)}
        assert server.started.text().count("a runner was lost, and the next waits") == 1


def test_an_idle_runner_is_deregistered_before_it_is_stopped_and_a_busy_one_is_left_alone(box, github):
    amd_host(box.host, 1)

    def hold():
        job = github.queue("gpu", workflow("mark running; await go"), is_held=True)
        until(lambda: any(runner.status == "online" for runner in github.runners.values()), "an idle runner")
        return job, *github.runners.values()

    def look_first(remove):
        at_removal.append((idle.status, gpu_states(server)))
        return remove()

    def take_the_job_first(remove):
        github.release_job(late)
        box.marked("running")
        refusals.append(reply := remove())
        return reply

    at_removal, refusals = [], []

    with github.served(scale_set(github, keys="idle_seconds = 3")) as server:
        cancelled, idle = hold()
        github.fault(f"agents/{idle.id}$", look_first)
        github.cancel(cancelled)
        settle(github, server)
        assert (idle.removed_by, at_removal) == ("client", [("online", ["leased"])])
        assert server.runs() == []

        late, overdue = hold()
        github.fault(f"agents/{overdue.id}$", take_the_job_first)
        until(lambda: [reply.status for reply in refusals] == [400], "the refusal")
        box.mark("go")
        settle(github, server, late)
        assert (late.result, [job["conclusion"] for job in stored_jobs(server)]) == ("succeeded", ["success"])


def test_a_runner_that_is_too_old_gives_way_to_the_new_release(box, github):
    amd_host(box.host, 1)
    with github.served(scale_set(github, runner="")) as server:
        settle(github, server, github.queue("gpu", workflow("true")))
        github.publish("2.340.0")
        github.oldest_version = "2.340.0"
        settle(github, server, job := github.queue("gpu", workflow("true")))

        assert (job.result, job.runner.version) == ("succeeded", "2.340.0")
        (holding,) = [run for run in server.http.get("/api/v1/runs").json()["runs"] if not run["sha"]]
        (failed,) = server.run(holding["id"])["jobs"]
        assert (failed["conclusion"], failed["machine_fault"]) == ("failure", True)
        assert "too old" in failed["reason"]


def test_a_gpu_that_fails_its_check_never_gets_a_runner_and_leaves_the_capacity(box, github):
    amd_host(box.host, 2)
    check = "[health]\ncommand = 'test $STOKER_GPUS != renderD128'\n"
    with github.served(scale_set(github) + scale_set(github, "pair", gpus=2) + check) as server:
        until(lambda: github.capacities.get("pair") == [1], "the first poll")
        pair = github.queue("pair", workflow("mark pair"))
        until(lambda: gpu_states(server) == ["quarantined", "free"], "the quarantine")
        until(lambda: [github.capacities[label][-1] for label in ("gpu", "pair")] == [1, 0], "the capacities to fall")
        assert not github.all_runners

        github.wait(github.queue("gpu", workflow("mark $STOKER_GPUS")))
        github.cancel(pair)
        settle(github, server)
        assert (box.marks, len(github.all_runners)) == (["renderD129"], 1)

        server.stoker("fleet", "drain", "local")
        until(lambda: github.capacities["gpu"][-1] == 0, "the drain to reach GitHub")


def test_a_gpu_that_breaks_under_a_job_is_blamed_and_a_cancel_in_stoker_reaches_the_job(box, github):
    amd_host(box.host, 2)
    ras(box.host, 0)
    with github.served(scale_set(github)) as server:
        broken = github.queue("gpu", workflow("mark first; await go; exit 1"))
        box.marked("first")
        ras(box.host, 0, uncorrectable=1)
        until(lambda: gpu_states(server)[0] == "quarantined" or "uncorrectable" in str(server.runs()), "the fault")
        box.mark("go")
        settle(github, server, broken)
        assert "uncorrectable" in broken.log
        assert [(job["conclusion"], job["machine_fault"]) for job in stored_jobs(server)] == [("failure", True)]

        cancelled = github.queue("gpu", workflow("mark second; exec sleep 300"))
        box.marked("second")
        server.stoker("cancel", str(until(lambda: [run for run in server.runs()[1:] if run["sha"]])[0]["id"]))
        settle(github, server, cancelled)
        assert server.runs()[-1]["conclusion"] == "cancelled"


def test_a_set_that_a_reload_removes_sees_its_job_out_and_a_new_store_removes_offline_runners(box, github):
    amd_host(box.host, 1)
    tables = scale_set(github)
    with github.served(tables) as server:
        job = github.queue("gpu", workflow("mark running; await go"))
        box.marked("running")
        configuration = server.file.read_text()
        server.file.write_text(configuration.replace(tables, ""))
        server.started.process.send_signal(signal.SIGHUP)
        server.started.wait_for_output("the configuration is reloaded")
        box.mark("go")
        settle(github, server, job)
        assert ([job["conclusion"] for job in stored_jobs(server)], github.sessions) == (["success"], {})

        ours, theirs = (Runner(next(github.ids), name, github.sets["gpu"], "") for name in (job.runner.name, "own"))
        github.all_runners |= {ours.id: ours, theirs.id: theirs}
        server.file.write_text(configuration)
        server.started.process.send_signal(signal.SIGHUP)
        until(lambda: list(github.runners.values()) == [theirs], "the stray runner to be removed")


@pytest.mark.parametrize(
    ("tables", "words"),
    [
        ('[scale_sets.h100]\nurl = "https://github.com/acme"', "no login to GitHub"),
        ('[scale_sets."a, b"]\nurl = "https://github.com/acme"', "cannot be a label"),
        ('[scale_sets.h100]\nurl = "acme"', "acme"),
        ('[scale_sets.h100]\nurl = "https://git.example.org/acme"', "is on git.example.org, but 'api' in"),
        ('[scale_sets.h100]\nurl = "https://github.com/acme"\n[runners.h100]\nimage = "cuda"', "in an image"),
        ('[scale_sets.ours]\nurl = "https://github.com/acme"', "names no hardware"),
        ('[scale_sets.h100]\nurl = "https://github.com/a"\n[scale_sets.H100]\nurl = "https://github.com/b"', "case"),
    ],
)
def test_a_mistake_names_its_table(tmp_path, tables, words):
    (file := tmp_path / "server.toml").write_text(tables)
    with pytest.raises(StokerError, match=rf"^\[scale_sets\..*{words}"):
        load_settings(file, None)


def test_failed_starts_back_off_with_one_runner_at_a_time_and_are_forgotten(monkeypatch):
    now = 1000
    monkeypatch.setattr(start_failures, "time", type("Clock", (), {"monotonic": lambda: now}))
    failures, pauses = start_failures.StartFailures(), []
    for _ in range(6):
        queued_at, now = now + 1, now + 2
        pauses.append({failures.add(queued_at, "east") for _ in range(8)})
        assert failures.allowed_starts(8, spare=0) == 0
        now += max(pauses[-1])
        assert (failures.allowed_starts(8, spare=0), failures.allowed_starts(8, spare=1)) == (1, 0)
    assert (pauses, failures.machines_to_avoid) == ([{5}, {10}, {20}, {40}, {80}, {80}], ("east",))

    failures.clear(queued_at - 1)
    assert failures.allowed_starts(8, spare=0) == 1
    now += 600
    assert (failures.allowed_starts(8, spare=0), failures.machines_to_avoid) == (8, ())


LOST = Finished("failure", reason="it was lost", machine_fault=True)


@pytest.mark.parametrize(
    ("known", "expected"),
    [
        ({"outcome": Finished("success"), "result": "failed"}, Finished("failure")),
        ({"outcome": Finished("failure", reason="a step"), "result": "failed"}, Finished("failure", reason="a step")),
        ({"outcome": Finished("success"), "result": "something new"}, Finished("success")),
        ({"outcome": LOST, "result": "succeeded"}, Finished("success")),
        ({"outcome": LOST, "result": "canceled"}, LOST),
        ({"outcome": LOST, "result": "failed", "has_failed": True}, Finished("failure")),
    ],
)
def test_githubs_result_counts_and_the_machine_gives_the_cause(known, expected):
    assert RunnerState(1, None, 1, **known).final_outcome() == expected
