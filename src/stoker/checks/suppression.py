"""Applies the comments that silence warnings: `# stoker: ignore[rule, ...]` and `# stoker: ignore-file[rule, ...]`."""

import re
from collections.abc import Iterable, Iterator

from stoker.checks.findings import RULES
from stoker.errors import suggest
from stoker.workflow.diagnostics import MAX_PROBLEMS, Diagnostic, DiagnosticCollector
from stoker.workflow.nodes import Position

_COMMENT = re.compile(r"#\s*stoker:\s*ignore(-file)?(?![\w-]) ?(?:\[([^\]]*)\])?")


def _depth(line: str) -> int:
    """Return a line's nesting depth. A list item is deeper than its key, even at the same indentation."""
    content = line.lstrip()
    depth = 2 * (len(line) - len(content))
    return depth + 1 if content.startswith("- ") else depth


def _statements(lines: list[str]) -> Iterator[tuple[range, int]]:
    """Yield the line numbers and depth of each statement: a line, the comments above it and its continuations."""
    first, depth = 1, None
    for number, line in enumerate(lines, 1):
        if depth is None and line.strip()[:1] not in ("", "#"):
            depth = _depth(line)
        if (depth is not None and not line.rstrip().endswith("\\")) or number == len(lines):
            yield range(first, number + 1), depth or 0
            first, depth = number + 1, None


def apply(file: str, source: str, warnings: Iterable[Diagnostic]) -> list[Diagnostic]:
    """Return the file's warnings that no comment silences, plus one for each unknown rule that a comment names."""
    if "stoker:" not in source:
        return list(warnings)
    lines, report = source.split("\n"), DiagnosticCollector(file, source)
    in_whole_file: set[str] = set()
    silenced: dict[int, set[str]] = {}
    enclosing: list[tuple[int, set[str]]] = []
    for numbers, depth in _statements(lines):
        while enclosing and enclosing[-1][0] >= depth:
            enclosing.pop()
        here = set(enclosing[-1][1] if enclosing else ())
        enclosing.append((depth, here))
        silenced |= dict.fromkeys(numbers, here)
        for number in numbers:
            line = lines[number - 1]
            if comment := _COMMENT.search(line):
                rules = set((comment[2] or "").replace(",", " ").split())
                target = in_whole_file if comment[1] else here
                target.update(rules & RULES.keys() if rules else RULES)
                for rule in sorted(rules - RULES.keys())[: MAX_PROBLEMS - len(report.warnings)]:
                    at = Position(number, line.index(rule, comment.start(2)) + 1)
                    report.warn(at, f"there is no rule '{rule}' to silence", suggest(rule, RULES), "unknown-rule")
    kept = [warning for warning in warnings if warning.rule not in in_whole_file | silenced.get(warning.line, set())]
    return kept + report.warnings
