"""Gives a job its throwaway root before steps that call `sudo`, since they may write under /opt before they do."""

from collections.abc import Callable, Sequence
from contextlib import suppress

from stoker.errors import MachineError
from stoker.protocol.spec import Payload
from stoker.sandbox.requests import ensure_throwaway_root
from stoker.sandbox.view import SandboxView
from stoker.worker.state import JobState
from stoker.workflow.model import StepDefinition
from stoker.workflow.nodes import Node
from stoker.workflow.sudo_usage import calls_sudo


def make_configured_root(spec: Payload, sandbox: SandboxView | None) -> str:
    """Make the throwaway root of a job whose runner has `sudo = "throwaway"`. Return a warning if that fails."""
    if sandbox and not spec.may_sudo and spec.runner.entry.sudo == "throwaway":
        try:
            ensure_throwaway_root(sandbox)
        except MachineError as error:
            return f"The job has no throwaway root, so sudo is refused: {error}"
    return ""


def make_root_if_needed(spec: Payload, sandbox: SandboxView | None, is_needed: Callable[[], bool]) -> None:
    """With no `sudo` setting, make the root if steps are about to call `sudo`."""
    if sandbox and not spec.may_sudo and spec.runner.entry.sudo is None and is_needed():
        with suppress(MachineError):  # `sudo` says why, if it is ever called
            ensure_throwaway_root(sandbox)


def prepare_for_sudo(job: JobState, steps: Sequence[StepDefinition], defaults: Node | None = None) -> None:
    """Call this before the steps of the job or of a composite action."""
    make_root_if_needed(job.spec, job.sandbox, lambda: calls_sudo(steps, defaults))
