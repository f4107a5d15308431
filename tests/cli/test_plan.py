"""`stoker plan`, and the configuration files that it reads."""

import subprocess
import sys

import pytest


def test_plan_shows_legs_calls_skipped_jobs_and_pending_values(box):
    box.jobs(
        "inner:\n  runs-on: ${{ inputs.on }}\n  steps: [{run: x}]",
        "on: {workflow_call: {inputs: {on: {type: string}}}}",
        "c.yml",
    )
    box.jobs("""
        first:
          outputs: {m: x}
          steps: [{run: 'mark ${{ secrets.GIVEN }} ${{ secrets.UNSET }}'}]
        never:
          if: github.event_name == 'release'
          steps: [{run: x}]
        behind:
          needs: never
          steps: [{run: x}]
        dynamic:
          needs: first
          if: needs.first.outputs.m != ''
          strategy: {matrix: '${{ fromJSON(needs.first.outputs.m) }}'}
          steps: [{run: x}]
        call:
          strategy: {matrix: {card: [mi300-2gpu, t4]}}
          uses: ./.github/workflows/c.yml
          with: {on: '${{ matrix.card }}'}
    """)
    callee, workflow = box.stoker("plan", "--json", "--secret", "GIVEN=1").json["workflows"]
    assert (callee["triggered"], callee["jobs"]) == (False, [])
    first, amd, nvidia, dynamic = workflow["jobs"]
    assert (first["matrix"], first["runs_on"]) == (None, ["ubuntu-latest"])
    assert (amd["name"], amd["matrix"]) == ("call (mi300-2gpu)", {"card": "mi300-2gpu"})
    assert [leg["jobs"][0]["runner"]["gpus"] for leg in (amd, nvidia)] == [2, "all"]
    assert (dynamic["dynamic_matrix"], dynamic["if"]) == (True, "needs.first.outputs.m != ''")
    assert [job["id"] for job in workflow["skipped"]] == ["never", "behind"]
    assert workflow["unset_secrets"] == ["UNSET"]
    text = box.stoker("plan").out
    for words in ("2 AMD gfx942 GPUs", "waits for the outputs of 'first'", "it needs 'never'", "c.yml does not run"):
        assert words in text
    assert box.marks == []
    assert not box.store.exists()


@pytest.mark.parametrize(
    ("matrix", "names"),
    [
        ("{a: [1, 2], b: [x, y], exclude: [{a: '1', b: Y}]}", ["1, x", "2, x", "2, y"]),
        ("{a: [1, 2], include: [{a: 1, extra: e}, {a: 3}, {a: 3, extra: f}]}", ["1", "2", "3", "3, f"]),
        ("{py: [3.10, '3.10', 010, on, 22:22]}", ["3.1", "3.10", "10", "on", "22:22"]),
        ("{gpu: [{n: 1, arch: a}, {n: 2, arch: b}], exclude: [gpu: {n: 2}]}", ["1, a"]),
    ],
)
def test_matrices(box, matrix, names):
    box.steps("- run: x", job=f"strategy: {{matrix: {matrix}}}")
    assert [job["name"] for job in box.stoker("plan", "--json").json["workflows"][0]["jobs"]] == [
        f"a ({n})" for n in names
    ]


def test_a_named_file_is_planned_without_its_required_inputs(box):
    head = "on: {workflow_call: {inputs: {card: {type: string, required: true}}}}"
    box.steps("- run: x", job="runs-on: ${{ inputs.card }}", head=head)
    assert "its runner waits for --input card=VALUE" in box.stoker("plan", "w.yml").out
    assert "add --input card=VALUE" in box.run("w.yml", status=2).err


@pytest.mark.parametrize("command", ["plan", "check"])
def test_no_linux_only_module_is_needed(box, command):
    box.steps("- run: x", job="runs-on: mi300\ntimeout-minutes: 5")
    absent = "dict.fromkeys(['fcntl', 'termios', 'resource', 'pty', 'ctypes', 'pynvml', 'stoker.worker', 'stoker.gpu'])"
    script = f"import sys; sys.modules.update({absent}); from stoker.cli.main import main; main()"
    subprocess.run([sys.executable, "-c", script, command], cwd=box.repo, env=box.env, check=True)


def test_configuration_files_are_layered(box):
    box.write(".config/stoker/stoker.toml", "[runners.big]\ngpus = 1\nvendor = 'amd'", box.home)
    box.write("stoker.toml", "[runners.big]\ngpus = 2")
    box.steps("- run: x", job="runs-on: big")
    assert "2 AMD GPUs" in box.stoker("plan").out
    assert "4 AMD GPUs" in box.stoker("plan", "--config", box.write("x.toml", "runners.big.gpus = 4")).out


def test_every_configuration_error_has_a_line_number(box):
    box.write("stoker.toml", "[runners.big]\ngpu = 1\nsudo = 'yes'\n")
    box.steps("- run: x")
    text = box.stoker("plan", status=2).err
    assert "stoker.toml:2: unknown key 'gpu' in [runners.big]; did you mean 'gpus'?" in text
    assert "stoker.toml:3: 'sudo'" in text


def test_plan_says_what_cannot_run_here(box):
    box.steps("- run: x", job="strategy: {matrix: {on: [windows2022, 8xH100, no-gpu]}}\nruns-on: ${{ matrix.on }}")
    windows, nvidia, cpu = (job["runner"] for job in box.stoker("plan", "--json").json["workflows"][0]["jobs"])
    assert "asks for Windows" in windows["obstacle"]
    assert "this machine has no GPU" in nvidia["obstacle"]
    assert (cpu["gpus"], cpu["obstacle"]) == (0, None)
    assert "'8xH100' asks for 8" in box.stoker("plan").out
