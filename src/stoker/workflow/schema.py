"""The shapes that a node can be validated against. `grammar` uses them to define workflows and actions."""

from collections.abc import Callable, Collection
from typing import TypeAlias

from msgspec import Struct

from stoker.errors import suggest
from stoker.expressions import syntax, template
from stoker.expressions.values import ExpressionError
from stoker.workflow.diagnostics import DiagnosticCollector
from stoker.workflow.nodes import Mapping, Node, Scalar, Sequence, Template


class Text(Struct, frozen=True):
    """Any scalar, read as text."""

    may_be_empty: bool = True
    choices: Collection[str] = ()


class Typed(Struct, frozen=True):
    """A boolean, a number or null, as YAML types it."""

    description: str
    types: tuple[type, ...]


class ListOf(Struct, frozen=True):
    """A list whose items all have one shape."""

    item: "Shape"


class Keys(Struct, frozen=True):
    """A mapping with `known` keys and, if `others` is set, any further ones."""

    known: dict[str, "Shape"] = {}
    required: tuple[str, ...] = ()
    others: "Shape | None" = None
    lenient: bool = False
    """GitHub ignores an unknown key here, so it is only warned about."""


class Either(Struct, frozen=True):
    """One of several shapes. The first that fits the node's kind (scalar, list or mapping) applies."""

    shapes: tuple["Shape", ...]


class Variant(Struct, frozen=True):
    """A mapping whose shape depends on its content."""

    pick: Callable[[Mapping], Keys]


class WithContexts(Struct, frozen=True):
    """A shape in which expressions are allowed at any depth, and may also use the contexts in `names`."""

    names: frozenset[str]
    shape: "Shape"


class IfExpression(Struct, frozen=True):
    """An expression with or without `${{ }}`."""

    when_bare: frozenset[str] = frozenset()
    """Further contexts that it may use only without them."""


class Anything(Struct, frozen=True):
    """Any value."""


Shape: TypeAlias = Text | Typed | ListOf | Keys | Either | Variant | WithContexts | IfExpression | Anything


def _describe(shape: Shape) -> str:
    match shape:
        case Typed():
            return shape.description
        case ListOf():
            return "a list"
        case Keys() | Variant():
            return "a mapping"
        case Either():
            return " or ".join(map(_describe, shape.shapes))
        case WithContexts():
            return _describe(shape.shape)
    return "text"


def _fits(node: Node, shape: Shape) -> bool:
    """Return whether a node is of the kind that a shape expects. Its contents are not checked."""
    match shape:
        case Anything():
            return True
        case Typed():
            return isinstance(node, Scalar) and type(node.value) in shape.types
        case ListOf():
            return isinstance(node, Sequence)
        case Keys() | Variant():
            return isinstance(node, Mapping)
        case Either():
            return any(_fits(node, option) for option in shape.shapes)
        case WithContexts():
            return _fits(node, shape.shape)
    return isinstance(node, Scalar)


class Validator:
    """Validates nodes against shapes. Invalid values are reported and left out, so later checks see only valid ones."""

    def __init__(self, report: DiagnosticCollector) -> None:
        self.report = report

    def check(self, node: Node, shape: Shape, name: str, names: frozenset[str] = frozenset()) -> Node | None:
        """Return the valid part of a node, or None.

        `name` is what messages call the node, and `names` holds the contexts and functions that its expressions may
        use.
        """
        if isinstance(shape, WithContexts):
            return self.check(node, shape.shape, name, names | shape.names)
        if isinstance(node, Template):
            constant = self._as_constant(node)
            if constant is None:
                return self._check_template(node, shape, name, names)
            node = constant
        if not _fits(node, shape):
            found = "a list" if isinstance(node, Sequence) else "a mapping"
            if isinstance(node, Scalar):
                found = "nothing" if node.value is None else repr(node.text[:40])
            quoted = isinstance(shape, Typed) and isinstance(node, Scalar) and isinstance(node.value, str)
            hint = "write it without quotes" if quoted else "check the indentation"
            self.report.error(node.at, f"{name} must be {_describe(shape)}, not {found}", hint)
            return None
        match node, shape:
            case _, Either(shapes):
                return self.check(node, next(option for option in shapes if _fits(node, option)), name, names)
            case Sequence(), ListOf() | Anything():
                item_shape = shape.item if isinstance(shape, ListOf) else shape
                checked = (self.check(item, item_shape, f"an entry of {name}", names) for item in node.items)
                return Sequence(node.at, tuple(item for item in checked if item is not None))
            case Mapping(), Variant(pick):
                return self._check_mapping(node, pick(node), name, names)
            case Mapping(), Keys() | Anything():
                return self._check_mapping(node, shape if isinstance(shape, Keys) else Keys(others=shape), name, names)
            case Scalar(), Text():
                return self._check_text(node, shape, name)
            case Scalar(), IfExpression():
                return node if self._check_expression(node, node.text, names | shape.when_bare) else None
        return node

    def _check_text(self, node: Scalar, shape: Text, name: str) -> Node | None:
        if shape.choices and node.text not in shape.choices:
            self.report.error(node.at, f"{node.text[:60]!r} is not valid as {name}", suggest(node.text, shape.choices))
        elif not node.text and not shape.may_be_empty:
            self.report.error(node.at, f"{name} cannot be empty", "give it a value, or remove it")
        else:
            return node
        return None

    def _check_mapping(self, node: Mapping, shape: Keys, name: str, names: frozenset[str]) -> Node:
        kept = []
        for key, value in node.pairs:
            expected = shape.known.get(key.text, shape.others)
            if isinstance(key, Template):
                inserts = names and key.text.replace(" ", "") == "${{insert}}"
                if not inserts and self._check_template(key, Text(), "a key", names) is None:
                    continue
                expected = shape if inserts else expected or Anything()
            elif not key.text:
                self.report.error(key.at, f"{name} has an empty key", "name it")
                continue
            if expected is None and shape.lenient:
                message = f"the unknown key '{key.text}' in {name} is ignored"
                self.report.warn(key.at, message, suggest(key.text, shape.known), "ignored-key")
            elif expected is None:
                self.report.error(key.at, f"unknown key '{key.text}' in {name}", suggest(key.text, shape.known))
            elif (checked := self.check(value, expected, f"'{key.text}'", names)) is not None:
                kept.append((key, checked))
        if not any(isinstance(key, Template) for key, _ in node.pairs):
            given = {key.text for key, _ in node.pairs}
            for missing in (key for key in shape.required if key not in given):
                self.report.error(node.at, f"{name} lacks '{missing}'", f"add '{missing}:'")
        return Mapping(node.at, tuple(kept))

    @staticmethod
    def _as_constant(node: Template) -> Scalar | None:
        """Return `${{ 'text' }}` as plain text, which is allowed anywhere. Any other template gives None."""
        try:
            tree = syntax.parse(template.sole_expression(node.text) or "")
        except ExpressionError:
            return None
        return Scalar(node.at, tree.value) if tree.kind == "literal" and isinstance(tree.value, str) else None

    def _check_template(self, node: Template, shape: Shape, name: str, names: frozenset[str]) -> Node | None:
        if not names:
            hint = "write the value without '${{ }}'"
            self.report.error(node.at, f"{name} cannot hold an expression", hint, "expression")
            return None
        try:
            valid = [self._check_expression(node, source, names) for source in template.split(node.text)[1::2]]
            if all(valid) and isinstance(shape, IfExpression):
                syntax.parse(template.as_expression(node.text))
        except ExpressionError as error:
            self._report_error(node, node.text, error)
            return None
        return node if all(valid) else None

    def _check_expression(self, node: Node, source: str, names: frozenset[str]) -> bool:
        try:
            errors = list(syntax.find_unavailable(syntax.parse(source), names))
        except ExpressionError as error:
            errors = [error]
        for found in errors:
            self._report_error(node, source, found)
        return not errors

    def _report_error(self, node: Node, source: str, error: ExpressionError) -> None:
        self.report.error(self.report.locate(node.at, source, error.offset), error.message, error.hint, "expression")
