"""Collects the errors and warnings of a file, so that one pass reports them all."""

from collections.abc import Iterable
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from stoker.errors import StokerError, invisible_character_hint
from stoker.workflow.nodes import Position

MAX_PROBLEMS = 100


class Diagnostic(Struct, frozen=True, order=True):
    """An error or a warning at a place in a file. `source` is the text of its line."""

    file: str
    line: int
    column: int
    message: str
    hint: str = ""
    rule: str = "syntax"
    severity: Literal["error", "warning"] = "error"
    source: str = ""

    def in_file(self, file: str) -> "Diagnostic":
        return replace(self, file=file)

    def render(self) -> str:
        """Format the problem for a terminal, with its source line, a caret and the hint."""
        rule = f" [{self.rule}]" if self.severity == "warning" else ""
        lines = [f"{self.file}:{self.line}:{self.column}: {self.severity}: {self.message}{rule}"]
        if self.source:
            start = max(0, self.column - 80)
            gutter = " " * len(str(self.line))
            lines.append(f"  {self.line} | {self.source[start : start + 160].expandtabs(1)}")
            lines.append(f"  {gutter} | {' ' * (self.column - 1 - start)}^")
        if self.hint:
            lines.append(f"  hint: {self.hint}")
        return "\n".join(lines)


class InvalidFileError(StokerError):
    """A workflow or an action that GitHub would refuse to load."""

    is_report = True

    def __init__(self, problems: Iterable[Diagnostic]) -> None:
        self.problems = sorted(set(problems))
        super().__init__("\n".join(problem.render() for problem in self.problems))


class DiagnosticCollector:
    """Collects the errors (`problems`) and the warnings of one file."""

    def __init__(self, file: str, source: str) -> None:
        self.file = file
        self.problems: list[Diagnostic] = []
        self.warnings: list[Diagnostic] = []
        self._lines = source.split("\n")

    def error(self, at: Position, message: str, hint: str = "", rule: str = "syntax") -> None:
        """Add an error. Once there are MAX_PROBLEMS, raise InvalidFileError with them all."""
        near = "".join(line[:200] for line in self._lines[max(0, at.line - 2) : at.line])
        hint = "; or ".join(filter(None, (invisible_character_hint(near), hint)))
        self.problems.append(
            Diagnostic(self.file, at.line, at.column, message, hint, rule, "error", self._line(at.line))
        )
        if len(self.problems) == MAX_PROBLEMS:
            self.raise_errors()

    def warn(self, at: Position, message: str, hint: str, rule: str) -> None:
        self.warnings.append(
            Diagnostic(self.file, at.line, at.column, message, hint, rule, "warning", self._line(at.line))
        )

    def locate(self, start: Position, text: str, offset: int) -> Position:
        """Return the position of character `offset` of `text`, which is part of the scalar that begins at `start`."""
        begin = text.rfind("\n", 0, offset) + 1
        needle = text[begin:].partition("\n")[0]
        exact = start.line + 1 + text.count("\n", 0, begin)  # in a literal block
        if begin and self._line(exact).strip() == needle.strip() and needle in self._line(exact):
            return Position(exact, self._line(exact).find(needle) + offset - begin + 1)
        # Folding joins lines, so fall back on the word at the offset.
        for piece, shift in ((needle, offset - begin), ("".join(text[offset:].split()[:1]), 0)):
            for line in range(start.line, min(start.line + 1000, len(self._lines) + 1)):
                column = self._line(line).find(piece, start.column - 1 if line == start.line else 0)
                if piece and column >= 0:
                    return Position(line, column + shift + 1)
        return start

    def raise_errors(self) -> None:
        if self.problems:
            raise InvalidFileError(self.problems)

    def _line(self, number: int) -> str:
        return self._lines[number - 1].rstrip("\r") if number <= len(self._lines) else ""
