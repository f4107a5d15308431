"""GitHub's real runner, and the light one, take jobs from the stand-in for GitHub and behave alike."""

import json
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest
from support.box import PATIENCE, until
from support.github import Reply
from support.real_runner import RUNNER, needs_real_runner
from support.scale_sets import closed_github, workflow
from support.scale_sets_client import connected
from support.shared import needs_shared

from stoker.github.scale_sets.messages import JobCompleted, JobStarted

pytestmark = needs_shared
both_runners = pytest.mark.parametrize("kind", ["light", pytest.param("real", marks=needs_real_runner)])


class Lab:
    """A scale set with a session, whose runners the test starts by hand."""

    def __init__(self, box, stack):
        self.box, self._stack = box, stack
        self.github = stack.enter_context(closed_github(box))
        self.client = stack.enter_context(connected(self.github))
        self.set_id, self.session = self.client.listen()

    def read(self):
        return self.client.read(self.set_id, self.session)

    def start(self, kind, name="one", **env):
        """Register a runner and start it. The real one finds its libraries only if it is beside the original."""
        source = RUNNER if kind == "real" else self.github.light_runner()
        folder = Path(self._stack.enter_context(tempfile.TemporaryDirectory(prefix="job-", dir=source.parent)))
        subprocess.run(["cp", "-al", source / "bin", source / "externals", folder], check=True)
        env["ACTIONS_RUNNER_INPUT_JITCONFIG"] = self.client.register_runner(self.set_id, name).config
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        command = [folder / "bin/Runner.Listener", "run"]
        process = self._stack.enter_context(subprocess.Popen(command, cwd=folder, env=self.box.env | env, **streams))
        self._stack.callback(process.kill)
        return process


@pytest.fixture
def lab(box):
    with ExitStack() as stack:
        yield Lab(box, stack)


def finish(process, status=0):
    output = process.communicate(timeout=PATIENCE)[0]
    assert process.returncode == status, output
    return output


@both_runners
def test_a_runner_takes_a_job_and_calls_its_hooks(box, lab, kind):
    started = f"""
        mark started $GITHUB_REPOSITORY $GITHUB_JOB $GITHUB_RUN_ID $GITHUB_EVENT_NAME $GITHUB_REF $RUNNER_NAME
        cp "$GITHUB_EVENT_PATH" {box.top}/event.json
        echo COLOUR=red >> "$GITHUB_ENV"
        echo /from/the/hook >> "$GITHUB_PATH"
    """
    hooks = {"STARTED": started, "COMPLETED": "mark completed"}
    env = {f"ACTIONS_RUNNER_HOOK_JOB_{name}": box.write(f"{name}.sh", text) for name, text in hooks.items()}
    script = 'echo "$COLOUR ${PATH%%:*} ${{ matrix.size }} [$ACTIONS_RUNNER_INPUT_JITCONFIG]"; exit 3'
    job = lab.github.queue("gpu", workflow(script, "mark skipped"), run_id=7, matrix={"size": "big"})
    lab.read()
    output = finish(lab.start(kind, **env))
    for line in ("Listening for Jobs", "Running job: test (big)", "Job test (big) completed with result: Failed"):
        assert f"Z: {line}\n" in output
    assert box.marks == ["started acme/kernels test 7 push refs/heads/main one", "completed"]
    event = json.loads((box.top / "event.json").read_text())
    assert event["repository"]["private"] is True and event["commits"] == [event["head_commit"]]
    assert "\nred /from/the/hook big []\n" in f"\n{job.log}"
    assert (job.result, job.times_run, job.runner_name) == ("failed", 1, "one") and not lab.github.runners
    began, ended = lab.read().jobs
    assert (type(began), type(ended)) == (JobStarted, JobCompleted)
    assert (began.runner_name, ended.runner_id, ended.result) == ("one", job.runner.id, "failed")


@both_runners
def test_a_runner_that_is_too_old_gets_no_job(lab, kind):
    lab.github.oldest_version = "9.0.0"
    job = lab.github.queue("gpu", workflow("true"))
    lab.read()
    output = finish(lab.start(kind), status=1)
    assert "Listening for Jobs" in output and "is deprecated and cannot receive messages" in output
    assert job.state == "assigned" and lab.client.remove_runner(lab.client.find_runner("one"))


def test_a_runner_can_take_another_job_than_the_oldest_and_is_not_removed_while_it_has_it(box, lab):
    lab.github.takes_newest = True
    old, new = (lab.github.queue("gpu", workflow("mark began; await never")) for _ in range(2))
    lab.read()
    process = lab.start("light")
    box.marked("began")
    assert (old.state, new.runner_name) == ("assigned", "one")
    assert lab.client.remove_runner(new.runner.id) is False
    assert [runner.name for runner in lab.client.list_runners()] == ["one"]
    lab.github.cancel(new)
    assert "completed with result: Canceled" in finish(process)
    assert new.result == "canceled" and lab.client.remove_runner(new.runner.id) is True
    box.mark("never")


def test_an_idle_runner_ends_when_it_is_deregistered(lab):
    process = lab.start("light")
    until(lambda: lab.github.asked("GET /runner/.*/message"), "the runner's poll")
    assert lab.client.remove_runner(lab.client.find_runner("one")) is True
    assert "not found" in finish(process, status=1)
    assert lab.client.find_runner("one") is None


def test_a_job_outlives_a_runner_that_does_not_acquire_it_but_not_one_that_vanishes_with_it(box, lab):
    job = lab.github.queue("gpu", workflow("mark began; await never"))
    lab.read()
    lab.github.fault("acquirejob$", Reply(503, b""))
    first = lab.start("light")
    until(lambda: len(lab.github.asked("GET /runner/.*/message")) == 2, "the runner's second poll")
    first.kill()
    first.wait()
    with lab.github.changing():
        job.times["offered"] -= lab.github.pickup_seconds
    second = lab.start("light", "two")
    box.marked("began")
    second.kill()
    lab.github.lose(job)
    assert (job.result, job.runner_name, job.times_run) == ("failed", "two", 1)
    assert [runner.name for runner in lab.github.runners.values()] == ["one"]
    box.mark("never")
