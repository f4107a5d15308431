"""A runner's life on its machine, with the light stand-in for GitHub's runner."""

import hashlib
import io
import os
import signal
import tarfile
from pathlib import Path

import pytest
from support import hosts
from support.box import alive, parent_of, until
from support.runner_fleet import only_in_full, runner_fleet
from support.scale_sets import workflow
from support.scale_sets_jobs import pull_request_event

from stoker.gpu.inventory import cpu_architecture
from stoker.processes.reaping import read_proc_file
from stoker.protocol import events, wire

PASSED = events.Finished("success")
CANCELLED = events.Finished("cancelled", reason="the test says so")


@pytest.fixture
def fleet(box):
    hosts.amd_host(box.host, 4)
    more = 'keep = ["~/kept"]\n'
    more += '[runners.open]\ngpus = 1\nsandbox = false\n[runners.imaged]\ngpus = 1\nimage = "ubuntu"\n'
    with runner_fleet(box, more) as fleet:
        yield fleet
        until(lambda: not box.leftovers(), "the machine to be clean")
    assert not list(box.store.rglob(".credentials*"))


def scripted(box, name, script):
    """Return a folder whose listener is a shell script."""
    box.write(f"{name}/bin/Runner.Listener", f"#!/bin/sh\n{script}\n", box.top).chmod(0o755)
    return str(box.top / name)


def failure_of(runner):
    finished = runner.finish()
    assert (finished.conclusion, finished.machine_fault) == ("failure", True), finished
    return finished.reason


def test_a_runner_is_registered_last_and_ends_at_once_without_a_job(fleet):
    unwanted, unanswered, idle = fleet.start(config=""), fleet.start(config=None), fleet.start("open")
    assert unwanted.finish() == events.Finished("cancelled")
    kinds = [type(event) for event in unwanted.events((events.HealthChecked, events.Started, wire.Call))]
    assert kinds == [events.HealthChecked, events.Started, wire.Call]
    unanswered.wait_for(wire.Call)
    idle.wait_for(events.RunnerListening)
    assert list(fleet.box.store.rglob(".credentials*"))
    for folder in Path("/proc").glob("[0-9]*"):
        assert idle.config.encode() not in read_proc_file(folder.name, "cmdline")
    for runner in (unanswered, idle):
        runner.cancel()
        assert runner.finish() == CANCELLED
        assert not runner.events(events.RunnerFailed)


def test_a_runner_that_cannot_start_says_why(fleet):
    box = fleet.box
    fleet.github.oldest_version = "3.0.0"
    too_old = fleet.start()
    leak = 'mark start; echo "bad: $ACTIONS_RUNNER_INPUT_JITCONFIG"; echo details > _diag/Runner_1.log'
    retrying = fleet.start(runner=scripted(box, "retrying", f"{leak}; [ -e again ] && exit 5; touch again; exit 2"))
    missing, imaged = fleet.start(runner="~/nowhere"), fleet.start("imaged")

    assert "is too old" in failure_of(too_old)
    assert "is deprecated and cannot receive messages" in failure_of(too_old)
    assert too_old.events(events.RunnerFailed) == [events.RunnerFailed()]
    assert failure_of(retrying).endswith("it exited with status 5, and last said: bad: ***")
    assert retrying.events(events.RunnerFailed) == [events.RunnerFailed()]
    assert (box.marks, retrying.log(0).split()[-1]) == (["start", "start"], "details")
    assert retrying.config[:40] not in retrying.log()
    assert "~/nowhere, which on this machine holds no bin/Runner.Listener" in failure_of(missing)
    assert "has an 'image'" in failure_of(imaged)
    assert not missing.events(events.Started) + imaged.events(events.Started)


def test_a_runner_that_only_calls_the_hooks_and_exits_is_understood(fleet):
    def start(name, status=0, step="true", event="push"):
        script = f"""
            echo Listening for Jobs; echo '{{"repository": {{"private": false}}}}' > event.json
            export GITHUB_REPOSITORY=acme/kernels GITHUB_EVENT_NAME={event} GITHUB_REF=refs/heads/main
            export GITHUB_EVENT_PATH=$PWD/event.json
            $ACTIONS_RUNNER_HOOK_JOB_STARTED; mark {name}; {step}; $ACTIONS_RUNNER_HOOK_JOB_COMPLETED; exit {status}"""
        return fleet.start(runner=scripted(fleet.box, name, script))

    runners = [start(f"exits-{status}", status) for status in (0, 100, 102, 103)]
    crashed, forks = start("crashed", 2), start("forks", event="pull_request")
    assert [runner.finish().conclusion for runner in runners] == ["success", "success", "failure", "cancelled"]
    assert not any(runner.finish().machine_fault for runner in runners)
    assert "did not finish its job: it exited with status 2" in failure_of(crashed)
    assert "it comes from a fork" in forks.finish().reason
    assert sorted(fleet.box.marks) == ["crashed", "exits-0", "exits-100", "exits-102", "exits-103"]

    faulty = start("faulty", step="await fault")
    fleet.box.marked("faulty")
    for gpu in range(4):
        hosts.ras(fleet.box.host, gpu, uncorrectable=1)
    fleet.box.mark("fault")
    assert faulty.finish().conclusion == "failure"


def test_a_runner_whose_job_github_takes_back_has_not_failed(fleet):
    updating = "[ -e updated ] || { touch updated update.finished; exit 4; }"
    waiting = fleet.start(runner=scripted(fleet.box, "waiting", f"{updating}; echo Listening for Jobs"))
    offered = fleet.start(runner=scripted(fleet.box, "offered", "echo Listening for Jobs; echo Running job: test"))
    mute = fleet.start(runner=scripted(fleet.box, "mute", "true"))
    assert (waiting.finish().conclusion, offered.finish().conclusion) == ("cancelled", "cancelled")
    assert "ended without a job: it exited with status 0" in failure_of(mute)


def test_a_job_is_cancelled_times_out_or_loses_its_runner(fleet):
    cancelled = fleet.start().give(workflow("mark one; await never"))
    late = fleet.start(spec={"timeout": 2}).give(workflow("await never"))
    lost = fleet.start().give(workflow("kill -9 $PPID"))
    fleet.box.marked("one")
    cancelled.cancel()
    assert cancelled.finish() == CANCELLED
    assert cancelled.job.result, "GitHub has heard"
    assert [(end.name, end.conclusion) for end in cancelled.events(events.StepFinished)] == [("test", "cancelled")]
    assert late.finish().timed_out
    assert "did not finish its job: it was killed by signal 9" in failure_of(lost)


def test_caches_go_by_repository_and_trust(fleet):
    box, name = fleet.box, fleet.github.name
    places = "~/kept/* $STORE/warm-caches/*/own/pip/* $STORE/tools/* $RUNNER_TOOL_CACHE/*"
    look = f'mark "$GITHUB_EVENT_NAME:" $(cat {places} || :)'
    fill = 'if [ "$PIP_CACHE_DIR" ]; then mkdir -p $PIP_CACHE_DIR; echo wheel > $PIP_CACHE_DIR/a; fi'
    install = "mkdir -p $RUNNER_TOOL_CACHE; echo package > $RUNNER_TOOL_CACHE/a"
    job = workflow(f"STORE={box.store}; {look}; {fill}; {install}")
    box.write("kept/data", "kept\n", box.home)
    box.write("tools/node", "of Stoker's own jobs", box.store)
    assert fleet.start().give(job).finish() == PASSED
    forks = {"event": pull_request_event(name, "stranger/fork", private=False), "private": False}
    admitted = [
        fleet.start(forks=True).give(job, event_name="pull_request", ref="refs/pull/1/merge", **forks),
        fleet.start(forks="own-workflows").give(job, event_name="pull_request_target", **forks),
    ]
    refused = fleet.start("open").give(job, event_name="pull_request_target", **forks)
    assert [runner.finish() for runner in admitted] == [PASSED, PASSED]
    assert refused.finish() == events.Finished("failure", reason=refused.wait_for(events.GitHubJobReceived).refusal)
    assert fleet.start().give(job, event_name="schedule", repository=name.upper()).finish() == PASSED
    assert fleet.start().give(job, event_name="release", repository=f"{fleet.github.owner}/other").finish() == PASSED
    expected = ["pull_request:", "pull_request_target:", "push: kept", "release: kept", "schedule: kept wheel"]
    assert sorted(box.marks) == expected


def test_the_caches_are_trimmed_after_the_job(fleet):
    job = workflow("mkdir $PIP_CACHE_DIR; head -c 2000000 /dev/zero > $PIP_CACHE_DIR/big; sleep 1")
    assert fleet.start(spec={"warm_caches": {"size_gb": 0.001}}).give(job).finish() == PASSED
    assert not list(fleet.box.store.glob("warm-caches/*/own/pip/big"))


def downloading(fleet, label="gpu", **changes):
    release, host = fleet.github.release, fleet.github.runner_host
    build = {"cpu": cpu_architecture(), "version": release.version, "sha256": release.sha256}
    build["url"] = f"{host}/releases/v{release.version}/runner.tar.gz"
    return fleet.start(label, runner="", spec={"downloads": [build | changes]})


def test_a_release_is_downloaded_once_and_no_job_changes_it_for_the_next(fleet):
    github, releases = fleet.github, fleet.box.store / "github-runners"

    def downloads():
        return sum(request.path.startswith("/releases/") for request in github.requests)

    spoil = workflow("test ! -e ../../../externals/planted; touch ../../../externals/planted || mark refused")
    runners = [downloading(fleet).give(spoil) for _ in range(2)]
    assert [runner.finish() for runner in runners] == [PASSED, PASSED]
    assert (downloads(), fleet.box.marks) == (1, ["refused", "refused"])
    waits = (runner.events((events.Waiting, events.MachineIdentified))[0] for runner in runners)
    assert events.Waiting(f"the download of GitHub's runner {github.release.version}") in waits

    for count in (1, 2):  # without a sandbox the job succeeds in changing its copy, which is then replaced
        assert downloading(fleet, "open").give(spoil).finish() == PASSED
        assert (downloads(), len(list(releases.glob("*/files")))) == (count, 1)

    (old,) = releases.glob("*/lock")
    os.utime(old, (0, 0))
    github.publish("2.331.0")
    assert downloading(fleet).give(workflow("true")).finish() == PASSED
    assert [path.name[:16] for path in releases.glob("[!.]*")] == [github.release.sha256[:16]]


def test_a_bad_download_is_refused_before_a_gpu_is_leased(fleet):
    def refusal(**changes):
        runner = downloading(fleet, **changes)
        reason = failure_of(runner)
        assert not runner.events(events.MachineIdentified)
        return reason

    assert f"not the published {'0' * 64}" in refusal(sha256="0" * 64)
    assert "answers 404" in refusal(url=f"{fleet.github.runner_host}/releases/v0/runner.tar.gz")
    assert "offers no runner for this machine's" in refusal(cpu="other")
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w:gz") as archive:
        archive.addfile(tarfile.TarInfo("../../outside"))
    fleet.github.release.tarball = packed.getvalue()
    assert "which leads outside" in refusal(sha256=hashlib.sha256(packed.getvalue()).hexdigest())
    assert not list(fleet.box.store.glob("github-runners/[!.]*"))


def test_a_killed_supervisor_leaves_no_runner_and_no_credentials(fleet):
    runner = fleet.start("open").give(workflow("remember $PPID $$; mark running; await never"))
    fleet.box.marked("running")
    os.kill(parent_of(parent_of(fleet.box.remembered[0])), signal.SIGKILL)
    assert runner.wait_for(events.Released).loss


def test_a_job_and_its_events_outlast_the_agents_patience(fleet):
    box, fleet.patience = fleet.box, 2
    runner = fleet.start().give(workflow("remember $$; mark running; await away; sleep 3"))
    box.marked("running")
    agent = parent_of(parent_of(parent_of(parent_of(box.remembered[0]))))
    fleet.process.kill()
    box.mark("away")
    fleet.github.wait(runner.job)
    until(lambda: not box.leftovers(), "the job to be cleaned up")
    assert runner.job.result == "succeeded"
    assert (alive(agent), Path(f"/proc/{agent}/comm").read_text()) == (True, "stoker-agent\n")
    os.kill(agent, signal.SIGTERM)
    until(lambda: not alive(agent), "the agent to end")


@only_in_full
def test_a_runner_that_the_service_forgets_gives_its_gpu_back(fleet):
    idle, unanswered = fleet.start(idle_seconds=1), fleet.start(config=None)
    mute = fleet.start(idle_seconds=1, runner=scripted(fleet.box, "mute", "echo trying; exec sleep 300"))
    assert idle.finish() == events.Finished("cancelled", reason="it had no job after 32 seconds")
    assert failure_of(mute) == "GitHub's runner did not connect to GitHub, and last said: trying"
    assert unanswered.finish().reason == "the service did not register the runner within 60 seconds"


@only_in_full
def test_a_pod_finishes_its_job_without_the_service_and_then_ends(kubernetes, kubernetes_pool):
    box = kubernetes_pool.box
    with runner_fleet(box, f'pool = "lab"\n{kubernetes_pool.table}\npatience = 3\n', cluster=kubernetes) as fleet:
        runner = fleet.start().give(workflow("mark running; await away; sleep 15"))
        box.marked("running")
        fleet.process.kill()
        box.mark("away")
        fleet.github.wait(runner.job)
    assert runner.job.result == "succeeded"
    until(lambda: kubernetes.pods("Succeeded"), "the pod to end")
