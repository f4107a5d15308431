"""AITER's triton-test.yml: a named container with AMD devices, after a step that kills every GPU process."""

import re
import shutil
import signal

import pytest
from reference import standins
from reference.standins import artifact, jobs_of, payload, program, put
from support.box import alive, until
from support.engines import FULL
from support.shared import needs_shared

pytestmark = needs_shared

PYTEST = """
    import time
    print("collected", "tests", flush=True)
    while not Path("/tmp/go").exists():
        time.sleep(0.05)
    nodes = " ".join(sorted(os.listdir("/dev/dri")))
    Path(args[-1].partition("=")[2]).write_text(f'<testsuite><testcase classname="t" name="{nodes}"/></testsuite>')
"""
# It lists what runs in any of the test engine's containers, by the host's process ids, as the real one does.
ROCM_SMI = """#!/bin/sh
[ "$1" = --showpids ] || exit 0
echo 'PID PROCESS NAME'
for container in $({docker} ps -q); do {docker} top $container -o pid,comm | tail -n +2; done
exit 0
"""


@pytest.fixture
def aiter(docker_box):
    box = docker_box
    standins.machine(box, {}, {}, {}, {})
    standins.install(box, "triton-test.yml")
    files = {"/usr/local/bin/pip": program(), "/usr/local/bin/pytest": program(PYTEST)}
    box.engine.image(FULL, "rocm/pytorch:latest", files=files)
    put(box, "bin/rocm-smi", ROCM_SMI.format(docker=shutil.which("docker")), box.top)
    box.command("getent", "case $2 in render) echo render:x:993:;; video) echo video:x:44:;; esac")
    put(box, ".github/scripts/build_triton.sh", program('print(Path("3rdparty/kernels/inner/file").read_text())'))
    kernels = box.remote("rocm/kernels", {"README": ""})
    box.git("submodule", "-q", "add", box.remote("rocm/inner", {"file": "nested submodule"}), "inner", folder=kernels)
    box.commit(folder=kernels)
    box.git("submodule", "-q", "add", kernels, "3rdparty/kernels")
    box.commit()
    return box


def containers(box):
    """Return the workflow's containers. An ordinary user's Stoker has one of its own for `sudo`."""
    return [name for name in box.engine.containers() if not name.startswith("stoker-sudo-")]


def start(box, number):
    event = payload(box, pull_request={"number": number})
    return box.start("run", "--json", "--event", "pull_request", "--payload", event, "--branch", f"change-{number}")


def run_until_pytest(box, number):
    """Start a pull request's run. Return the run and its container, once pytest is waiting in the container."""
    known, run = containers(box), start(box, number)
    until(lambda: "collected tests" in run.text() or run.process.poll() is not None, "pytest to start")
    assert run.process.poll() is None, run.text()
    (container,) = set(containers(box)) - set(known)
    return run, container


def processes(box, container):
    return [int(line.split()[0]) for line in box.engine("top", container, "-o", "pid,comm").splitlines()[1:]]


def finish(box, run, container):
    box.engine("exec", container, "touch", "/tmp/go")
    result = run.finish()
    return result, *jobs_of(box, result)


def check_what_each_step_received(box, result, job):
    assert set(job.outcomes.values()) == {"success"}
    (gpu,) = job.gpus
    calls = [job.call(step) for step in ("Setup-Triton", "Install Pytest", "Triton Tests")]
    assert [call.line for call in calls] == [
        "build_triton.sh",
        "pip install pytest",
        "pytest -v op_tests/triton_tests/ --junitxml=test-reports/triton.xml",
    ]
    for call in calls:
        assert (call.in_container, call.cwd, call.nodes) == (True, "/workspace", ["kfd", gpu])
        assert {44, 993} <= set(call.groups)
        assert "ROCR_VISIBLE_DEVICES" not in call.env
    assert "nested submodule" in job.logs["Setup-Triton"]
    assert "triton_test" in job.logs["Cleanup container"].splitlines()
    assert f'name="{gpu}"' in artifact(box, result, "triton-test-logs")["triton.xml"]


def test_two_pull_requests_at_once(aiter):
    box = aiter
    first, first_container = run_until_pytest(box, 1)
    working = processes(box, first_container)
    second, second_container = run_until_pytest(box, 2)
    assert all(map(alive, working))
    runs = finish(box, second, second_container), finish(box, first, first_container)
    for result, job in runs:
        check_what_each_step_received(box, result, job)

    two, one = (job for _, job in runs)
    log = two.logs["Clean up Rocm processes"]
    assert set(working) <= set(map(int, re.findall(r"^(\d+) ", log, re.M)))
    assert all(f"({pid}): No such process" in log for pid in working)  # its `sudo kill` ran, inside the sandbox
    assert one.gpus != two.gpus
    assert (containers(box), box.leftovers()) == ([], [])


def test_ending_other_runs_does_not_disturb_a_run(aiter):
    box = aiter
    kept, kept_container = run_until_pytest(box, 1)
    working = processes(box, kept_container)

    cancelled, _ = run_until_pytest(box, 2)
    (run,) = [run for run in box.stoker("runs", "--json").json["runs"] if run["ref"] == "refs/pull/2/merge"]
    box.stoker("cancel", run["id"])
    assert cancelled.finish(1).jobs == {"triton": "cancelled"}
    assert containers(box) == [kept_container]

    killed, _ = run_until_pytest(box, 3)
    killed.process.send_signal(signal.SIGKILL)
    until(lambda: containers(box) == [kept_container], "the killed run's container to go")

    assert all(map(alive, working))
    result, job = finish(box, kept, kept_container)
    assert job.gpus[0] in artifact(box, result, "triton-test-logs")["triton.xml"]
    assert containers(box) == []
