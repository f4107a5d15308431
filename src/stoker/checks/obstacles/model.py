"""What the search for obstacles is told about a job's machine, and what it reports."""

from pathlib import Path
from typing import Literal, Protocol, TypeAlias

from msgspec import Struct

from stoker.config.runners import ResolvedRunner
from stoker.config.settings import Settings
from stoker.errors import StokerError
from stoker.workflow.diagnostics import DiagnosticCollector
from stoker.workflow.nodes import Node, Position, text
from stoker.workflow.shell_parser import Word, locate_word

Kind: TypeAlias = Literal[
    "system", "hardware", "sandbox", "sudo", "oidc", "environment", "tool", "image", "home", "path"
]
Certainty: TypeAlias = Literal["certain", "likely", "note"]
CERTAINTIES: tuple[Certainty, ...] = ("certain", "likely", "note")


class Obstacle(Struct, frozen=True):
    """Something that stops a job if it runs, or is likely to. A `note` stops it only in the case that it names."""

    kind: Kind
    certainty: Certainty
    subject: str
    """The tool, image, path, action or label. A leg has one obstacle for each kind and subject."""
    file: str
    line: int
    message: str
    hint: str


class Place(Struct, frozen=True):
    """A place in a file whose text is `source`. It is located exactly only if an obstacle is found there."""

    file: str
    source: str
    at: Position
    word: tuple[Node, Word] | None = None
    """The `run` value that begins at `at`, and a word of its script."""

    def obstacle(self, kind: Kind, certainty: Certainty, subject: str, message: str, hint: str) -> Obstacle:
        at = self.at
        if self.word:
            at = DiagnosticCollector(self.file, self.source).locate(at, *locate_word(text(self.word[0]), self.word[1]))
        return Obstacle(kind, certainty, subject, self.file, at.line, message, hint)


class Machine(Protocol):
    """A machine that can be examined. Each method that returns an error returns None if all is well."""

    home: Path

    def has_program(self, name: str) -> bool: ...

    def can_write(self, path: str) -> bool: ...

    def has_image(self, name: str) -> bool: ...

    def hardware_error(self, runner: ResolvedRunner) -> StokerError | None: ...

    def engine_error(self) -> StokerError | None:
        """Return why no container can be started."""

    def sandbox_error(self) -> StokerError | None: ...

    def throwaway_root_error(self) -> StokerError | None: ...


class RunConditions(Struct, frozen=True, kw_only=True):
    """What the command line and the configuration mean for every job of a run."""

    root: Path
    """The working tree, from which local actions and scripts are read."""
    settings: Settings
    secrets: frozenset[str]
    env: dict[str, str]
    skip_steps: tuple[str, ...]
    allow_sudo: bool


class Placement(Struct, frozen=True, kw_only=True):
    """Where the steps of a leg would run, if that is not in a container."""

    runner: ResolvedRunner
    table: str
    """The `[runners]` table in which to change its settings."""
    machine: Machine | None
    """None in any pool but the local one."""
    is_rented: bool
