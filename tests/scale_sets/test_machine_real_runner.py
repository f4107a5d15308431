"""GitHub's real runner under the supervisor. Each job costs seconds, so each test checks many things."""

import json
import os
import shutil
import sys

import msgspec
import pytest
from support import hosts
from support.box import until
from support.engines import SMALL, marking
from support.networks import entered
from support.real_runner import RUNNER, needs_real_runner, skip_pulls
from support.runner_fleet import only_in_full, runner_fleet
from support.scale_sets import workflow
from support.scale_sets_jobs import pull_request_event
from support.users import USER, as_user

from stoker.protocol import events
from stoker.results.model import ParsedReport

pytestmark = needs_real_runner
SECRET = "only-the-runner-knows-this"
REPORT = f"""<testsuite><testcase name="passes"/>
<testcase name="fails"><failure message="assert 1 == 2"/></testcase>
<testcase name="leaks"><failure message="wrong key {SECRET}"/></testcase></testsuite>"""


def document(*steps, **keys):
    whole = json.loads(workflow(*steps))
    whole["jobs"]["test"] |= keys
    return json.dumps(whole)


def changes_in(folder):
    return {path: path.lstat().st_mtime_ns for path in (folder, *folder.glob("*"), *folder.glob("bin/*"))}


def test_a_job_gets_what_stokers_own_jobs_get_and_is_recorded_like_them(box):
    hosts.amd_host(box.host, 2)
    box.write("report.xml", REPORT, box.top)
    packages = "$RUNNER_TEMP/env/lib/python3.11/site-packages"
    steps = [
        {
            "name": "look",
            "run": 'mark "$STOKER_GPUS|$TEAM|$PIP_CACHE_DIR|$HF_HUB_CACHE|$ACTIONS_RUNNER_INPUT_JITCONFIG"',
        },
        {"name": "never", "if": "false", "run": "mark never"},
        {"name": "excused", "run": ": >> ../../../bin/Sdk.dll", "continue-on-error": True},
        {
            "name": "install",
            "run": f"""
                mkdir -p $PIP_CACHE_DIR; echo kept > $PIP_CACHE_DIR/wheel
                setsid sleep 300 >/dev/null 2>&1 & remember $!
                mkdir -p $RUNNER_TEMP/env/bin {packages}/torch-2.9.dist-info
                ln -s {sys.executable} $RUNNER_TEMP/env/bin/python
                echo 'version = 3.11.1' > $RUNNER_TEMP/env/pyvenv.cfg; echo $RUNNER_TEMP/env/bin >> $GITHUB_PATH
                mark installed; await fault""",
        },
        {"name": "test", "run": f"cp {box.top}/report.xml .; sed 's/^/E /' report.xml; exit 3"},
    ]
    before = changes_in(RUNNER)
    box.env["ACTIONS_RUNNER_PRINT_LOG_TO_STDOUT"] = "1"  # as in GitHub's image
    with runner_fleet(box, 'keep_workspace = true\nenv = {TEAM = "kernels"}') as fleet:
        as_user(box)
        runner = fleet.start(runner=str(RUNNER))
        runner.give(document(*steps, env={"HF_HOME": "/mine"}), matrix={"size": 8}, secrets={"KEY": SECRET})
        box.marked("installed")
        (gpu,) = runner.wait_for(events.Started).gpus
        holders = [gpu["holder"] for gpu in box.stoker("gpus", "--json").json["gpus"] if gpu["state"] == "leased"]
        assert "acme/" in json.dumps(holders)
        assert "test (8)" in json.dumps(holders)
        hosts.ras(box.host, 0, uncorrectable=1)
        box.mark("fault")
        assert runner.finish() == events.Finished("failure", reason="the step 'test' failed")

    (scope,) = box.store.glob("warm-caches/served-*")
    assert box.marks[0] == f"{gpu}|kernels|{scope}/own/pip||"
    assert (scope / "own/pip/wheel").read_text() == "kept\n"
    (received,) = runner.events(events.GitHubJobReceived)
    job = received.job
    assert (job.name, job.matrix, job.check_run_id, job.branch) == ("test (8)", {"size": 8}, runner.job.id, "main")
    assert (job.repository, job.file, job.origin, received.refusal) == (
        fleet.github.name,
        runner.job.file,
        "served",
        "",
    )

    ends = {end.name: end for end in runner.events(events.StepFinished)}
    assert [(name, end.outcome, end.conclusion) for name, end in ends.items()][2:-2] == [
        ("look", "success", "success"),
        ("never", "skipped", "skipped"),
        ("excused", "failure", "success"),
        ("install", "success", "success"),
        ("test", "failure", "failure"),
    ]
    assert "Current runner version" in runner.log(ends["Set up job"].step)
    assert runner.log(ends["test"].step).endswith("</testsuite>\n##[error]Process completed with exit code 3.\n")
    assert "INFO" not in runner.log(0)
    assert "Sdk.dll: " in runner.log(ends["excused"].step)
    assert changes_in(RUNNER) == before

    (report,) = msgspec.msgpack.decode(runner.wait_for(events.ReportChunk).data, type=list[ParsedReport])
    assert {report.tests[test]: text for test, text in report.failures.items()} == {
        "fails": "assert 1 == 2",
        "leaks": "",
    }
    environment = runner.wait_for(events.EnvironmentRecorded).environment
    assert environment.stopped_in_step == ends["test"].step
    assert {"torch": "2.9"} in [inventory.versions for inventory in environment.inventories]

    assert runner.job.result == "failed"
    for words in (f"Stoker: {gpu} on ", f"Health check before the job: {gpu} ", f"{gpu} had a hardware fault"):
        assert words in runner.job.log
    (kept,) = box.store.glob("work/kept/*/*")
    assert [path.name for path in kept.iterdir()] == ["report.xml"]
    assert box.leftovers() == [box.store / "work/kept"]
    assert not list(box.store.rglob(".credentials*"))
    assert SECRET not in fleet.output.read_text() + runner.log()


@pytest.mark.parametrize("secrets", [{}, {"HIDES_THE_EVENT": "pull_request"}], ids=["at its set-up", "at its hook"])
def test_nothing_of_a_forks_job_runs_and_github_is_told_why(secrets, box):
    hosts.amd_host(box.host, 1)
    box.command("docker", 'mark "docker $*"')
    script = box.write("planted.sh", "mark planted", box.top)
    box.write("planted/bash", "#!/bin/sh\nmark planted", box.top).chmod(0o755)
    early = {"using": "node20", "main": "a.js", "pre": "a.js", "pre-if": "always()"}
    box.remote("acme/early", {"action.yml": json.dumps({"runs": early}), "a.js": ""})
    box.remote("acme/built", {"action.yml": "runs: {using: docker, image: Dockerfile}", "Dockerfile": "FROM scratch"})
    steps = [{"run": "mark step", "if": condition} for condition in ("always()", "cancelled()", "!success()", "true")]
    steps += ({"uses": f"acme/{name}@main", "if": "always()"} for name in ("early", "built"))
    env = {"BASH_ENV": str(script), "ENV": str(script), "PATH": f"{box.top}/planted:{box.env['PATH']}"}
    env |= {"GITHUB_EVENT_NAME": "push", "ACTIONS_RUNNER_HOOK_JOB_STARTED": str(script)}
    keys = {"env": env, "defaults": {"run": {"shell": f"sh {script} {{0}}"}}, "services": {"db": {"image": SMALL}}}
    with runner_fleet(box) as fleet:
        event = pull_request_event(fleet.github.name, "stranger/fork", private=False)
        runner = fleet.start(runner=str(RUNNER))
        runner.give(
            document(*steps, **keys),
            event_name="pull_request",
            event=event,
            private=False,
            ref="refs/pull/1/merge",
            secrets=secrets,
        )
        finished = runner.finish()
    received = runner.wait_for(events.GitHubJobReceived)
    assert (received.job.origin, received.job.branch, received.job.pull_request) == ("fork", "stranger:topic", 1)
    assert "it comes from a fork" in received.refusal
    assert finished == events.Finished("failure", reason=received.refusal)
    assert box.marks == []
    assert any("/action/" in request.path for request in fleet.github.requests) == bool(secrets)
    assert runner.job.result == "failed"
    assert "it comes from a fork" in json.dumps(runner.job.report)
    assert not runner.events(events.StepStarted)
    assert not box.leftovers()


def test_the_runner_stays_stopped_if_its_hook_dies_and_the_job_is_cancelled(box):
    """The runner finds the hook's `bash` on its own PATH. This one lets the hook's first command run, and then dies."""
    hosts.amd_host(box.host, 1)
    first_command = (
        'for last; do :; done; case $last in */started.sh) eval "$(sed -n 2p "$last")"; mark hook; kill -9 $$; esac'
    )
    box.command("bash", f'{first_command}\nexec {shutil.which("bash")} "$@"')
    with runner_fleet(box) as fleet:
        runner = fleet.start(runner=str(RUNNER)).give(workflow({"run": "mark step", "if": "always()"}))
        box.marked("hook")
        fleet.github.cancel(runner.job)
        until(lambda: runner.job.result or not runner.job.must_cancel, "the runner to hear of the cancellation")
        finished = runner.finish()
    assert box.marks == ["hook"]
    assert (finished.conclusion, finished.machine_fault) == ("failure", True)
    assert "job-started hook" in finished.reason


def test_containers_get_the_leased_gpu_and_the_caches_and_leave_nothing(docker_box):
    box = docker_box
    hosts.amd_host(box.host, 2)
    skip_pulls(box)
    options = "--device /dev/kfd --device /dev/dri"
    container = {"image": SMALL, "volumes": marking(box), "options": options}
    services = {"db": {"image": box.engine.image(SMALL, "stoker-test/sleeper", 'CMD ["sleep", "300"]')}}
    steps = [
        "mark $(ls /dev/dri) $PIP_CACHE_DIR; echo kept > $PIP_CACHE_DIR/wheel; echo shared > file",
        {"uses": f"docker://{SMALL}", "with": {"args": 'sh -c "echo action sees $(cat file) and [$PIP_CACHE_DIR]"'}},
        f"test $(stat -c %u /__w/_actions) = {USER}",  # Docker would have made it as root, and Podman not at all
        "mkdir -m 700 closed; echo '<testsuite><testcase name=\"passes\"/></testsuite>' > closed/report.xml",
    ]
    with entered(box.engine.network_namespace), runner_fleet(box) as fleet:
        as_user(box)
        runner = fleet.start(runner=str(RUNNER)).give(document(*steps, container=container, services=services))
        assert runner.finish() == events.Finished("success"), runner.log()
    (seen,) = box.marks
    assert (seen.count("renderD"), seen.split()[-1]) == (1, "/__c/user-0/pip")
    assert [path.read_text() for path in box.store.glob("warm-caches/*/user-0/pip/wheel")] == ["kept\n"]
    assert "action sees shared and []" in runner.job.log
    assert runner.events(events.ReportChunk)
    inventories = runner.wait_for(events.EnvironmentRecorded).environment.inventories
    assert any(f"{SMALL}:latest" in inventory.versions for inventory in inventories)
    assert (box.leftovers(), box.engine.containers(), box.engine.networks()) == ([], [], [])


def test_a_job_has_sudo_and_github_hears_when_it_is_cancelled(box):
    hosts.amd_host(box.host, 1)
    planted = f"/opt/planted-{os.urandom(4).hex()}"
    script = f"""
        mkdir {planted}; sudo touch {planted}/file; mkdir $PIP_CACHE_DIR; touch $PIP_CACHE_DIR/wheel
        mark running; exec sleep 300"""
    with runner_fleet(box) as fleet:
        runner = fleet.start(runner=str(RUNNER)).give(workflow(script, {"run": "mark later", "if": "always()"}))
        box.marked("running")
        runner.cancel()
        assert runner.finish() == events.Finished("cancelled", reason="the test says so")
    assert runner.job.result, "GitHub has heard"
    assert "The runner has received a shutdown signal" in runner.job.log
    assert "throwaway root" in runner.log(0)
    assert not os.path.exists(planted)
    assert list(box.store.glob("warm-caches/*/own/pip/wheel"))
    assert (box.marks, box.leftovers()) == (["running"], [])


def failed_step(runner):
    (failed,) = (end for end in runner.events(events.StepFinished) if end.conclusion == "failure")
    return failed


def test_a_job_that_never_reaches_its_hook_is_recorded(box):
    hosts.amd_host(box.host, 1)
    with runner_fleet(box) as fleet:
        runner = fleet.start(runner=str(RUNNER)).give(document("true", env={"BAD": "${{ fromJSON('{') }}"}))
        assert runner.finish() == events.Finished("failure", reason="GitHub's runner could not set the job up")
    job = runner.wait_for(events.GitHubJobReceived).job
    assert (job.repository, job.key, job.branch, job.origin) == (fleet.github.name, "test", "main", "served")
    assert failed_step(runner).name == "Set up job"
    assert "The template is not valid" in runner.log(failed_step(runner).step)


@only_in_full
def test_a_runner_that_dies_in_a_step_is_the_machines_fault(box):
    hosts.amd_host(box.host, 1)
    with runner_fleet(box) as fleet:
        runner = fleet.start(runner=str(RUNNER)).give(workflow({"name": "crash", "run": "kill -9 $PPID"}))
        finished = runner.finish()
    assert (finished.reason, finished.machine_fault) == ("GitHub's runner died in the middle of its job", True)
    assert failed_step(runner).name == "crash"
