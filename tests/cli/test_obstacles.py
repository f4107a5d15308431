"""What `stoker plan` says will stop a job."""

import pytest

from stoker.checks.obstacles.model import RunConditions
from stoker.checks.obstacles.search import find_obstacles
from stoker.config.runners import resolve
from stoker.config.settings import RunnerConfig, Settings
from stoker.errors import MachineError
from stoker.workflow.loader import WorkflowSource, load
from stoker.workflow.plan import plan
from stoker.workflow.selection import JobSelection
from stoker.workflow.sudo_usage import calls_sudo


class Machine:
    """Has a few programs and one image, and can give no throwaway root."""

    def __init__(self, home):
        self.home = home
        self.root_error = MachineError("no Docker", "install it")

    def has_program(self, name):
        return name in "apt-get bash cat cp curl grep ls mkdir pip python sudo tee timeout".split()

    def can_write(self, path):
        return False

    def has_image(self, name):
        return name == "here"

    def hardware_error(self, runner):
        return None

    def engine_error(self):
        return None

    def sandbox_error(self):
        return None

    def throwaway_root_error(self):
        return self.root_error


def workflow_with(steps, job=""):
    text = f"on: push\njobs:\n  a:\n    runs-on: box\n    {job}\n    steps: [{steps}]\n"
    return load(WorkflowSource("w.yml", text), lambda *_: None)


@pytest.fixture
def search(tmp_path):
    def search(steps, job="", remote=False, allow_sudo=False, **entry):
        contexts = {"github": {"repository": "a/b", "event_name": "push"}, "inputs": {}, "vars": {}}
        (leg,) = plan(workflow_with(steps, job), contexts, JobSelection()).jobs
        settings = Settings({"box": RunnerConfig(**entry)})
        conditions = RunConditions(
            root=tmp_path, settings=settings, secrets=frozenset(), env={}, skip_steps=("omit",), allow_sudo=allow_sudo
        )
        machine = None if remote else search.machine
        found = find_obstacles(leg.source, resolve(["box"], settings), "local", machine, conditions)
        return ", ".join(f"{obstacle.certainty} {obstacle.subject}" for obstacle in found)

    search.machine = Machine(tmp_path / "home")
    (tmp_path / "home/models").mkdir(parents=True)
    return search


def run(script):
    return '{run: "' + script.replace('"', '\\"').replace("\n", "\\n") + '"}'


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("cmake .", "certain cmake"),
        ("A=1 timeout -s 9 5 cmake .", "certain cmake"),
        ("x=$(jq . f)", "certain jq"),
        ("bash -ec 'cmake .'", "certain cmake"),
        ("cmake . || { echo no; exit 1; }", "certain cmake"),
        ("cmake . | tee log", "likely cmake"),
        ("set +e\ncmake .\necho done", "likely cmake"),
        ("cmake . || true", ""),
        ("command -v cmake && cmake .", ""),
        ("if command -v cmake; then cmake .; fi", ""),
        ("command -v cmake || exit 0\ncmake .", ""),
        ("echo cmake # cmake\ncat <<EOF\ncmake\nEOF", ""),
        ("build() { echo; }\nbuild\nfunction other {\n echo\n}\nother", ""),
        ("[[ a == b || c == d ]]\n(( n++ ))\ncase x in a|b) echo;; esac", ""),
        ("pip install -r r.txt\npytest", ""),
        ("pip install -r r.txt\njq . f", "likely jq"),
        ("apt-get install build-essential jq\ngcc a.c\njq . f\ngh pr list", "likely gh"),
        ("export PATH=/opt/x:$PATH\njq . f", ""),
        ("source env.sh\njq . f\nnvidia-smi", "likely nvidia-smi"),
        ("sudo apt-get update", "certain sudo"),
        ("if command -v sudo; then sudo ls; fi", "likely sudo"),
        ("sudo ls || true", ""),
        ("if ! command -v curl &> /dev/null; then sudo apt-get install curl; fi", ""),
        ("which curl || sudo apt-get install curl", ""),
        ("which jq || sudo apt-get install jq", "likely sudo"),
        ("scrub() { cat; }\nx=$(echo | scrub)", ""),
        ("source ~/venv/bin/activate", "certain ~/venv"),
        ("python -m venv $HOME/venv\nsource ~/venv/bin/activate", ""),
        ("cd ~\nmkdir made\ncd ~/made", ""),
        ("echo x >> ~/.bashrc\nsource ~/.bashrc", ""),
        ("python test.py --from=$HOME/models --to ~/out", "likely ~/models"),
        ("cd /home/no-such-user/work", "certain /home/no-such-user"),
        ("pip install .\nsource ~/miniconda3/etc/conda.sh", "likely ~/miniconda3"),
        ("pip install .\n~/.cargo/bin/cargo build", "likely ~/.cargo"),
        ("curl x | bash\nsource ~/.cargo/env", ""),
        ("python train.py\ncd ~/out", ""),
        ("/usr/no-cuda/bin/nvcc a.cu", "certain /usr/no-cuda"),
        ("pip install .\nsource /no-intel/setvars.sh\nls /no-data", "likely /no-intel"),
        ("pip install .\n/usr/bin/no-such-tool", ""),
        ("apt-get install cuda\n/usr/no-cuda/bin/nvcc a.cu", ""),
        ("/bin/sh -c 'cat /etc/passwd /tmp/made > /dev/null'\nls /tmp/made", ""),
        ("python -m venv /usr/no-venv\n/usr/no-venv/bin/python", "certain /usr"),
        ("echo x > /etc/passwd", "certain /etc/passwd"),
        ("mkdir -p /usr/bin", ""),
        ("cp tool /usr/bin", "certain /usr/bin"),
        ("curl $ACTIONS_ID_TOKEN_REQUEST_URL", "likely script"),
    ],
)
def test_scripts(search, script, expected):
    assert search(run(script)) == expected


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ("{run: cmake, if: github.event_name == 'release'}, {run: cmake, if: runner.os == 'macOS'}", ""),
        ("{run: cmake, if: failure()}, {run: jq, continue-on-error: true}, {run: gh, name: omit me}", ""),
        ("{run: cmake, if: steps.a.outputs.b}", "likely cmake"),
        ("{run: cmake, if: always()}", "certain cmake"),
        ("{run: x, shell: pwsh}", "certain pwsh"),
        ("{uses: some/action@v1}, {run: cmake}", ""),
        ("{uses: astral-sh/setup-uv@v1}, {run: uv sync}", ""),
        ("{run: echo /x >> $GITHUB_PATH}, {run: cmake}", ""),
        ("{run: cmake, shell: 'bash -el {0}'}", ""),
        ("{uses: actions/cache@v4, with: {path: ~/venv, key: k}}, {run: ls ~/venv}", ""),
        ("{run: ls, working-directory: /home/no-such-user/work}", "certain /home/no-such-user"),
        ("{run: 'ls ${DATA}/a', env: {DATA: /no-data}}", "certain /no-data"),
        ("{run: 'DATA=.; ls $DATA', env: {DATA: /no-data}}", ""),
        ("{uses: pypa/gh-action-pypi-publish@v1}", "certain pypa/gh-action-pypi-publish"),
        ("{uses: pypa/gh-action-pypi-publish@v1, with: {password: '${{ secrets.P }}'}}", ""),
        ("{uses: 'docker://here'}, {uses: 'docker://there'}", "note there"),
    ],
)
def test_steps(search, steps, expected):
    assert search(steps) == expected


def test_the_runner_and_its_pool_decide(search):
    steps = run("ls ~/models\nsudo ls\njq")
    assert search(steps) == "certain sudo, certain ~/models, certain jq"
    assert search(steps, allow_sudo=True, keep=("~/models",)) == "certain jq"
    assert search(steps, remote=True) == "certain ~/models"
    assert search(steps, remote=True, sudo=False, keep=("models",)) == "certain sudo"
    assert search(steps, "container: here") == search(steps, image="here") == ""
    assert search(steps, image="localhost/mine") == "likely localhost/mine"
    assert search(run("ls"), sandbox="required", sudo=True) == "certain box"
    search.machine.root_error = None
    assert search(run("sudo ls")) == ""
    assert search(run("sudo ls"), sandbox=False) == "certain sudo"


def test_a_job_with_a_throwaway_root_may_write_anywhere(search):
    search.machine.root_error = None
    script = "mkdir /usr/no-venv\ncd /usr/no-venv"
    assert search(run(script)) == "certain /usr"
    assert search(run(script), sudo="throwaway") == search(run(f"{script}\nsudo ls")) == ""


def test_the_permission_for_a_token_gets_a_note_unless_a_step_is_known_to_ask(search):
    assert search(run("ls"), "permissions: {id-token: write}") == "note id-token"
    assert search("{uses: actions/attest@v1}", "permissions: {id-token: write}") == "certain actions/attest"
    assert search(run("ls"), "permissions: read-all") == ""


def test_an_environment_is_likely_to_stop_only_a_job_that_lacks_secrets(search):
    assert search(run("echo ${{ secrets.KEY }}"), "environment: {name: pypi}") == "likely pypi"
    assert search(run("echo"), "environment: pypi") == "note pypi"


def test_plan_locates_obstacles_in_workflows_actions_and_scripts(box):
    box.command("docker", '[ "$1" = version ]')
    box.write("stoker.toml", "[runners.ubuntu-latest]\nsudo = false\n[containers]\npull = 'never'")
    box.write("ci/build.sh", "#!/bin/bash\nset -e\nno-such-compiler a.c\n")
    action = """
        inputs: {root: {default: 'no'}}
        runs:
          using: composite
          steps:
            - {run: sudo ls, shell: bash, if: inputs.root == 'yes'}
    """
    box.write("setup/action.yml", action)
    box.jobs("""
        a:
          strategy: {matrix: {root: ['yes', 'no']}}
          steps:
            - uses: actions/checkout@v4
            - {uses: ./setup, with: {root: '${{ matrix.root }}'}}
            - run: |
                echo first
                source ~/venv/bin/activate
        b:
          steps:
            - uses: actions/checkout@v4
            - {run: ./build.sh, working-directory: ci}
        c:
          container: absent:1
          steps: [run: sudo no-such-compiler]
        d:
          runs-on: macos-14
          steps: [run: brew install x]
    """)
    jobs = box.stoker("plan", "--json").json["workflows"][0]["jobs"]
    file = ".github/workflows/w.yml"
    assert [[(found["kind"], found["file"], found["line"]) for found in job["obstacles"]] for job in jobs] == [
        [("sudo", "setup/action.yml", 5), ("home", file, 11)],
        [("home", file, 11)],
        [("tool", "ci/build.sh", 3)],
        [("image", file, 19)],
        [("system", file, 22)],
    ]
    text = box.stoker("plan").out
    assert f"Will stop a (yes), a (no):\n    {file}:11: it uses ~/venv/bin/activate" in text
    assert "set 'skip = true' under [runners.\"macos-14\"]" in text


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("sudo apt-get update", True),
        ("echo '#' | A=1 /usr/bin/sudo tee x", True),
        ("if ${{ inputs.a }}; then time sudo ls; fi", True),
        ('x="$(sudo cat y)"', True),
        ("f() { ls | xargs -n 1 sudo rm; }", True),
        ("echo 'use; sudo ls' # ; sudo ls", False),
        ("cat <<EOF\nsudo ls\nEOF", False),
        ("command -v sudo; apt-get install sudo; docker exec c sudo ls", False),
    ],
)
def test_calls_sudo(script, expected):
    assert calls_sudo(workflow_with(run(script)).jobs["a"].steps) == expected
