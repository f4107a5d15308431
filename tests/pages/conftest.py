"""A served project with history: real runs on a stand-in machine with four GPUs, and simulated results."""

import random
import time

import pytest
from support import hosts
from support.box import Box
from support.server import NAME, RUNNERS, Server

from stoker.results.model import JobObservation, Measurement, ParsedReport

CI = r"""
name: CI
on: [push, pull_request]
jobs:
  lint:
    runs-on: ubuntu-latest
    steps:
      - run: echo "::warning file=kernels/softmax.cu,line=41::'scale' is set but never used"
  build:
    runs-on: ubuntu-latest
    steps:
      - run: echo wheel > kernels.whl
      - {uses: actions/upload-artifact@v4, with: {name: wheel, path: kernels.whl}}
  test:
    needs: [lint, build]
    runs-on: gfx90a
    strategy:
      fail-fast: false
      matrix: {rocm: ["6.4", "7.0"], suite: [gemm, attention]}
    steps:
      - uses: actions/checkout@v4
      - name: Test
        run: sh test.sh ${{ matrix.rocm }} ${{ matrix.suite }}
  publish:
    needs: test
    runs-on: ubuntu-latest
    steps: [run: "true"]
"""
TEST = r"""
printf '::group::Environment\nROCm %s\n::endgroup::\n' $1
for size in 128 512 2048; do
    printf 'test_%s.py::test_forward[%s] \033[32mPASSED\033[0m\n' $2 $size
    echo $((size / 22)) > busy; mv busy $STOKER_BUSY/$STOKER_GPUS/device/gpu_busy_percent; sleep 0.1
done
printf '| Suite | Sizes |\n|---|---|\n| %s | 3 |\n' $2 >> $GITHUB_STEP_SUMMARY
[ "$1 $2" = "7.0 attention" ] && [ -e fused ] && failure='<failure message="largest error 0.31 exceeds 0.001"/>'
echo "<testsuite name='t'><testcase classname='test_$2' name='test_backward'>$failure</testcase></testsuite>" > t.xml
[ -z "$failure" ] || { printf 'test_%s.py::test_backward \033[31mFAILED\033[0m largest error 0.31\n' $2; exit 1; }
"""
LIVE = """
name: Tune
run-name: Tuning, take ${{ github.run_attempt }}
on:
  workflow_dispatch:
    inputs:
      script: {required: true, description: What to run}
      size: {type: number, default: 4}
      fast: {type: boolean, default: true}
      arch: {type: choice, options: [gfx90a, gfx942]}
"""
LIVE_STEPS = """
- run: ${{ inputs.script }}
  env: {INPUTS: '${{ toJSON(inputs) }}'}
- if: always() && env.FINALLY
  run: eval "$FINALLY"
"""


def _simulate(store):
    """Store simulated results: one of six machines is bad, one test is flaky, and one benchmark slows down."""
    rng, tests = random.Random(3), [f"test_ops.py::test_{name}" for name in "gemm scan sort reduce".split()]
    for number in range(480):
        commit, machine = number // 4, rng.randrange(6)
        rates = [0.35, 0.08, 0.3, 0] if machine == 4 else [0, 0.08, 0, 0]
        failures = {index: "wrong sum" for index, rate in enumerate(rates) if rng.random() < rate}
        observation = JobObservation(
            project=NAME, source=str(number), time=time.time() - (500 - number) * 3600, job="nightly"
        )
        observation.commit, observation.branch = f"{random.Random(commit).getrandbits(160):040x}", "main"
        observation.machine, observation.hardware, observation.conclusion = (
            f"rig-{machine}",
            "mi210",
            "failure" if failures else "success",
        )
        times = {"gemm 4096": 8 * (1.12 if commit >= 80 else 1), "softmax 8192": 0.7}
        measured = [Measurement(name, ms * rng.gauss(1, 0.01), "ms", "lower") for name, ms in times.items()]
        report = ParsedReport(digest="1", tests=tests, seconds=[0.1] * 4, failures=failures, holds_tests=True)
        report.measurements = measured
        store.results.add(observation, [report])


@pytest.fixture(scope="session")
def lab(tmp_path_factory, preloaded):
    """The server. Its attributes `passed` and `failed` are runs of the workflow CI."""
    box = Box(tmp_path_factory.mktemp("lab"), preloaded)
    hosts.amd_host(box.host, 4)
    for gpu in range(4):
        hosts.telemetry(box.host, gpu)
    box.workflow(CI, "ci.yml")
    box.write("test.sh", TEST)
    box.steps(LIVE_STEPS, head=LIVE, name="tune.yml")
    box.commit()
    runners = f"{RUNNERS}[runners.gfx90a]\ngpus = 1\n[health]\nsample_interval = 0.05\n"
    server = Server(box, runners=runners, server='inherit = ["STOKER_BUSY"]')
    server.env["STOKER_BUSY"] = str(box.host / "sys/class/drm")
    try:
        with server:
            with server.store() as store, store.database.transaction():
                _simulate(store)
            server.passed = server.wait(*server.push("Tile the GEMM for 64 KiB of LDS"))
            box.write("fused")
            server.wait(*server.push("Fuse softmax into the attention kernel"))
            server.wait(*server.push("Document the fused kernel"))
            server.failed = server.wait(*server.push("Unroll the inner loop of the scan\n\nAs Ünal measured."))
            server.writer = server.token()
            yield server
    finally:
        box.close()


@pytest.fixture
def start(lab):
    """A function that runs a script in a job, and returns the run's id and the job's. It may set $FINALLY."""

    def dispatch(script):
        body = {"workflow": "tune.yml", "inputs": {"script": script}}
        run = lab.http.post("/api/v1/dispatches", json=body, headers=lab.writer).raise_for_status().json()
        return run["id"], run["jobs"][0]["job_id"]

    lab.box.clear_marks()
    yield dispatch
    lab.cancel_all()
