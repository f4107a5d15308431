"""`stoker check` and `stoker eval`."""

import pytest

VALID = "on: push\njobs:\n  a:\n    runs-on: x\n    steps:\n      - run: |\n          echo é\n"


def findings(box, *paths, status=2):
    found = box.stoker("check", "--json", *paths, status=status).json["findings"]
    return [(finding["line"], finding["column"], f"{finding['message']}; {finding['hint']}") for finding in found]


def test_all_errors_are_reported_in_one_pass(box):
    box.workflow("""
        on: {push: {branch: main}}
        jobs:
          a:
            runs-on: x
            if: matrix.n == 1
            steps:
              - run: |
                  echo fine
                  echo ${{ githb.sha }}
              - uses: actions/checkout
          b:
            needs: aa
            runs-on: x
            steps: [{run: "${{ tojson(1, 2) }}"}]
    """)
    expected = [
        (1, 13, "'branches'"),
        (5, 9, "matrix"),
        (9, 20, "'github'"),
        (10, 15, "@"),
        (12, 12, "'a'"),
        (14, 24, "toJSON"),
    ]
    for (line, column, message), (*place, words) in zip(findings(box), expected, strict=True):
        assert [line, column] == place
        assert words in message
    assert "  9 |           echo ${{ githb.sha }}\n    |                    ^" in box.stoker("check", status=2).out


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (VALID.encode("utf-16"), "not UTF-8"),
        (VALID.encode("latin-1"), "not UTF-8"),
        (VALID.replace("  a:", "\ta:").encode(), "tab"),
        (VALID.encode() + b"ON: push\n", "ON"),
        (VALID.encode() + b"env: {<<: {a: 1}}\n", "<<"),
        (VALID.encode() + b"env: &x {a: *x}\n", "x"),
        (VALID.encode() + b"---\n" + VALID.encode(), "document"),
        (VALID.encode() + b"env: " + b"[" * 100_000, "nest"),
        (VALID.encode() + b"#" * 2_000_000, "larger"),
        (
            b"a0: &a0 [x, x]\n" + b"".join(b"a%d: &a%d [*a%d, *a%d]\n" % (n + 1, n + 1, n, n) for n in range(40)),
            "50,000",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files_name_the_cause(box, data, cause):
    box.workflow(data)
    assert cause in findings(box)[0][2]


@pytest.mark.parametrize("data", [VALID.encode("utf-8-sig"), VALID.replace("\n", "\r\n").encode()])
def test_files_with_a_byte_order_mark_or_crlf_run(box, data):
    box.workflow(data)
    assert "[a] é\n" in box.run().text


def test_calls_and_actions_are_checked_and_nothing_is_fetched(box):
    box.jobs("a:\n  steps: [{run: x}]", "on: workflow_call", "callee.yml")
    box.jobs("""
        near:
          uses: ./.github/workflows/callee.yml
          with: {x: 1}
        far:
          uses: org/repo/.github/workflows/x.yml@v1
    """)
    box.write(".github/actions/a/action.yml", "runs: {using: composit, steps: []}")
    action, call = (finding[2] for finding in findings(box))
    assert "did you mean 'composite'" in action
    assert "has no input 'x'" in call
    assert not box.store.exists()


def test_what_github_loads_is_never_an_error(box):
    box.workflow(VALID)
    assert findings(box, status=0) == []
    box.workflow(VALID + "    snapshot: image\n")
    (finding,) = box.stoker("check", "--json", status=1).json["findings"]
    assert (finding["severity"], finding["rule"], finding["file"]) == (
        "warning",
        "unsupported",
        ".github/workflows/w.yml",
    )


@pytest.mark.parametrize(
    ("expression", "value"),
    [("-1 < 2", True), ("${{ A.list.*.n }}", [1, 2]), ("format('{0}!', a.list[0].n)", "1!"), ("a.absent", None)],
)
def test_eval(box, expression, value):
    contexts = '{"a": {"list": [{"n": 1}, {"n": 2}]}}'
    assert box.stoker("eval", expression, "--contexts", contexts, "--json").json == {"value": value}


@pytest.mark.parametrize("args", [["1 +"], ["b"], ["success()"], ["1", "--contexts", "[]"], ["fromJSON('{')"]])
def test_eval_rejects_bad_input(box, args):
    assert box.stoker("eval", *args, "--json", status=2).json["error"]["message"]


INVALID_ARTIFACT_NAME = """
  a:
    strategy: {matrix: {suite: [unit, gpu/slow]}}
    steps:
      - run: mark started; touch out
      - uses: actions/upload-artifact@v4
        with: {name: "${{ matrix.suite }}", path: out}
"""


def test_every_format_holds_the_same_finding(box):
    box.jobs(INVALID_ARTIFACT_NAME, name="a, b.yml")
    file, rule = ".github/workflows/a, b.yml", "artifact-name-invalid"
    (found,) = box.stoker("check", "--format", "json", status=1).json["findings"]
    assert (found["file"], found["line"], found["column"], found["rule"]) == (file, 9, 22, rule)
    assert f"{file}:9:22: warning: {found['message']} [{rule}]\n" in box.stoker("check", status=1).out

    (run,) = box.stoker("check", "--format", "sarif", status=1).json["runs"]
    (result,) = run["results"]
    assert result["ruleId"] in [entry["id"] for entry in run["tool"]["driver"]["rules"]]
    assert result["locations"][0]["physicalLocation"] == {
        "artifactLocation": {"uri": ".github/workflows/a%2C%20b.yml"},
        "region": {"startLine": 9, "startColumn": 22},
    }
    annotation = box.stoker("check", "--format", "github", status=1).out.splitlines()[0]
    place = "file=.github/workflows/a%2C b.yml,line=9,col=22"
    assert annotation == f"::warning {place},title={rule}::{found['message']}%0Ahint: {found['hint']}"

    box.stoker("check", "--ignore", rule)
    assert f"did you mean '{rule}'" in box.stoker("check", "--ignore", "artifact-invalid", status=2).err


def test_run_warns_of_an_invalid_artifact_name_before_the_job_starts(box):
    box.jobs(INVALID_ARTIFACT_NAME)
    text = box.run(status=1).err
    assert text.index("[artifact-name-invalid]") < text.index("mark started")
    assert "artifact-name" not in box.run("--matrix", "suite=unit").err


def test_rules_apply_to_actions_too(box):
    box.workflow(VALID)
    step = "{shell: bash, if: '${{ inputs.a }} == 1', run: 'echo ${{ inputs.b }} ${{ github.head_ref }}'}"
    box.write("action.yml", f"inputs: {{a: {{}}}}\nruns: {{using: composite, steps: [{step}]}}")
    rules = [finding["rule"] for finding in box.stoker("check", "--json", status=1).json["findings"]]
    assert rules == ["condition-always-true", "unknown-input", "untrusted-text-in-script"]
