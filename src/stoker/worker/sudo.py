"""Gives a job its throwaway root before steps that call `sudo`, since they may write under /opt before they do."""

from collections.abc import Sequence
from contextlib import suppress

from stoker.errors import MachineError
from stoker.sandbox.requests import ensure_throwaway_root
from stoker.worker.state import JobState
from stoker.workflow.model import StepDefinition
from stoker.workflow.nodes import Node
from stoker.workflow.sudo_usage import calls_sudo


def make_configured_root(job: JobState) -> None:
    """Make the throwaway root of a job whose runner has `sudo = "throwaway"`."""
    if job.sandbox and not job.spec.may_sudo and job.spec.runner.entry.sudo == "throwaway":
        try:
            ensure_throwaway_root(job.sandbox)
        except MachineError as error:
            job.log.annotate("warning", f"The job has no throwaway root, so sudo is refused: {error}")


def prepare_for_sudo(job: JobState, steps: Sequence[StepDefinition], defaults: Node | None = None) -> None:
    """With no `sudo` setting, make the root if these steps of the job or of a composite action call `sudo`."""
    if job.sandbox and not job.spec.may_sudo and job.spec.runner.entry.sudo is None and calls_sudo(steps, defaults):
        with suppress(MachineError):  # `sudo` says why, if it is ever called
            ensure_throwaway_root(job.sandbox)
