"""Tests the rules that read scripts, with many forms of each fault and with harmless look-alikes."""

import subprocess

import pytest
from support.review import flow, job, review

from stoker.config.settings import RunnerConfig, Settings

LOSES_STATUS = [
    "pytest || true",
    "pytest tests/ ||:",
    "python3 -m pytest -x \\\n  tests \\\n  || echo 'tests failed'",
    "pytest || exit 0",
    "pytest ||\n  /bin/true",
    "pytest || { echo failed; cat /dev/null; }",
    "cd . && CUDA_VISIBLE_DEVICES=0 timeout 60 pytest && echo ok || true",
    "(pytest; echo done) || true",
    "pytest 2>&1 | tee test.log",
    "set +e\npytest\necho done",
    "set +e\npytest\necho status $?",
    "set +o errexit\npytest\nexit 0",
    "set +e\nfor t in a b; do\n  pytest $t\ndone",
    "for t in a b; do pytest $t || true; done",
    "pytest && echo passed\necho done",
    "pytest &\nwait",
    "if ! pytest; then\n  echo '::warning::failed'\nfi",
    'bash -c "pytest; echo done"',
    "bash -ec 'cd . && pytest || true'",
    "bash <<EOF\npytest\necho done\nEOF",
    "out=$(pytest) || true",
    "case x in\n  x) pytest || true ;;\nesac",
    "go() {\n  pytest || true\n}\ngo",
]
KEEPS_STATUS = [
    "pytest",
    "pytest\necho done",
    "pytest || exit 1",
    "pytest || { echo failed; exit 1; }",
    "pytest || pytest --last-failed",
    "pytest || [ $? -eq 5 ]",
    "pytest || status=$?\necho done\nexit $status",
    "pytest || touch failed\ntest ! -e failed",
    "set -o pipefail\npytest | tee log",
    "set -euxo pipefail\npytest |& tee log",
    "pytest | tee log\nexit ${PIPESTATUS[0]}",
    "pytest | grep passed",
    "set +e\npytest\nrc=$?\necho done\nexit $rc",
    "set +e\npytest\nif [ $? -ne 0 ]; then exit 1; fi",
    "set +e\nls\nset -e\npytest\necho done",
    "set +e\nls\npytest",
    "set +e\nfor t in a b; do pytest $t || bad=1; done\nexit $bad",
    "echo start && pytest\necho done",
    "pytest && echo passed",
    "pytest &\nwait $!",
    "if ! pytest; then echo failed; exit 1; fi",
    "if pytest; then echo ok; else exit 1; fi\necho done",
    "bash -c 'cd . && pytest'\necho done",
    "bash -e <<EOF\npytest\necho done\nEOF",
    "rm -r missing || true\npytest # || true",
    "echo 'pytest || true'\npytest -k 'a || true'",
    "cat <<EOF\npytest || true\nEOF\npytest",
]


def ignored_failures(*steps, **keys):
    return review(flow(a=job(*steps, **keys)), "test-failure-ignored")


@pytest.mark.parametrize("script", LOSES_STATUS + KEEPS_STATUS)
def test_a_lost_status_is_found_exactly_where_bash_loses_it(script, tmp_path):
    for name in ("pytest", "python3"):
        (tmp_path / name).write_text('#!/bin/sh\n: > ran\n[ "$1" = b ]\n')
        (tmp_path / name).chmod(0o755)
    env = {"PATH": f"{tmp_path}:/usr/bin:/bin"}
    status = subprocess.run(["bash", "-ec", script], cwd=tmp_path, env=env, capture_output=True).returncode
    assert (tmp_path / "ran").exists()
    assert bool(ignored_failures(script)) == (status == 0) == (script in LOSES_STATUS)


@pytest.mark.parametrize(
    "command",
    [
        "docker exec -w /work box pytest -v",
        'docker run --rm image bash -c "pip install . && pytest"',
        "uv run --with pytest pytest",
        "srun --gres=gpu:1 python -m unittest discover",
        "$PYTHON -m pytest",
        "ctest --test-dir build",
        "make -C build -j8 test",
        "cmake --build build --target check-gpu",
        "cargo test --release",
        "bazel test //...",
        "./run_tests.sh",
        "bash ci/gpu_tests.sh",
        "torchrun --nproc-per-node=8 tests/test_allreduce.py",
        "python tests/test_generate.py",
        "./build/bin/test-backend-ops",
    ],
)
def test_test_commands_are_recognised(command):
    assert ignored_failures(f"{command} || true")


@pytest.mark.parametrize(
    "command",
    [
        "pip install pytest",
        "python -m pip uninstall -y pytest",
        "docker exec unit_test pip install pytest",
        "docker rm -f triton_test",
        "docker stop pytest",
        "pkill -f pytest",
        "pytest --version",
        "pytest --collect-only",
        "ctest -N",
        "test -e results",
        "make -C tests clean",
        "cargo check",
        "chmod +x ./run_tests.sh",
        "./collect_test_logs.sh",
        "python tools/plot.py tests/test_a.py",
        "python -m venv ~/test_cpu",
    ],
)
def test_other_commands_are_not_taken_for_tests(command):
    assert not ignored_failures(f"{command} || true")


def test_the_options_of_the_steps_shell_apply():
    piped = "pytest | tee log"
    assert not ignored_failures({"run": piped, "shell": "bash"})
    assert not ignored_failures(piped, defaults={"run": {"shell": "bash --noprofile -exo pipefail {0}"}})
    assert not ignored_failures({"run": "pytest || true", "shell": "python"})
    assert ignored_failures({"run": "pytest\necho done", "shell": "bash -l {0}"})


def test_a_command_may_come_from_the_matrix():
    assert ignored_failures("${{ matrix.do }} || true", strategy={"matrix": {"do": ["ls", "ctest"]}})
    assert not ignored_failures("${{ matrix.do }} || true", strategy={"matrix": {"do": ["ls", "df"]}})


def test_a_later_step_may_check_the_result_instead():
    tolerant = {"run": "pytest", "id": "t", "continue-on-error": True}
    assert ignored_failures(tolerant, "echo done")
    assert not ignored_failures(tolerant, {"if": "steps.t.outcome == 'failure'", "run": "exit 1"})
    assert not ignored_failures(tolerant | {"continue-on-error": "${{ vars.LENIENT == 'yes' }}"})
    assert not ignored_failures("pytest --junitxml=out/gpu.xml || true", "python judge.py out/*.xml")
    assert not ignored_failures("pytest || echo failed=1 >> $GITHUB_OUTPUT")
    assert ignored_failures("pytest --junitxml=gpu.xml || true", "cat gpu.xml")


def foreign_kills(script, settings=None, **keys):
    return review(flow(a=job(script, **keys)), "kills-foreign-gpu-processes", settings)


@pytest.mark.parametrize(
    "script",
    [
        "nvidia-smi --query-compute-apps=pid --format=csv,noheader | xargs -r kill -9",
        "sudo kill -9 $(nvidia-smi | awk '/python/ {print $5}')",
        "kill `lsof -t /dev/kfd`",
        "sudo fuser -vk /dev/nvidia*",
        "lsof -t /dev/nvidia* | { xargs -r sudo kill -9 || true; }",
        'PIDS=$(amd-smi process --json | jq .pid)\nif [ -n "$PIDS" ]; then\n  echo "${PIDS}" | xargs kill\nfi',
        'for pid in $(rocm-smi --showpids | grep -oE "^[0-9]+"); do\n  kill -KILL "$pid"\ndone',
        "nvidia-smi --query-compute-apps=pid --format=csv | while read -r p; do kill $p; done",
        "while read p; do kill $p; done < <(ls /sys/class/kfd/kfd/proc)",
        "mapfile -t held < <(fuser /dev/dri/renderD128)\nkill ${held[@]}",
        'for dev in /dev/kfd /dev/dri/*; do all="$all $(fuser "$dev")"; done\nkill $all',
        "nvidia-smi pmon -c1 > holders\nxargs kill < holders",
        "sudo bash -c 'fuser -k /dev/kfd'",
        "pkill -9 python || true",
        "killall -9 python3",
        "ps aux | grep python | awk '{print $2}' | xargs kill -9",
        "docker kill $(docker ps -q)",
    ],
)
def test_killing_other_jobs_processes_is_reported(script):
    assert foreign_kills(script)


@pytest.mark.parametrize(
    "script",
    [
        "nvidia-smi\nserver &\npid=$!\nkill $pid",
        "rocm-smi --showpids; kill $(cat server.pid)",
        "nvidia-smi -l 5 > usage.log &\nMONITOR=$!\nmake\nkill $MONITOR",
        "fuser -v /dev/nvidia*",
        "fuser -k 8000/tcp",
        "pkill -P $$ python",
        "pkill nvidia-smi",
        "kill $(pgrep -f nvidia-smi)",
        "pkill -f 'python tools/my_server.py'",
        'nvidia-smi -i "$CUDA_VISIBLE_DEVICES" --query-compute-apps=pid --format=csv | xargs kill',
        "for p in $(lsof -t /dev/kfd); do kill -0 $p && ps $p; done",
        "docker exec mine pkill -9 python",
        "docker ps -q -f name=mine | xargs docker kill",
        "echo 'run: fuser -k /dev/kfd'\n# pkill python",
    ],
)
def test_killing_the_jobs_own_processes_is_allowed(script):
    assert not foreign_kills(script)


def test_killing_is_allowed_where_no_other_job_can_be_hit():
    script = "fuser -k /dev/kfd"
    assert not foreign_kills("pkill python", runs_on="ubuntu-latest")
    assert not foreign_kills(script, container="image")
    assert foreign_kills(script, container={"image": "image", "options": "--pid=host"})
    assert not foreign_kills(script, Settings({"linux-*": RunnerConfig(exclusive=True)}))


@pytest.mark.parametrize(
    ("expression", "found"),
    [
        ("github.event.pull_request.title", True),
        ("GitHub.event['pull_request'].head.ref", True),
        ("github.head_ref || github.ref_name", True),
        ("format('-{0}', github.event.pull_request.body)", True),
        ("toJSON(github.event)", True),
        ("join(github.event.commits.*.message)", True),
        ("env.TITLE", True),
        ("github.event.pull_request.number", False),
        ("github.event.pull_request.head.sha", False),
        ("contains(github.event.pull_request.title, 'WIP')", False),
        ("github.head_ref && 'pull' || 'push'", False),
        ("github.event.issue.title", False),
    ],
)
def test_untrusted_text(expression, found):
    env = {"TITLE": "title: ${{ github.event.pull_request.title }}"}
    workflow = flow(["push", "pull_request"], a=job(f'echo "$TITLE" "${{{{ {expression} }}}}"', env=env))
    assert len(review(workflow, "untrusted-text-in-script")) == found


def test_untrusted_text_through_a_call():
    callee = flow({"workflow_call": {"inputs": {"words": {"type": "string"}}}}, a=job("echo ${{ inputs.words }}"))
    caller = flow("issues", a={"uses": "./callee.yml", "with": {"words": "${{ github.event.issue.body }}"}})
    assert [finding.file for finding in review(caller, "untrusted-text-in-script", callee=callee)] == ["callee.yml"]
