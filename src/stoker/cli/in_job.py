"""The `stoker` that a job's steps find on their PATH. It has only the commands that are meant for jobs."""

import os
import sys
from typing import NoReturn

from stoker.cli import main as entry_point
from stoker.cli.command_table import COMMANDS, IN_JOBS
from stoker.transport.job_calls import VARIABLE


def _hand_over() -> None:
    """Replace this process with a Stoker that the machine or the workflow has installed, if there is one."""
    from stoker.containers.engine import find_program

    if installed := find_program("stoker"):
        os.execv(installed, [installed, *sys.argv[1:]])


def main(calls: str | None = None) -> NoReturn:
    """`calls` is the folder for calls to the job API, in case the step has dropped the variable that names it."""
    name = sys.argv[1] if sys.argv[1:] else ""
    if name not in IN_JOBS:
        _hand_over()
        if name != "--version":
            wanted = f"'stoker {name}'" if name in COMMANDS else "another command"
            print(f"error: a job's own 'stoker' has only the commands {' and '.join(IN_JOBS)}", file=sys.stderr)
            print(f"  hint: to use {wanted}, install Stoker in an earlier step", file=sys.stderr)
            sys.exit(2)
    if calls is not None:
        os.environ[VARIABLE] = calls
    entry_point.main()


if __name__ == "__main__":
    main()
