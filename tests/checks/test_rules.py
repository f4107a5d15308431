"""Tests the rules that read a workflow's structure, with several forms of each fault and with harmless look-alikes."""

import pytest
from support.review import flow, job, review

from stoker.config.settings import RunnerConfig, Settings

GRID = {"matrix": {"gpu": ["a100", "mi300"], "py": ["3.11", "3.12"]}}
COMPUTED = {"matrix": "${{ fromJSON(vars.LEGS) }}"}
SAME_REPOSITORY = "github.event.pull_request.head.repo.full_name == github.repository"


def upload(name=None, version="v4", when=None, **inputs):
    step = {"uses": f"actions/upload-artifact@{version}", "with": {"path": "out", **inputs}}
    step["with"] |= {"name": name} if name else {}
    return step | ({"if": when} if when else {})


def reusable_workflow(*steps, **keys):
    return flow({"workflow_call": {"inputs": {"x": {"type": "string"}}}}, a=job(*steps, **keys))


def call(x, **keys):
    return {"uses": "./callee.yml", "with": {"x": x}, **keys}


def cases(faulty, correct):
    """Parametrize a test with workflows that have the fault and workflows that do not."""
    return pytest.mark.parametrize(
        ("workflow", "found"), [(workflow, workflow in faulty) for workflow in faulty + correct]
    )


@cases(
    [
        flow(a=job(upload("logs:gpu"))),
        flow(a=job(upload("${{ matrix.c.image }}"), strategy={"matrix": {"c": [{"image": "a"}, {"image": "a:1"}]}})),
        flow(a=job(upload("${{ github.sha }}-${{ env.SUITE }}"), env={"SUITE": "tests/unit"})),
        flow(a=job(upload("${{ format('{0}/{1}', github.sha, runner.os) }}"))),
        flow(a=job(upload("logs-${{ github.ref }}"))),
        flow(a=job(upload("${{ github.repository }}"))),
        flow(["push", "pull_request"], a=job(upload("logs-${{ github.ref_name }}"))),
        flow({"workflow_dispatch": {"inputs": {"m": {"default": "org/model"}}}}, a=job(upload("${{ inputs.m }}"))),
        flow(a=call("rocm/${{ github.sha }}")),
    ],
    [
        flow(a=job(upload("logs (gpu) ${{ github.ref_name }}-${{ hashFiles('a/b') }}"))),
        flow(a=job(upload("${{ github.ref == 'refs/heads/main' && 'main' || 'other' }}"))),
        flow(a=job(upload("${{ matrix.f }}", when="matrix.f != 'a/b'"), strategy={"matrix": {"f": ["a/b", "c"]}})),
        flow(a=job(upload("${{ matrix.f }}"), strategy={"matrix": {"f": ["a/b", "c"], "exclude": [{"f": "a/b"}]}})),
        flow(a=job("echo F=${F//\\//-} >> $GITHUB_ENV", upload("${{ env.F }}"), env={"F": "a/b"})),
        flow(a=job(upload("a/b", archive=False))),
        flow(a=call("rocm")),
    ],
)
def test_artifact_name_invalid(workflow, found):
    assert len(review(workflow, "artifact-name-invalid", callee=reusable_workflow(upload("${{ inputs.x }}")))) == found


@cases(
    [
        flow(a=job(upload(), strategy=GRID)),
        flow(a=job(upload("${{ matrix.gpu }}-${{ github.run_id }}-${{ github.sha }}"), strategy=GRID)),
        flow(a=job(upload("logs", when="failure()"), strategy=GRID)),
        flow(a=job(upload("logs", when="matrix.gpu == 'a100' && github.event_name == 'push'"), strategy=GRID)),
        flow(a=job(upload("logs-${{ github.job }}"), strategy=GRID)),
        flow(a=job(upload("logs-${{ runner.os }}"), strategy=GRID)),
        flow(a=job(upload("logs"), strategy=COMPUTED)),
        flow(a=job(upload("logs"), upload("logs", when="always()"))),
        flow(a=job(upload("logs")), b=job(upload("logs"), needs="a", if_="github.ref_name == 'main'")),
        flow(a=call("${{ matrix.py }}", strategy=GRID)),
        flow(a=call("same"), b=call("same")),
    ],
    [
        flow(a=job(upload("${{ matrix.gpu }}-${{ matrix.py }}"), strategy=GRID)),
        flow(a=job(upload("${{ strategy.job-index }}"), strategy=GRID)),
        flow(a=job(upload("${{ join(matrix.*, '-') }}"), strategy=GRID)),
        flow(a=job({"id": "n", "run": "x"}, upload("${{ steps.n.outputs.name }}"), strategy=GRID)),
        flow(a=job(upload("${{ env.SET_BY_A_SCRIPT }}"), strategy=GRID)),
        flow(a=job(upload("logs", when="matrix.gpu == 'a100' && matrix.py == '3.12'"), strategy=GRID)),
        flow(a=job(upload("${{ matrix.py }}", when="matrix.gpu == vars.MAIN_GPU"), strategy=GRID)),
        flow(a=job(upload("logs", overwrite=True), strategy=GRID)),
        flow(a=job(upload("logs", version="v3"), strategy=GRID)),
        flow(a=job(upload("${{ matrix.name }}"), strategy=COMPUTED)),
        flow(a=job(upload("logs"), upload("logs", when="failure()"))),
        flow(a=job(upload("logs"), if_="vars.X == 'a'"), b=job(upload("logs"), if_="vars.X != 'a'")),
        flow(a=job(upload("${{ github.job }}")), b=job(upload("${{ github.job }}"))),
        flow(a=job(upload("${{ runner.os }}"), runs_on="${{ matrix.os }}", strategy={"matrix": {"os": ["a", "b"]}})),
        flow(a=call("${{ matrix.gpu }}${{ matrix.py }}", strategy=GRID)),
    ],
)
def test_artifact_name_collision(workflow, found):
    assert (
        len(review(workflow, "artifact-name-collision", callee=reusable_workflow(upload("${{ inputs.x }}")))) == found
    )


def step_with_timeout(minutes):
    return {"run": "make", "timeout-minutes": minutes}


@cases(
    [
        flow(a=job(step_with_timeout(20), timeout_minutes=15)),
        flow(a=job(step_with_timeout(400))),
        flow(a=job(step_with_timeout(20), timeout_minutes="${{ matrix.t }}", strategy={"matrix": {"t": [30, 10]}})),
        flow(a=call("20")),
    ],
    [
        flow(a=job(step_with_timeout(15), step_with_timeout(15), timeout_minutes=15)),
        flow(a=job(step_with_timeout(400), timeout_minutes="${{ fromJSON(vars.T) }}")),
        flow(
            a=job(
                step_with_timeout("${{ matrix.t }}"),
                timeout_minutes="${{ matrix.t }}",
                strategy={"matrix": {"t": [9, 1]}},
            )
        ),
        flow(a=call("10")),
    ],
)
def test_step_timeout_exceeds_job(workflow, found):
    callee = reusable_workflow(step_with_timeout("${{ fromJSON(inputs.x) }}"), timeout_minutes=15)
    assert len(review(workflow, "step-timeout-exceeds-job", callee=callee)) == found


@cases(
    [
        flow(a=job()),
        flow(a=job(runs_on=["self-hosted", "rocm"])),
        flow(a=job(runs_on={"group": "aws-g5-4xlarge"})),
        flow(a=job(runs_on="${{ matrix.on }}", strategy={"matrix": {"on": ["ubuntu-latest", "h100"]}})),
        flow(a=job(runs_on="linux-gpu-${{ vars.MODEL }}")),
        flow(a=job(runs_on="${{ vars.FAST && 'a100' || 'ubuntu-latest' }}")),
        flow(a=job(runs_on="big-box", container={"image": "x", "options": "--gpus all"})),
        flow(a=job("nvidia-smi", runs_on="self-hosted")),
        flow(a=job(runs_on="tinybox")),
        flow(a=call("mi-250")),
    ],
    [
        flow(a=job(timeout_minutes=30)),
        flow(a=job({"uses": "actions/checkout@v4"}, step_with_timeout(30))),
        flow(a=job("nvidia-smi", runs_on="ubuntu-latest")),
        flow(a=job(runs_on="self-hosted")),
        flow(a=job(runs_on="aws-linux-scale-rocm")),
        flow(a=job(runs_on="cuda-builder")),
        flow(a=job(if_=False)),
        flow(a=call("ubuntu-24.04")),
    ],
)
def test_gpu_job_without_timeout(workflow, found):
    settings = Settings({"tinybox": RunnerConfig(gpus=6), "cuda-builder": RunnerConfig(gpus=0)})
    callee = reusable_workflow(runs_on="${{ inputs.x }}")
    assert len(review(workflow, "gpu-job-without-timeout", settings, callee=callee)) == found


@cases(
    [
        flow(top={"concurrency": "gpu-${{ github.run_number }}"}, a=job()),
        flow(top={"concurrency": {"group": "${{ format('{0}-{1}', github.ref, github['RUN_ID']) }}"}}, a=job()),
        flow(top={"concurrency": "${{ github.run_id || github.ref }}"}, a=job()),
        flow(a=job(concurrency="${{ github.run_id }}")),
        flow(a=job(concurrency="${{ github.run_id }}-${{ matrix.gpu }}-${{ matrix.py }}", strategy=GRID)),
        flow(a=call("${{ github.run_id }}")),
    ],
    [
        flow(top={"concurrency": "${{ github.workflow }}-${{ github.head_ref || github.run_id }}"}, a=job()),
        flow(top={"concurrency": "${{ github.ref == 'refs/heads/main' && github.run_id || github.ref }}"}, a=job()),
        flow(top={"concurrency": "run_id-${{ github.run_attempt }}"}, a=job()),
        flow(a=job(concurrency="${{ github.run_id }}-${{ matrix.gpu }}", strategy=GRID)),
        flow(a=job(concurrency="${{ github.run_id }}"), b=job(concurrency="${{ github.run_id }}")),
        flow(a=call("${{ github.ref }}")),
    ],
)
def test_concurrency_never_shared(workflow, found):
    assert (
        len(review(workflow, "concurrency-never-shared", callee=reusable_workflow(concurrency="${{ inputs.x }}")))
        == found
    )


def checkout(ref):
    return {"uses": "actions/checkout@v4", "with": {"ref": f"${{{{ {ref} }}}}"}}


def on_pull_request(**keys):
    return flow("pull_request", a=job(**keys))


HEAD = checkout("github.event.pull_request.head.sha")
RUN = {"workflow_run": {"workflows": ["CI"]}}
RUN_HEAD = checkout("github.event.workflow_run.head_sha")


@cases(
    [
        on_pull_request(),
        on_pull_request(if_="github.repository == 'acme/kernels' && !github.event.pull_request.draft"),
        on_pull_request(if_="github.actor != 'dependabot[bot]'"),
        on_pull_request(if_="!contains(github.event.pull_request.labels.*.name, 'skip')"),
        on_pull_request(if_=f"{SAME_REPOSITORY} || github.event_name == 'pull_request'"),
        flow({"pull_request": {"types": ["labeled", "synchronize"]}}, a=job()),
        flow("pull_request", g=job(if_=SAME_REPOSITORY, runs_on="x"), a=job(needs="g", if_="always()")),
        flow("pull_request", g=job(runs_on="x", outputs={"go": "1"}), a=job(needs="g", if_="needs.g.outputs.go")),
        flow("pull_request", a=job("gh pr view --json labels\npytest")),
        flow("pull_request", a=call("h100")),
        flow("pull_request_target", a=job(HEAD)),
        flow("issue_comment", a=job("gh pr checkout 1", if_="startsWith(github.event.comment.body, '/test')")),
        flow(RUN, a=job(RUN_HEAD)),
    ],
    [
        flow(a=job()),
        on_pull_request(runs_on="ubuntu-latest"),
        on_pull_request(if_=f"github.event_name != 'pull_request' || {SAME_REPOSITORY}"),
        on_pull_request(if_="${{ !github.event.pull_request.head.repo.fork }}"),
        on_pull_request(if_="github.event.pull_request.head.repo.fork == false"),
        on_pull_request(if_="github.event.pull_request.head.repo.owner.login == 'acme'"),
        on_pull_request(if_="contains(github.event.pull_request.labels.*.name, 'gpu')"),
        on_pull_request(
            if_="""contains(fromJSON('["OWNER", "MEMBER"]'), github.event.pull_request.author_association)"""
        ),
        on_pull_request(if_="contains(fromJSON(vars.TEAM), github.actor)"),
        on_pull_request(if_="github.ref == 'refs/heads/main'"),
        on_pull_request(environment="gpu-approval"),
        on_pull_request(runs_on="${{ github.event.pull_request.head.repo.fork && 'ubuntu-latest' || 'h100' }}"),
        flow({"pull_request": {"types": ["labeled"]}}, a=job()),
        flow("pull_request", g=job(if_=SAME_REPOSITORY, runs_on="x"), m=job(needs="g", runs_on="x"), a=job(needs="m")),
        flow("pull_request", g=job("gh api repos/a/b/collaborators/$WHO/permission", runs_on="x"), a=job(needs="g")),
        flow("pull_request", a=call("h100", **{"if": SAME_REPOSITORY})),
        flow("pull_request_target", a=job({"uses": "actions/checkout@v4"})),
        flow("issue_comment", a=job("gh pr checkout 1", if_="github.event.comment.author_association == 'OWNER'")),
        flow(RUN, a=job(RUN_HEAD, if_="github.event.workflow_run.event == 'push'")),
    ],
)
def test_fork_reaches_gpu_runner(workflow, found):
    assert (
        len(review(workflow, "fork-reaches-gpu-runner", callee=reusable_workflow(runs_on="${{ inputs.x }}"))) == found
    )


@pytest.mark.parametrize(
    ("expression", "rule", "hint"),
    [
        ("steps.biuld.outputs.x", "unknown-step", "'build'"),
        ("steps.later.outcome", "unknown-step", "further up"),
        ("steps.build.output.x", "unknown-step", "'outputs'"),
        ("needs.other.result", "unknown-need", "'needs'"),
        ("needs['frist'].result", "unknown-need", "'first'"),
        ("needs.first.outputs.tga", "unknown-need", "'tag'"),
        ("needs.near.outputs.x", "unknown-need", "declare"),
        ("matrix.gpus", "unknown-matrix-key", "'gpu'"),
        ("inputs.modle", "unknown-input", "'model'"),
        ("github.event.inputs.modle", "unknown-input", "'model'"),
        ("steps.BUILD.outputs.any && needs.First.outputs.TAG && needs.far.outputs.any && needs.*.result", None, ""),
        ("matrix.extra && matrix[inputs.model] && toJSON(steps)", None, ""),
    ],
)
def test_unknown_references(expression, rule, hint):
    steps = {"id": "build", "run": "x"}, f"echo ${{{{ {expression} }}}}", {"id": "later", "run": "x"}
    workflow = flow(
        {"workflow_dispatch": {"inputs": {"model": None}}},
        first=job(outputs={"tag": "1"}),
        other=job(),
        near=call(""),
        far={"uses": "acme/ci/.github/workflows/x.yml@v1"},
        a=job(*steps, needs=["first", "near", "far"], strategy={"matrix": {"gpu": [1], "include": [{"extra": 1}]}}),
    )
    found = [finding for finding in review(workflow, callee=reusable_workflow()) if finding.rule.startswith("unknown")]
    assert [(finding.rule, hint in finding.hint) for finding in found] == ([(rule, True)] if rule else [])


def test_a_computed_matrix_may_have_any_key():
    assert not review(flow(a=job("echo ${{ matrix.x }}", strategy=COMPUTED)), "unknown-matrix-key")
    assert review(flow(a=job("echo ${{ matrix.x }}")), "unknown-matrix-key")


@pytest.mark.parametrize(
    ("condition", "found"),
    [
        ("${{ github.ref }} == 'refs/heads/main'", True),
        ("${{ vars.A == 'a' }} && ${{ vars.B == 'b' }}", True),
        ("${{ vars.A == 'a' }}\n", True),
        ("github.event_name == 'push' || 'schedule'", True),
        ("vars.A != 'a' || vars.A != 'b'", True),
        ("success() && (vars.A == 'a' || 'b')", True),
        ("'vars.A == 1'", True),
        ("github.event.inputs.flag", True),
        ("always()", False),
        (True, False),
        ("vars.A == 'a'\n", False),
        ("vars.A != 'a' || vars.B != 'b'", False),
        ("vars.A != 'a' && vars.A != 'b'", False),
        ("(vars.A || 'a') == 'a'", False),
        ("inputs.flag || github.event.inputs.flag == 'true'", False),
    ],
)
def test_condition_always_true(condition, found):
    workflow = flow({"workflow_dispatch": {"inputs": {"flag": {"type": "boolean"}}}}, a=job(if_=condition))
    assert len(review(workflow, "condition-always-true")) == found


def test_a_comment_silences_its_own_line_or_the_block_below():
    found = review("""
        # stoker: ignore-file[gpu-job-without-timeout]
        on: push
        jobs:
          a:
            runs-on: h100
            steps:
            - run: pytest || true  # stoker: ignore[test-failure-ignored]
            # stoker: ignore[unknown-step, test-failure-ignored] flaky on this GPU
            - name: ${{ steps.x.outcome }}
              run: pytest || true
            - run: |
                pytest || true
                pytest \\
                  -x || true  # stoker: ignore
                pytest || true
            - run: pytest || true  # stoker: ignore[test-failure-ignord]
          b:  # stoker: ignore[test-failure-ignored]
            runs-on: h100
            steps:
            - run: pytest || true
    """)
    lost = "test-failure-ignored"
    expected = [(12, 9, lost), (15, 9, lost), (16, 12, lost), (16, 45, "unknown-rule")]
    assert [(finding.line, finding.column, finding.rule) for finding in found] == expected


def test_nested_matrices_are_expanded_only_up_to_a_limit():
    wide = {"matrix": {"n": list(range(256))}}
    chain = {
        f"c{level}": flow("workflow_call", a={"uses": f"./c{level + 1}.yml", "strategy": wide}) for level in range(8)
    }
    assert review(flow(a={"uses": "./c0.yml"}), "artifact-name-collision", **chain, c8=reusable_workflow(upload()))


def test_a_called_workflow_may_be_the_gate():
    workflow = flow("pull_request", g=call(""), a=job(needs="g"))
    for script, found in (("gh api repos/a/b/collaborators/$WHO/permission", 0), ("make", 1)):
        assert len(review(workflow, "fork-reaches-gpu-runner", callee=reusable_workflow(script, runs_on="x"))) == found
