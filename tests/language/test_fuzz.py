"""Mutated input gives a result or a clear error, and never a crash."""

import json
import random
import re

import pytest
from support.reports import json_lines, junit, read
from support.review import review
from support.seeded import SCALE

from stoker.masking.masker import Masker
from stoker.worker.output.commands import CommandProcessor, StepEffects
from stoker.worker.output.line_reader import LineReader
from stoker.worker.output.step_log import StepLog
from stoker.workflow import patterns
from stoker.workflow.diagnostics import InvalidFileError
from stoker.workflow.loader import WorkflowSource, load
from stoker.workflow.plan import plan
from stoker.workflow.selection import JobSelection

WORKFLOW = """\
on:
  push: {branches: [main, 'release/[0-9]+.**']}
  pull_request_target: {types: [opened]}
  schedule: [{cron: '0 1 * * mon'}]
  workflow_dispatch: {inputs: {n: {type: number, default: 2}, s: {default: h100}}}
env: &env {A: "${{ github.head_ref || inputs.s }}"}
concurrency: {group: "${{ github.run_id }}", cancel-in-progress: true}
jobs:
  a:
    runs-on: [self-hosted, "${{ matrix.gpu }}"]
    timeout-minutes: ${{ matrix.t }}
    env: *env
    container: {image: x, options: --pid host}
    outputs: {o: "${{ steps.s.outputs.o }}"}
    strategy:
      matrix:
        gpu: [mi300, "${{ inputs.s }}"]
        t: ${{ fromJSON('[1, 2]') }}
        exclude: [{t: 1}]
        include: [{gpu: mi300, deep: {k: [1]}}]
    steps:
      - id: s
        if: matrix.deep.k[0] != 1 || contains(matrix.*, env.A)
        timeout-minutes: 5
        run: |
          for p in $(lsof -t /dev/kfd); do kill "$p"; done
          if ! bash -c "pytest ${{ format('{0}', env.A) }} | tee log"; then cat <<EOF; fi
          EOF
      - uses: actions/upload-artifact@v4
        with: {name: "${{ matrix.gpu }}-${{ runner.os }}", path: out}  # stoker: ignore[unknown-step]
  b:
    needs: a
    uses: ./callee.yml
    with: {x: "${{ needs.a.outputs.o }}"}
"""
CALLEE = "on: {workflow_call: {inputs: {x: {type: string}}}}\njobs: {c: {runs-on: '${{ inputs.x }}', steps: [run: x]}}"
COMMANDS = (
    "::error file=/a,line=1,col=2,title=a%3A::b%0A\n::stop-commands::t\n::t::\n##[warning line=2;]x\n::add-mask::s\n"
    "::set-output name=a::b\n::echo::on\n::remove-matcher owner=o::\n::add-matcher::m.json\n::group::g\n"
)
REPORTS = [
    junit(["a"], ["b"], ["c"]),
    json_lines({"test": "a", "outcome": "passed", "seconds": 1}, {"benchmark": "b", "value": 1.5, "unit": "ms"}),
    json.dumps([{"n_prompt": 512, "n_gen": 0, "avg_ts": 7.5, "samples_ts": [7, 8], "model_type": "m"}]),
    json.dumps({"created": 1, "duration": 1, "exitcode": 1, "tests": [{"nodeid": "a", "outcome": "failed"}]}),
    json.dumps({"benchmarks": [{"name": "a", "fullname": "a", "stats": {"median": 1, "data": [1, 2]}}]}),
    json.dumps({"benchmarks": [{"name": "a", "real_time": 1, "cpu_time": 1, "time_unit": "ns"}]}),
    'benchmark,value,unit\ngemm,1.5,ms\n"a,b",900,GB/s\n',
    "INSERT INTO test_backend_ops (op_name, op_params, test_mode, time_us, supported, passed) "
    "VALUES ('ADD', 'n=1', 'perf', '2.5', '1', '1');\n",
    "Backend 1/2: CUDA0\n  ADD(type=f32): OK\n  MUL(m=1): 10 runs - 2.50 us/run - 1 kB/run - 3.00 GB/s\n"
    "  2/2 tests passed\n1/1 backends passed\n",
]
ODD_TOKENS = [
    *"\n\r\t\0\"'`\\{}[]()<>,:;&*!|#%-=$é²٣\u2028\x85\ufeff",
    "${{",
    "}}",
    "${{ matrix }}",
    "${{ vars.X }}",
    "[]",
    "{}",
]
ODD_TOKENS += ["null", "true", "-1", "0", "1e999", ".nan", "NaN", "9" * 400, "9" * 5000, "*env", r'"\ud800"', "''", ""]


def mutations(sample, count):
    """Yield copies of the sample, each with a few words dropped, replaced or repeated."""
    rng, words = random.Random(sample), re.findall(r"\$\{\{.*?\}\}|[\w.-]+| +|.", sample, re.S)
    words = [part for word in words for part in (re.findall(r"\w+|.", word, re.S) if rng.random() < 0.4 else [word])]
    places = [place for place, word in enumerate(words) if word.strip(" ")]
    for _ in range(count * SCALE):
        copy = list(words)
        for place in rng.sample(places, rng.randint(1, 2)):
            copy[place] = rng.choice([rng.choice(ODD_TOKENS), rng.choice(words), copy[place] + rng.choice(ODD_TOKENS)])
        yield "".join(copy)


def test_workflows_load_plan_and_are_checked():
    loaded = 0
    for text in mutations(WORKFLOW, 600):
        try:
            workflow = load(WorkflowSource("w.yml", text), lambda *_: WorkflowSource("callee.yml", CALLEE))
            problems = review(
                text, **{job.call.workflow.path[:-4]: CALLEE for job in workflow.jobs.values() if job.call}
            )
            plan(workflow, {"github": {}, "vars": {}, "inputs": {"s": "t4"}}, JobSelection())
            loaded += 1
        except InvalidFileError as error:
            problems = error.problems
        assert all(problem.line >= 1 and problem.column >= 1 and problem.render().encode() for problem in problems), (
            text
        )
    assert loaded > 100


def test_patterns():
    for pattern in mutations(r"release/**/v[0-9a-f]+.x?\*", 1000):
        try:
            assert not patterns.matches(f"!{pattern}", "release/v1.*")
        except patterns.PatternError as error:
            assert "[" in str(error) or "longer" in str(error)


def test_workflow_commands(tmp_path):
    for text in mutations(COMMANDS, 500):
        events = []
        log = StepLog(1, Masker(), events.append, tmp_path)
        LineReader(log, CommandProcessor(log, StepEffects(), False, {}).handle).feed(text.encode() + b"\nthe end\n")
        assert events[-1].lines.endswith(b"\n")


@pytest.mark.parametrize("sample", REPORTS, ids=range(len(REPORTS)))
def test_reports(sample):
    assert not read(sample).problem
    for text in mutations(sample, 150):
        if report := read(text):
            assert len(report.tests) == len(report.outcomes())
            assert all(abs(measurement.value) < float("inf") for measurement in report.measurements), text
