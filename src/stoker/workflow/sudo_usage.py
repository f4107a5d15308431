"""Tells from a job's scripts whether it calls `sudo`."""

import re

from stoker.workflow.model import JobDefinition, ScriptStep
from stoker.workflow.nodes import text

_SUDO = re.compile(
    r"(?:^|[;&|({`!]|\b(?:if|then|else|elif|do|while|until|time|exec)\s)[ \t]*(?:/usr/bin/)?sudo\s", re.M
)
_COMMENT = re.compile(r"(?:^|\s)#.*")


def calls_sudo(job: JobDefinition) -> bool:
    """Return whether a `run` step has `sudo` as a command. A script or an action that it starts may have more."""
    scripts = (text(step.body.source) for step in job.steps if isinstance(step.body, ScriptStep))
    return any("sudo" in script and _SUDO.search(_COMMENT.sub("", script)) for script in scripts)
