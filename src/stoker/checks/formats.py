"""Formats findings for other programs: JSON, SARIF 2.1.0 and GitHub's annotations."""

from pathlib import PurePath
from urllib.parse import quote

from stoker import __version__
from stoker.checks.findings import LOAD_ERRORS, RULES
from stoker.workflow.diagnostics import Diagnostic

_MESSAGE_ESCAPES = {ord(character): f"%{ord(character):02X}" for character in "%\r\n"}
_PROPERTY_ESCAPES = _MESSAGE_ESCAPES | {ord(":"): "%3A", ord(","): "%2C"}


def _message_with_hint(problem: Diagnostic) -> str:
    return f"{problem.message}\nhint: {problem.hint}" if problem.hint else problem.message


def as_json(problems: list[Diagnostic]) -> object:
    keys = ("file", "line", "column", "severity", "rule", "message", "hint")
    return {"findings": [{key: getattr(problem, key) for key in keys} for problem in problems]}


def as_annotation(problem: Diagnostic) -> str:
    place = f"file={problem.file.translate(_PROPERTY_ESCAPES)},line={problem.line},col={problem.column}"
    return (
        f"::{problem.severity} {place},title={problem.rule}::{_message_with_hint(problem).translate(_MESSAGE_ESCAPES)}"
    )


def _sarif_result(problem: Diagnostic) -> object:
    path = PurePath(problem.file)
    scheme = "file://" if path.is_absolute() else ""
    location = {
        "artifactLocation": {"uri": f"{scheme}{quote(path.as_posix())}"},
        "region": {"startLine": problem.line, "startColumn": problem.column},
    }
    return {
        "ruleId": problem.rule,
        "level": problem.severity,
        "message": {"text": _message_with_hint(problem)},
        "locations": [{"physicalLocation": location}],
    }


def as_sarif(problems: list[Diagnostic]) -> object:
    rules = [
        {"id": rule, "shortDescription": {"text": summary}, "defaultConfiguration": {"level": level}}
        for level, table in (("warning", RULES), ("error", LOAD_ERRORS))
        for rule, summary in table.items()
    ]
    run = {
        "tool": {"driver": {"name": "Stoker", "version": __version__, "rules": rules}},
        "columnKind": "unicodeCodePoints",
        "results": list(map(_sarif_result, problems)),
    }
    return {"$schema": "https://json.schemastore.org/sarif-2.1.0.json", "version": "2.1.0", "runs": [run]}
