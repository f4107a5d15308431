"""The plans of five real projects' workflows, and GitHub's rules as the shared behaviour cases state them."""

import json
from collections import Counter

import pytest
from support import behaviour_cases
from support.pythons import PYTHON_3_10, needs_python_3_10
from support.shared import SHARED, needs_shared

pytestmark = needs_shared

REPOSITORY = {"repository": {"full_name": "owner/project", "default_branch": "canon"}, "sender": {"login": "owner"}}
LABELED = {"action": "labeled", "label": {"name": "gpu-test"}, "pull_request": {"number": 5}}
FINISHED = {"name": "CI", "head_branch": "canon", "event": "push", "conclusion": "success"}


def planned(box, name, *flags):
    (workflow,) = box.stoker("plan", "--json", SHARED / "workflows" / name, *flags).json["workflows"]
    return workflow


@pytest.mark.parametrize(
    ("name", "legs"),
    [("nightly.yml", [2, 2, 8]), ("ci.yml", [1, 2, 1, 1, 1]), ("hrx.yml", [2]), ("triton-test.yml", [1])],
)
def test_legs(box, name, legs):
    assert list(Counter(job["id"] for job in planned(box, name)["jobs"]).values()) == legs


@pytest.mark.parametrize(
    ("event", "payload", "opens"),
    [
        ("pull_request", LABELED, True),
        ("pull_request", LABELED | {"action": "opened"}, False),
        ("pull_request", LABELED | {"action": "unlabeled"}, False),
        ("pull_request", LABELED | {"label": {"name": "gpu-tests"}}, False),
        ("pull_request", LABELED | {"sender": {"login": "visitor"}}, False),
        ("pull_request", LABELED | {"pull_request": {"head": {"repo": {"full_name": "visitor/project"}}}}, False),
        ("pull_request", LABELED | {"pull_request": {"head": {"repo": None}}}, False),
        ("pull_request_target", LABELED, False),
        ("push", {}, False),
        ("workflow_run", {"action": "completed", "workflow_run": FINISHED}, True),
        ("workflow_run", {"action": "requested", "workflow_run": FINISHED}, False),
        *(
            ("workflow_run", {"action": "completed", "workflow_run": FINISHED | miss}, False)
            for miss in (
                {"name": "Docs"},
                {"head_branch": "main"},
                {"event": "pull_request"},
                {"conclusion": "failure"},
            )
        ),
    ],
)
def test_the_gate_of_the_rented_gpu(box, event, payload, opens):
    path = box.write("event.json", json.dumps(REPOSITORY | payload), box.top)
    workflow = planned(box, "gpu.yml", "--event", event, "--payload", path)
    assert [job["id"] for job in workflow["jobs"]] == ["gpu-test"] * opens
    assert opens or workflow["reason"] or workflow["skipped"]


@pytest.mark.parametrize(
    "cases", ["run.toml", "safety.toml", "runner.toml", pytest.param("actions.toml", marks=needs_python_3_10)]
)
def test_behaviour_cases(box, cases):
    box.env["PATH"] += f":{PYTHON_3_10}" if PYTHON_3_10 else ""
    faults = behaviour_cases.faults(box, cases)
    assert faults
    assert {name: fault for name, fault in faults.items() if fault} == {}
