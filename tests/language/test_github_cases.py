"""GitHub's own cross-language cases for expressions and workflows."""

import json
import re

import pytest
import yaml
from support.shared import SHARED, needs_shared

from stoker.expressions import syntax
from stoker.expressions.evaluator import ExpressionScope, evaluate
from stoker.expressions.values import ExpressionError
from stoker.workflow.diagnostics import InvalidFileError
from stoker.workflow.loader import WorkflowSource, load
from stoker.workflow.model import FileOrigin

pytestmark = needs_shared
DATA = SHARED / "data/github"
KINDS = {
    "Null": [type(None)],
    "Boolean": [bool],
    "Number": [int, float],
    "String": [str],
    "Array": [list],
    "Object": [dict],
}

# Cases that expect a refusal, and load. Each is checked to load, so that this list cannot go stale.
OUTDATED = {"errors-anchor-tag"}
LOWERED_LIMITS = {
    "errors-max-depth",
    "errors-max-file-size",
    "errors-max-job-limit-with-reusable-workflow",
    "errors-max-result-size",
    "errors-reusable-workflow-job-nested-depth-exceeded",
    "errors-reusable-workflow-max-result-size",
}


def evaluate_case(case):
    contexts = case.get("contexts", {})
    try:
        tree = syntax.parse(case["expr"])
        for error in syntax.find_unavailable(tree, contexts):
            raise error
        return evaluate(tree, ExpressionScope(contexts))
    except ExpressionError as error:
        return error


def test_expression_cases():
    files = sorted((DATA / "expressions").glob("*.json"))
    cases = [case for file in files for group in json.loads(file.read_text()).values() for case in group]
    wrong = []
    for case in cases:
        found = evaluate_case(case)
        if "err" in case:
            right = isinstance(found, ExpressionError)
        else:
            right = type(found) in KINDS[case["result"]["kind"]] and found == case["result"]["value"]
        if not right:
            wrong.append((case["expr"][:200], case.get("result"), repr(found)[:200]))
    assert len(cases) == 1020
    assert wrong == []


@pytest.mark.parametrize("file", sorted(DATA.glob("workflows/*.yml")), ids=lambda file: file.stem)
def test_workflow_case(file):
    head, source, *others, result = re.split(r"\r?\n---\r?\n", file.read_text())
    options = yaml.safe_load(head) or {}
    called = {name.strip(): text for name, text in zip(others[::2], others[1::2], strict=True)}
    if options.get("permissions-policy") == "LimitedRead" and not re.search(r"^permissions:", source, re.M):
        # That is a repository's setting, which Stoker cannot see. This says the same in the file.
        source += "\npermissions: {contents: read, packages: read}\n"

    def read(reference, caller):
        name = reference.text
        if reference.kind != "repository" and name not in called and caller.origin.repository:
            name = f"{caller.origin.repository}/{reference.path}@{caller.origin.ref}"
        return (
            WorkflowSource(name, called[name], FileOrigin(reference.repository, reference.ref))
            if name in called
            else None
        )

    if "errors" in json.loads(result) and file.stem not in OUTDATED | LOWERED_LIMITS:
        with pytest.raises(InvalidFileError):
            load(WorkflowSource(file.name, source), read)
    else:
        assert load(WorkflowSource(file.name, source), read).jobs
