"""Parses the `on:` key of a workflow."""

import re

from stoker.workflow import patterns
from stoker.workflow.diagnostics import DiagnosticCollector
from stoker.workflow.model import InputDefinition, Schedule, Trigger
from stoker.workflow.nodes import Mapping, Node, Position, fields, is_true, items, pairs, text

FILTER_CONFLICT = "filter-conflict"
"""The rule id of the warning about a filter that is combined with its `-ignore` form."""

_PATTERN_FILTERS = ("branches", "tags", "paths")
_MONTHS = "jan feb mar apr may jun jul aug sep oct nov dec".split()
_DAYS = "sun mon tue wed thu fri sat".split()
_CRON_FIELDS: list[tuple[str, int, int, list[str]]] = [
    ("minute", 0, 59, []),
    ("hour", 0, 23, []),
    ("day of the month", 1, 31, []),
    ("month", 1, 12, _MONTHS),
    ("day of the week", 0, 7, _DAYS),
]
_CRON_TERM = re.compile(r"(?:\*|(\w{1,3})(?:-(\w{1,3}))?)(?:/0*[1-9]\d*)?", re.ASCII)


def _find_cron_error(cron: str) -> str | None:
    """Describe what is wrong with a cron expression, or return None if it is valid."""
    values = cron.lower().split()
    if len(values) != len(_CRON_FIELDS):
        return f"it has {len(values)} fields, not 5"
    for value, (name, lowest, highest, words) in zip(values, _CRON_FIELDS, strict=True):
        for term in value.split(","):
            match = _CRON_TERM.fullmatch(term)
            bounds = filter(None, match.groups()) if match else ["?"]
            if not all(bound in words or (bound.isdigit() and lowest <= int(bound) <= highest) for bound in bounds):
                return f"'{term}' is not a {name} ({lowest}-{highest})"
    return None


def _parse_schedule(node: Node, report: DiagnosticCollector) -> Schedule:
    keys = fields(node)
    cron = text(keys.get("cron"))
    if cron and (error := _find_cron_error(cron)):
        report.error(keys["cron"].at, f"invalid cron: {error}", "write 'minute hour day month weekday'")
    return Schedule(cron, text(keys.get("timezone")) or "UTC")


def _parse_input(at: Position, node: Node) -> InputDefinition:
    keys = fields(node)
    return InputDefinition(
        at,
        type=text(keys.get("type")) or "string",
        required=is_true(keys.get("required")),
        default=keys.get("default"),
        options=tuple(map(text, items(keys.get("options")))),
        description=text(keys.get("description")),
    )


def _check_filters(keys: dict[str, Node], report: DiagnosticCollector) -> None:
    for name in _PATTERN_FILTERS:
        ignore_filter = keys.get(f"{name}-ignore")
        if ignore_filter and name in keys:
            # GitHub's parser lets this through, and its service refuses it when the event arrives.
            message = f"'{name}' and '{name}-ignore' cannot be combined, so the workflow cannot run"
            report.warn(ignore_filter.at, message, f"use '!pattern' in '{name}'", FILTER_CONFLICT)
        for pattern in (*items(keys.get(name)), *items(ignore_filter)):
            try:
                patterns.compile_pattern(text(pattern).removeprefix("!"))
            except patterns.PatternError as error:
                report.error(pattern.at, f"invalid pattern: {error}", "escape a literal character with '\\'")


def _parse_trigger(event: str, at: Position, node: Node, report: DiagnosticCollector) -> Trigger:
    if event == "schedule":
        return Trigger(at, schedules=tuple(_parse_schedule(entry, report) for entry in items(node)))
    keys = fields(node)
    if event in ("workflow_call", "workflow_dispatch"):
        outputs = {name: fields(output) for name, output in fields(keys.get("outputs")).items()}
        return Trigger(
            at,
            inputs={key.text: _parse_input(key.at, value) for key, value in pairs(keys.get("inputs"))},
            secrets={name: is_true(fields(spec).get("required")) for name, spec in fields(keys.get("secrets")).items()},
            outputs={name: output["value"] for name, output in outputs.items() if "value" in output},
        )
    _check_filters(keys, report)
    return Trigger(at, {name: tuple(map(text, items(value))) for name, value in keys.items()})


def parse_triggers(node: Node | None, report: DiagnosticCollector) -> dict[str, Trigger]:
    if isinstance(node, Mapping):
        return {key.text: _parse_trigger(key.text, key.at, value, report) for key, value in node.pairs}
    return {text(event): Trigger(event.at) for event in items(node)}
