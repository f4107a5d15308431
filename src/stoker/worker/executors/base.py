"""The interface between steps and the place where they run.

To add an executor, implement `Executor`, subclass `JobFiles` if its steps see files differently from the worker, and
choose it in `selection.py`.
"""

import subprocess
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Protocol

from stoker.installed.model import Installation
from stoker.worker import process
from stoker.worker.executors.job_files import JobFiles
from stoker.worker.output.step_log import StepLog
from stoker.worker.process import StepCommand

if TYPE_CHECKING:
    from stoker.worker.actions_toolkit.listener import ToolkitListener

SHELL_PROMPT = r"stoker:\W\$ "

ProcessArguments = tuple[list[str], dict[str, str]]
"""The command line and the complete environment of a process that the worker starts on the host."""


class Executor(Protocol):
    """Runs the commands of one job."""

    files: JobFiles
    default_env: dict[str, str]
    """Variables that every step gets unless the workflow overrides them. Built-in actions may add to them."""
    has_host_programs: bool
    """Whether steps see the host's programs and libraries, and not those of an image."""
    is_isolated: bool
    """Whether the steps are kept away from the host, so that their values must not control a program there."""

    def run(self, command: StepCommand, readers: process.Readers) -> int:
        """Run a step's command, stream its output to `readers` and return its exit status."""

    def capture(
        self, argv: Sequence[str], env: Mapping[str, str] = {}, as_root: bool = False
    ) -> "subprocess.CompletedProcess[str]":
        """Run a helper command without logging it. Paths are given as the steps see them.

        `as_root` is for a command that writes to the job's folders, and applies only where steps run as another user.
        """

    def find_installed(self) -> list[Installation]:
        """Return the toolkits, Pythons and packages that a step would now see. Raise OSError if that cannot be told."""

    def prepare_script(self, shell: Sequence[str] | None, source: str) -> tuple[list[str], str]:
        """Return the command template and the script for a `run:` step. `shell` is None for the default shell."""

    def open_shell(
        self, variables: dict[str, str], folder: str, log: StepLog, has_terminal: bool
    ) -> AbstractContextManager[ProcessArguments]:
        """Provide the process that gives the user an interactive shell in a step's environment."""

    def expose_services(self, listener: "ToolkitListener", node: str) -> str | None:
        """Make the cache and artifact services reachable by an action that runs with the Node program `node`.

        Return their `host:port`, or None if there is no route to them.
        """


def interactive_shell(program: str) -> list[str]:
    """Return the command that starts a shell without the user's start-up files."""
    return [program, "--noprofile", "--norc"] if program.endswith("bash") else [program]
