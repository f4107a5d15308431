"""Gives a job its throwaway root before steps that call `sudo`, since they may write under /opt before they do."""

from collections.abc import Sequence

from stoker.errors import MachineError
from stoker.sandbox.requests import ensure_throwaway_root
from stoker.worker.state import JobState
from stoker.workflow.model import StepDefinition
from stoker.workflow.nodes import Node
from stoker.workflow.sudo_usage import calls_sudo


def prepare_for_sudo(job: JobState, steps: Sequence[StepDefinition], defaults: Node | None = None) -> None:
    """`steps` are those of the job, with its `defaults`, or of a composite action."""
    setting = job.spec.runner.entry.sudo
    if not job.sandbox or job.spec.may_sudo:
        return
    if setting == "throwaway" or (setting is None and calls_sudo(steps, defaults)):
        try:
            ensure_throwaway_root(job.sandbox)
        except MachineError as error:  # without the setting, `sudo` says why if it is ever called
            if setting == "throwaway" and steps is job.spec.job.steps:
                job.log.annotate("warning", f"The job has no throwaway root, so sudo is refused: {error}")
