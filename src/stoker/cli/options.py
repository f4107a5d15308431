"""Helpers for declaring the flags that several commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

Command = TypeVar("Command", bound=Callable[..., Any])

RUN_ID = click.IntRange(1, 2**63 - 1)

times_option = click.option(
    "--times",
    "times_file",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="A JSON object from item to seconds. [default: the times that Stoker has measured]",
)


def combine_options(*decorators: Callable[[Any], Any]) -> Callable[[Command], Command]:
    """Combine click decorators into one, keeping their order."""

    def apply(command: Command) -> Command:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply


def repeatable_option(flag: str, name: str, metavar: str, help: str) -> Callable[[Command], Command]:
    """Declare an option that can be given several times."""
    return click.option(flag, name, metavar=metavar, multiple=True, help=help)
