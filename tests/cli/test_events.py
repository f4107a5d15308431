"""Which workflows a command line starts, and with which event."""

import json

import pytest

SHOW = "- run: mark $GITHUB_EVENT_NAME $GITHUB_REF"


def triggered(box, *flags):
    workflows = box.stoker("plan", "--json", *flags).json["workflows"]
    return [entry["file"].rpartition("/")[2] for entry in workflows if entry["triggered"]]


def payload(box, **body):
    return "--payload", box.write("event.json", json.dumps(body), box.top)


@pytest.mark.parametrize(
    ("on", "flags", "runs"),
    [
        ("push: {branches: ['release/*']}", ["--branch", "release/1"], True),
        ("push: {branches: ['release/*']}", ["--branch", "release/1/x"], False),
        ("push: {branches: ['**', '!wip/**', wip/keep]}", ["--branch", "wip/x"], False),
        ("push: {branches: ['**', '!wip/**', wip/keep]}", ["--branch", "wip/keep"], True),
        ("push: {branches-ignore: [main]}", [], False),
        ("push: {branches: ['**']}", ["--tag", "v1"], False),
        ("push: {tags: ['v[0-9]+.*']}", ["--tag", "v12.1"], True),
        ("push: {tags: ['*']}", [], False),
        ("push: {paths: [nothing]}", ["--tag", "v1"], True),
        ("pull_request: {branches: [main]}", ["--branch", "topic"], True),
        ("pull_request: {branches: [main]}", ["--base", "stable"], False),
        ("pull_request: {types: [closed]}", [], False),
        ("release: {types: [created]}", ["--event", "release"], True),
        ("schedule: [cron: 0 3 * * *]", [], False),
        ("schedule: [cron: 0 3 * * *]", ["--event", "schedule"], True),
    ],
)
def test_filters(box, on, flags, runs):
    box.steps(SHOW, head=f"on: {{{on}}}")
    assert triggered(box, *flags) == ["w.yml"] * runs


def test_paths_follow_the_branch_and_uncommitted_work(box):
    for name in ("docs", "src"):
        box.steps(SHOW, head=f"on: {{pull_request: {{paths: ['{name}/**']}}}}", name=f"{name}.yml")
    box.steps(SHOW, head="on: {pull_request: {paths-ignore: ['**.md']}}", name="code.yml")
    box.commit()
    box.git("checkout", "-qb", "topic")
    box.write("docs/a.md"), box.commit()
    box.git("checkout", "-q", "main")
    box.write("src/on-main"), box.commit()
    box.git("checkout", "-q", "topic")
    assert triggered(box) == ["docs.yml"]
    box.write("src/new.c")
    assert triggered(box) == ["code.yml", "docs.yml", "src.yml"]


def test_paths_of_a_push_come_from_the_payload_or_the_last_commit(box):
    box.steps(SHOW, head="on: {push: {paths: [kernel.cu]}}")
    box.write("kernel.cu"), box.commit()
    assert triggered(box) == ["w.yml"]
    box.write("notes"), box.commit()
    assert triggered(box) == []
    assert triggered(box, *payload(box, commits=[{"added": [], "modified": ["kernel.cu"]}])) == ["w.yml"]


def test_a_push_then_a_pull_request_then_the_reasons(box):
    box.steps(SHOW, head="on: {push: {branches: [main]}, pull_request: {branches: [main]}}")
    box.commit()
    box.run()
    box.git("checkout", "-qb", "topic")
    box.run()
    result = box.run("--base", "stable")
    assert result.json == {"runs": []}
    assert "as a push, branch 'topic' is not among its branches: main; as a pull request, base branch" in result.err
    box.run("w.yml", "--base", "stable")
    box.run("w.yml", "--event", "push")
    assert box.marks == ["push refs/heads/main", "pull_request refs/pull/1/merge", "push refs/heads/topic"]


def test_git_fills_in_what_the_payload_lacks(box):
    box.git("remote", "add", "origin", "git@example.com:acme/kernels.git")
    box.steps(
        """
        - env: {TITLE: '${{ github.event.pull_request.title }}'}
          run: mark $GITHUB_REPOSITORY $GITHUB_REF $GITHUB_HEAD_REF $GITHUB_BASE_REF $GITHUB_ACTOR "$TITLE"
        - run: grep -q '"number":7' $GITHUB_EVENT_PATH; [ ${{ github.event.pull_request.head.sha }} = $GITHUB_SHA ]
        """,
        head="on: pull_request",
    )
    box.commit()
    box.git("checkout", "-qb", "topic")
    box.env |= {"LOGNAME": "login"}
    box.run(*payload(box, pull_request={"number": 7, "title": "$(exit 1)"}))
    assert box.marks == ["acme/kernels refs/pull/7/merge topic main login $(exit 1)"]


DISPATCH = """
    on:
      push:
      workflow_dispatch:
        inputs:
          size: {type: choice, options: [s, l], required: true}
          fast: {type: boolean, default: true}
          loops: {type: number, default: 3}
"""


def test_dispatch_inputs_are_typed_and_the_payloads_are_text(box):
    box.steps(
        "- {env: {I: '${{ toJSON(inputs) }}', E: '${{ toJSON(github.event.inputs) }}'}, run: mark $I $E}", head=DISPATCH
    )
    box.run("--input", "size=l", "--input", "FAST=false")
    assert box.marks == ['{ "size": "l", "fast": false, "loops": 3 } { "size": "l", "fast": "false", "loops": "3" }']


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--event workflow_dispatch", "input 'size' is required"),
        ("--input size=m", "choose from: s, l"),
        ("--input size=s --input loops=many", "is a number"),
        ("--input sise=s", "did you mean 'size'"),
        ("--event push --input size=s", "a push event has no inputs"),
        ("--event pull-request", "did you mean 'pull_request'"),
        ("--job b", "there is no job 'b'"),
        ("--matrix n=3", "choose from: 1, 2"),
        ("--matrix m=1", "matrix key 'm'"),
        ("--force", "add --job"),
        ("--env NOVALUE", "takes NAME=VALUE"),
        ("--secret UNSET_IN_THIS_TEST", "is not set"),
        ("--on lab", "there is no pool 'lab'"),
        ("--jobs 0", "--jobs"),
        ("--branch a..b", "not one that git allows"),
        ("--payload absent.json", "cannot read absent.json"),
        ("--payload .github/workflows/w.yml", "invalid JSON at line 1"),
        ("x.yml", "did you mean 'w.yml'"),
    ],
)
def test_bad_usage(box, flags, message):
    box.steps("- run: mark ran", job="strategy: {matrix: {n: [1, 2]}}", head=DISPATCH)
    result = box.run(*flags.split(), status=2)
    assert message in result.err
    assert isinstance(result.json, dict)
    assert box.marks == []


@pytest.mark.parametrize(
    "event", ["push", "pull_request", "workflow_run", "release", "workflow_dispatch", "merge_group"]
)
@pytest.mark.parametrize("odd", [None, 7, ["x"]])
def test_a_payload_of_the_wrong_shape_does_no_harm(box, event, odd):
    box.steps(SHOW, head=f"on: {event}")
    keys = "ref repository sender pull_request workflow_run release inputs commits merge_group before after number"
    result = box.stoker("plan", "--event", event, *payload(box, **dict.fromkeys(keys.split(), odd)), status=None)
    assert (result.status, "runs for" in result.out, "check the flags and the payload" in result.err) in [
        (0, True, False),
        (2, False, True),
    ]


def test_a_broken_workflow_does_not_stop_the_others(box):
    box.steps("- run: mark ran")
    box.workflow("on: push\njob: {}", "broken.yml")
    assert "broken.yml:2:1" in box.run(status=2).err
    assert box.marks == ["ran"]


def test_a_fork_gets_no_secrets(box):
    box.steps("- run: mark [${{ secrets.KEY }}]", head="on: [pull_request, pull_request_target]")
    fork = payload(box, pull_request={"head": {"repo": {"full_name": "visitor/fork"}}})
    assert "gets no secrets" in box.run(*fork, "--secret", "KEY=abc").err
    box.run(*fork, "--secret", "KEY=abc", "--event", "pull_request_target")
    assert box.marks == ["[]", "[abc]"]


def test_a_payload_can_hold_every_workflow_back(box):
    box.steps(SHOW, head="on: [push, pull_request]")
    box.commit("local [skip ci]")
    assert triggered(box) == ["w.yml"]
    assert triggered(box, *payload(box, head_commit={"message": "Docs [skip ci]"})) == []
    assert triggered(box, *payload(box, pull_request={"mergeable": False})) == []


def test_without_types_only_the_activities_that_github_documents_start_a_workflow(box):
    box.steps(SHOW, head="on: [merge_group, check_suite]")
    box.commit()
    assert triggered(box, "--event", "merge_group", *payload(box, action="destroyed")) == []
    assert triggered(box, "--event", "check_suite", *payload(box, action="requested")) == []
    assert triggered(box, "--event", "check_suite", *payload(box, action="completed")) == ["w.yml"]


def test_a_filter_with_its_twin_never_runs(box):
    box.steps(SHOW, head="on: {push: {branches: [a], branches-ignore: [b]}}")
    assert "cannot be combined" in box.run("w.yml", status=2).err


@pytest.mark.parametrize("choice", ["k=typo", "typo=x"])
def test_a_mistyped_matrix_is_noticed_once_it_is_known(box, choice):
    box.jobs("""
        a:
          outputs: {m: '["x"]'}
          steps: [{run: 'true'}]
        b:
          needs: a
          strategy: {matrix: {k: '${{ fromJSON(needs.a.outputs.m) }}', other: [1]}}
          steps: [{run: 'true'}]
        c:
          strategy: {matrix: {n: [1]}}
          steps: [{run: 'true'}]
    """)
    assert "--matrix: no leg has" in box.run("--matrix", choice, status=2).err
