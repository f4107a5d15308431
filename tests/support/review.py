"""Runs the rules of `stoker check` on workflows that are given as text or as values."""

import json
from textwrap import dedent

from stoker.checks.analysis.runners import RunnerResolver
from stoker.checks.review import review_workflow
from stoker.config.settings import Settings
from stoker.workflow.loader import WorkflowSource, load


def review(workflow, rule=None, settings=None, **called):
    """Return the findings for a workflow, or only those of `rule`.

    The workflow is YAML text or a value. Each further keyword argument is a workflow that it can call as `./NAME.yml`.
    """

    def source(name, content):
        return WorkflowSource(
            name, dedent(content).lstrip("\n") if isinstance(content, str) else json.dumps(content, indent=1)
        )

    def read(reference, _):
        return source(reference.path, called[reference.path[:-4]]) if reference.kind == "workspace" else None

    found = review_workflow(load(source("w.yml", workflow), read), RunnerResolver(settings or Settings()))
    return [finding for finding in found if rule in (None, finding.rule)]


def job(*steps, runs_on="linux-mi300-gpu-1", **keys):
    """Return a job. A step may be just its script.

    An underscore in a key stands for a hyphen, and is dropped at the end of the key.
    """
    written = [{"run": step} if isinstance(step, str) else step for step in steps or ["make"]]
    return {"runs-on": runs_on, "steps": written} | {k.rstrip("_").replace("_", "-"): v for k, v in keys.items()}


def flow(on="push", top=None, **jobs):
    """Return a workflow with these jobs. `top` holds its other top-level keys."""
    return {"on": on, **(top or {}), "jobs": jobs}
