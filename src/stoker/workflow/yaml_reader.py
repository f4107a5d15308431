"""Reads YAML text into nodes, with the types of YAML 1.2's core schema."""

import math
import re
from collections.abc import Iterator
from typing import Any

import yaml

from stoker.expressions.values import Value, fold_case, normalize_number
from stoker.workflow.diagnostics import DiagnosticCollector
from stoker.workflow.nodes import Mapping, Node, Position, Scalar, Sequence, Template

MAX_SIZE = 1024 * 1024
MAX_NODES = 50_000
MAX_TEXT = 5 * MAX_SIZE
MAX_DEPTH = 50

_TAG = "tag:yaml.org,2002:"
_PLAIN = re.compile(
    r"(?P<null>~|null|Null|NULL|)|(?P<bool>true|True|TRUE|false|False|FALSE)"
    r"|(?P<int>[-+]?\d+|0x[0-9a-fA-F]{1,255}|0o[0-7]{1,255})"
    r"|(?P<float>[-+]?(?:\.\d+|\d+(?:\.\d*)?)(?:[eE][-+]?\d+)?|[-+]?\.(?:inf|Inf|INF)|\.(?:nan|NaN|NAN))",
    re.ASCII,
)
# GitHub takes control characters, such as those of colour codes. LibYAML does not, so it gets stand-ins for them.
_TO_STAND_INS = {code: 0x10FF00 + code for code in (*range(1, 9), 11, 12, *range(14, 32), 127)}
_FROM_STAND_INS = {stand_in: code for code, stand_in in _TO_STAND_INS.items()}
_HINTS = {
    "cannot start any token": "indent with spaces, not tabs, and quote a value that starts with '@', '%' or '`'",
    "mapping values are not allowed": "check the indentation, and quote a value that holds ': '",
    "alphabetic or numeric": "quote a value that starts with '*' or '&'",
    "tab character": "indent with spaces, not tabs",
}


class _UnreadableError(Exception):
    """The rest of the file cannot be read. The reason has been reported."""


def _convert_scalar(kind: str, text: str) -> Value:
    match kind:
        case "null":
            return None
        case "bool":
            return text[0] in "tT"
        case "int" if text[:2] in ("0x", "0o"):
            return normalize_number(float(int(text, 0)))
        case "float" if text[-1] in "nN":
            return math.nan
    return normalize_number(float(text.lower().replace(".inf", "inf")))


class _NodeBuilder:
    """Builds nodes from PyYAML's events, and limits how far aliases may expand."""

    def __init__(self, events: Iterator[Any], report: DiagnosticCollector, allows_anchors: bool) -> None:
        self.events = events
        self.allows_anchors = allows_anchors
        self.report = report
        self.anchors: dict[str, tuple[Node, int, int, int]] = {}  # node, node count, text length, height
        self.count = 0
        self.text_length = 0
        self.deepest = 0

    def fatal_error(self, at: Position, message: str, hint: str) -> _UnreadableError:
        """Report an error, and return the exception that stops the reading."""
        self.report.error(at, message, hint)
        return _UnreadableError()

    def count_against_limits(self, at: Position, nodes: int, text: int, depth: int) -> None:
        """Count nodes, text and depth against the limits, and stop if one is exceeded."""
        self.count += nodes
        self.text_length += text
        self.deepest = max(self.deepest, depth)
        if self.count > MAX_NODES:
            raise self.fatal_error(at, f"more than {MAX_NODES:,} values once aliases are expanded", "split the file")
        if self.text_length > MAX_TEXT:
            raise self.fatal_error(
                at, f"more than {MAX_TEXT >> 20} MiB of text once aliases are expanded", "split the file"
            )
        if depth > MAX_DEPTH:
            raise self.fatal_error(at, f"values nest deeper than {MAX_DEPTH} levels", "flatten them")

    def read_node(self, event: Any, depth: int) -> Node:
        at = _position(event.start_mark)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self.anchors:
                hint = f"define '&{event.anchor}' earlier, or quote a value that starts with '*'"
                raise self.fatal_error(at, f"unknown alias '*{event.anchor}'", hint)
            node, size, text, height = self.anchors[event.anchor]
            self.count_against_limits(at, size, text, depth + height)
            return node
        count, text, deepest, self.deepest = self.count, self.text_length, self.deepest, 0
        if isinstance(event, yaml.ScalarEvent):
            self.count_against_limits(at, 1, len(event.value), depth)
            node = self.read_scalar(event, at)
        else:
            self.count_against_limits(at, 1, 0, depth + 1)
            children = []
            while not isinstance(child := next(self.events), yaml.CollectionEndEvent):
                children.append(self.read_node(child, depth + 1))
            is_list = isinstance(event, yaml.SequenceStartEvent)
            node = Sequence(at, tuple(children)) if is_list else self.build_mapping(children, at)
        if event.anchor:
            if not self.allows_anchors:
                self.report.error(at, "GitHub allows anchors only in workflows", "repeat the value")
            self.anchors[event.anchor] = node, self.count - count, self.text_length - text, self.deepest - depth
        self.deepest = max(deepest, self.deepest)
        return node

    def read_scalar(self, event: Any, at: Position) -> Node:
        event.value = event.value.translate(_FROM_STAND_INS)
        plain = None if event.style else _PLAIN.fullmatch(event.value)
        kind = plain.lastgroup if plain else None
        if event.tag == _TAG + "str":
            kind = None
        elif event.tag and (tag := event.tag.removeprefix(_TAG)) != kind and (tag, kind) != ("float", "int"):
            hint = "drop the tag, or quote a value that starts with '!'"
            self.report.error(at, f"the YAML tag '{event.tag.replace(_TAG, '!!')}' does not fit this value", hint)
        if kind:
            return Scalar(at, _convert_scalar(kind, event.value))
        return Template(at, event.value) if "${{" in event.value else Scalar(at, event.value)

    def build_mapping(self, children: list[Node], at: Position) -> Mapping:
        pairs: dict[str, tuple[Scalar | Template, Node]] = {}
        for key, value in zip(children[::2], children[1::2], strict=True):
            if not isinstance(key, Scalar | Template):
                self.report.error(key.at, "a key must be text", "an expression starts with '${{'; quote other braces")
            elif key.text == "<<":
                self.report.error(key.at, "GitHub does not merge with '<<'", "alias a whole value, or repeat the keys")
            elif (name := fold_case(key.text)) in pairs:
                self.report.error(key.at, f"'{key.text}' is already defined", f"see line {pairs[name][0].at.line}")
            else:
                unique = isinstance(key, Scalar)  # `${{ insert }}` may repeat
                pairs[name if unique else f"{name}\0{len(pairs)}"] = key, value
        return Mapping(at, tuple(pairs.values()))


def _position(mark: Any) -> Position:
    return Position(mark.line + 1, mark.column + 1)


def read(source: str, report: DiagnosticCollector, allows_anchors: bool = True) -> Node | None:
    """Return the file's single document, or None if it is not valid YAML."""
    start = Position(1, 1)
    if len(source) > MAX_SIZE:
        report.error(start, f"the file is larger than {MAX_SIZE >> 20} MiB", "split it, or move scripts to files")
        return None
    events = yaml.parse(source.translate(_TO_STAND_INS), yaml.CBaseLoader)
    builder = _NodeBuilder(events, report, allows_anchors)
    root = None
    try:
        for event in events:
            if isinstance(event, yaml.NodeEvent):
                if root is not None:
                    raise builder.fatal_error(_position(event.start_mark), "a second YAML document", "remove the '---'")
                root = builder.read_node(event, 0)
    except _UnreadableError:
        return None
    except yaml.MarkedYAMLError as error:
        hint = next((hint for cause, hint in _HINTS.items() if cause in str(error.problem)), "")
        if not hint and error.context_mark:
            hint = f"check the indentation and quotes from line {error.context_mark.line + 1} on"
        report.error(_position(error.problem_mark), f"invalid YAML: {error.problem}", hint)
        return None
    except yaml.reader.ReaderError as error:
        before = source.translate(_TO_STAND_INS).encode()[: error.position].decode(errors="ignore")
        at = Position(before.count("\n") + 1, len(before) - before.rfind("\n"))
        report.error(at, f"invalid YAML: {error.reason}", "remove it, and save the file as UTF-8")
        return None
    if root is None:
        report.error(start, "the file is empty", "fill it in, or remove it")
    return root
