import pytest
from support.node import action, configure, give_node, needs_node

pytestmark = needs_node()

SAVE = "require('fs').appendFileSync(env.GITHUB_{}, `{}\\n`);"
NAMED = "inputs: {name: {}}"


@pytest.fixture(autouse=True)
def _node(box, request):
    if "versions" not in request.node.name:
        give_node(box)


def staged(box, name, stages, **conditions):
    scripts = {stage: f"mark('{stage}', env.INPUT_NAME)" for stage in stages.split()}
    conditions = {f"{stage}-if": condition for stage, condition in conditions.items()}
    box.remote(f"o/{name}", action(head=NAMED, conditions=conditions, **scripts))


def use(repository, name, more=""):
    return f"{{uses: o/{repository}@main, with: {{name: {name}}}, {more}}}"


def composite(box, name, *steps):
    box.remote(f"o/{name}", {"action.yml": f"{NAMED}\nruns: {{using: composite, steps: [{', '.join(steps)}]}}"})


def test_inputs_outputs_and_state(box):
    head = """
inputs:
  who to greet: {default: '${{ github.job }}'}
  dry-run: {default: false, deprecationMessage: it is gone}
  unset: {required: true}"""
    main = "mark(env.INPUT_WHO_TO_GREET, env['INPUT_DRY-RUN'], `[${env.INPUT_UNSET}]`, env.INPUT_EXTRA, env.STATE_n);"
    main += "mark(env.GITHUB_ACTION_REPOSITORY, env.GITHUB_ACTION_REF, process.cwd() == env.GITHUB_WORKSPACE);"
    main += SAVE.format("OUTPUT", "sum=3") + SAVE.format("STATE", "m=${env.INPUT_EXTRA}")
    pre = SAVE.format("STATE", "n=early") + SAVE.format("ENV", "FROM_PRE=yes")
    box.remote("o/a", action(head=head, pre=pre, main=main, post="mark('post', env.STATE_n, env.STATE_m)"))
    box.steps("""
        - {id: one, uses: o/a@main, with: {Dry-Run: true, extra: x}}
        - {uses: o/a@main, with: {extra: y}}
        - run: mark ${{ steps.one.outputs.sum }} $FROM_PRE "[$STATE_n$INPUT_EXTRA$ACTIONS_RUNTIME_TOKEN]"
    """)
    text = box.run().text
    assert box.marks == [
        *("a true [] x early", "o/a main true", "a false [] y early", "o/a main true"),
        *("3 yes []", "post early y", "post early x"),
    ]
    assert "'dry-run' is deprecated: it is gone" in text
    assert "no input 'extra'" in text


def test_pres_come_first_and_posts_in_reverse_order_of_their_first_stage(box):
    staged(box, "all", "pre main post")
    staged(box, "late", "main post")
    box.steps(f"""
        - run: mark first
        - {use("late", "a")}
        - {use("all", "b")}
        - {use("all", "skipped", "if: false")}
        - {use("late", "never", "if: false")}
        - {use("all", "unwanted", "id: unwanted")}
    """)
    box.run("--skip-step", "unwanted")
    assert box.marks == ["pre b", "pre skipped", "first", "main a", "main b", "post a", "post skipped", "post b"]


def test_stage_conditions_use_the_job_status_and_do_not_imply_success(box):
    staged(box, "good", "main post", post="success()")
    staged(box, "bad", "main post", post="failure()")
    staged(box, "push", "pre main post", pre="runner.os == 'Windows'", post="github.event_name == 'push'")
    composite(box, "outer", use("good", "inner-good"), use("bad", "inner-bad"))
    steps = [use("good", "good"), use("bad", "bad"), use("push", "'${{ job.status }}'"), use("outer", "x")]
    box.steps("".join(f"- {step}\n" for step in [*steps, "run: mark fails; exit 1"]))
    box.run(status=1)
    assert box.marks[0] == "main good"
    assert box.marks[box.marks.index("fails") + 1 :] == ["post inner-bad", "post failure", "post bad"]


def test_a_composite_keeps_its_stages_together(box):
    staged(box, "all", "pre main post")
    staged(box, "late", "main post")
    composite(box, "inner", use("all", "'${{ inputs.name }}'"))
    composite(box, "outer", use("late", "x"), use("inner", "'${{ inputs.name }}'"), use("late", "no", "if: false"))
    box.steps(f"- {use('late', 'a')}\n- {use('outer', 'deep')}")
    box.run()
    assert box.marks == ["pre deep", "main a", "main x", "main deep", "post a", "post deep", "post x"]


def test_a_nested_post_reads_the_steps_of_its_composite(box):
    staged(box, "late", "main post")
    later = "{id: s, shell: sh, run: 'echo v=7 >> $GITHUB_OUTPUT'}"
    composite(box, "outer", use("late", "'v${{ steps.s.outputs.v }}'"), later)
    box.steps(f"- {use('outer', 'x')}")
    box.run()
    assert box.marks == ["main v", "post v7"]


def test_any_stage_fails_the_job(box):
    stages_run = {"pre": "pre post", "main": "pre main post", "post": "pre main next post"}
    code = "mark(env.LEG, '{0}'); process.exit(+env.LEG.endsWith('{0}'))"
    box.remote("o/plain", action(**{stage: code.format(stage) for stage in stages_run}))
    composite(box, "nested", "uses: o/plain@main")
    expected = {f"{name}-{failing}": run for name in ("plain", "nested") for failing, run in stages_run.items()}
    job = "{0}:\n  env: {{LEG: {0}}}\n  steps: [uses: o/{1}@main, run: mark $LEG next]\n"
    box.jobs("".join(job.format(leg, leg.partition("-")[0]) for leg in expected))
    assert box.run(status=1).jobs == dict.fromkeys(expected, "failure")
    marks = [mark.split() for mark in box.marks]
    assert {leg: " ".join(stage for name, stage in marks if name == leg) for leg in expected} == expected


def test_a_post_runs_after_a_cancel(box):
    staged(box, "late", "main post")
    staged(box, "good", "main post", post="success()")
    composite(box, "outer", use("late", "a"), use("good", "b"), "{shell: sh, run: mark ready; await never}")
    box.steps(f"- {use('outer', 'x')}")
    started = box.start("run")
    box.marked("ready")
    box.stoker("cancel", 1)
    started.finish(None)
    assert box.marks == ["main a", "main b", "ready", "post a"]


def test_an_error_in_a_condition_ends_the_composite(box):
    composite(
        box, "outer", """{if: "fromJSON('x')", shell: sh, run: mark a}""", "{if: always(), shell: sh, run: mark b}"
    )
    box.steps("- uses: o/outer@main\n- {if: failure(), run: mark c}")
    box.run(status=1)
    assert box.marks == ["c"]


def test_a_local_action_has_no_pre(box):
    for name, text in action(pre="mark('pre')", main="mark('main')", post="mark('post')").items():
        box.write(f"act/{name}", text)
    box.steps("- uses: actions/checkout@v4\n- uses: ./act")
    assert "the 'pre' of a local action does not run" in box.run().text
    assert box.marks == ["main", "post"]


def test_unavailable_action_fails_only_its_own_step(box):
    box.steps("- {uses: o/gone@v1, if: failure()}\n- run: mark ran\n- uses: o/gone@v1")
    assert "cannot fetch" in box.run(status=1).text
    assert box.marks == ["ran"]


def test_failures_name_their_cause(box):
    box.remote("o/unbuilt", {"action.yml": "runs: {using: node20, main: dist/index.js}"})
    box.remote("o/api", action(head="inputs: {token: {default: '${{ github.token }}'}}", main="process.exit(1)"))
    steps = "- uses: o/unbuilt@main\n- {uses: o/api@main, if: always()}"
    box.steps(steps, head="on: push\npermissions: {id-token: write}")
    text = box.run(status=1).text
    assert "names dist/index.js as 'main', which is missing" in text
    assert "pass --secret GITHUB_TOKEN" in text and "only GitHub can issue an OIDC token" in text


def test_an_action_is_led_to_the_configured_github_server(box):
    configure(box, '[github]\napi = "https://git.example.test/api/v3"')
    box.remote("o/api", action(main="mark(env.GITHUB_SERVER_URL, env.GITHUB_API_URL)"))
    box.steps("- uses: o/api@main")
    box.run()
    assert box.marks == ["https://git.example.test https://git.example.test/api/v3"]


def test_a_set_up_action_that_runs_for_real_restores_into_no_warm_cache(box):
    inputs = "inputs: {checksum: {}, enable-cache: {}}"
    box.remote("astral-sh/setup-uv", action(head=inputs, main="mark('UV_CACHE_DIR' in env, 'PIP_CACHE_DIR' in env)"))
    box.steps("""
        - {uses: astral-sh/setup-uv@main, with: {checksum: abc}}
        - {uses: astral-sh/setup-uv@main, with: {checksum: abc, enable-cache: true}}
    """)
    box.run()
    assert box.marks == ["true true", "false true"]


@needs_node(24)
def test_versions(box):
    give_node(box, 20, 24)
    for using in ("node12", "node16", "node20", "node24"):
        box.remote(f"o/{using}", action(using, main="mark(parseInt(process.versions.node))"))
    box.steps("""
        - run: mkdir bin; printf '#!/bin/sh\\nexit 1' > bin/node; chmod +x bin/node; echo $PWD/bin >> $GITHUB_PATH
        - uses: o/node12@main
        - uses: o/node16@main
        - uses: o/node20@main
        - uses: o/node24@main
        - {uses: o/node20@main, env: {FORCE_JAVASCRIPT_ACTIONS_TO_NODE24: true}}
    """)
    box.run()
    assert box.marks == ["20", "20", "20", "24", "24"]
