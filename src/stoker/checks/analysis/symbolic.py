"""Evaluates expressions as far as the files allow.

A value that is known only during a run becomes an `Unknown`, which records where it comes from.
"""

import re
import zlib
from collections.abc import Iterable, Iterator
from typing import TypeAlias

from stoker.expressions import syntax, template
from stoker.expressions.evaluator import ExpressionScope, NotYetKnown, Pending, evaluate
from stoker.expressions.syntax import Expr
from stoker.expressions.values import ExpressionError, Value, find_key, is_primitive, to_text, truthy
from stoker.workflow.nodes import Mapping, Node, Scalar, Sequence, Template

Contexts: TypeAlias = dict[str, Value]

_EMPTY_SCOPE = ExpressionScope({})
_PLACEHOLDER = re.compile(r"\{(\d{1,3})\}|(\{)\{|(\})\}")
_CONVERSIONS = ("toJSON", "fromJSON", "join", "format")
_MAX_WHAT = 300
_MAX_PARTS = 64


class Unknown(Pending, frozen=True):
    """A symbolic value. Two that have the same `what` are equal throughout a run, unless they vary."""

    varies: bool = False
    """Whether it may differ from one leg to the next."""
    known: dict[str, Value] = {}
    """Those of its properties that are known."""
    pieces: tuple[Value, ...] = ()
    """If set, the value is the concatenation of these."""
    origins: tuple[Value, ...] = ()
    """If set, the value is one of these, or is converted from them."""
    is_outsider: bool = False
    """Whether it is an outsider's name, which equals nothing that the project can name."""


class _Filtered(list[Value]):
    """The result of the `.*` filter. A further index applies to each of its elements."""


def symbolic_text(value: Value) -> str:
    """Return a value as text, with `${{ }}` around its unknown parts."""
    if isinstance(value, Unknown):
        return "".join(map(symbolic_text, value.pieces)) if value.pieces else f"${{{{ {value.what} }}}}"
    return to_text(value)


def known_text(value: Value, gap: str = "") -> str:
    """Return the text that a value is certain to hold, with `gap` in place of its unknown parts."""
    if isinstance(value, Unknown):
        return "".join(known_text(piece, gap) for piece in value.pieces) if value.pieces else gap
    return to_text(value)


def sources(value: Value) -> Iterator[Value]:
    """Yield every value whose text may end up in this one."""
    if isinstance(value, Unknown):
        yield from (*value.pieces, *value.origins) or (value,)
        for piece in value.pieces:
            yield from piece.origins if isinstance(piece, Unknown) else ()
    elif is_primitive(value):
        yield value
    else:
        for child in value.values() if isinstance(value, dict) else value:
            yield from sources(child)


def is_fully_known(value: Value) -> bool:
    """Return whether a value, and everything in it, is known before the run."""
    if isinstance(value, dict):
        return all(map(is_fully_known, value.values()))
    if isinstance(value, list):
        return all(map(is_fully_known, value))
    return not isinstance(value, Unknown)


def varies(value: Value) -> bool:
    return isinstance(value, Unknown) and value.varies


def _derived(kind: str, args: list[Value], origins: Iterable[Value] = ()) -> Unknown:
    """Return the unknown result of applying the operation `kind` to `args`."""
    what = f"{kind}({', '.join(arg.what if isinstance(arg, Unknown) else repr(arg) for arg in args)})"
    if len(what) > _MAX_WHAT:  # values that are handed down through calls would otherwise grow without bound
        what = f"{kind}(#{zlib.crc32(what.encode(errors='replace')):x})"
    flat = [source for origin in origins for source in sources(origin)]
    return Unknown(what, any(map(varies, args)), origins=tuple(flat[:_MAX_PARTS]))


def concatenate(values: list[Value]) -> Value:
    """Concatenate values as text. The result is an `Unknown` if any of them is."""
    pieces: list[Value] = []
    for value in values:
        pieces += value.pieces if isinstance(value, Unknown) and value.pieces else [value]
    if len(pieces) > syntax.MAX_LENGTH or sum(len(symbolic_text(piece)) for piece in pieces) > 4 * syntax.MAX_LENGTH:
        return Unknown("a long text", varies=True)
    if not any(isinstance(piece, Unknown) for piece in pieces):
        return "".join(map(to_text, pieces))
    whole = _derived("text", [piece for piece in pieces if piece != ""])
    return Unknown(whole.what, whole.varies, pieces=tuple(pieces))


def _evaluate_index(base: Value, key: Value) -> Value:
    if isinstance(key, Unknown):
        return _derived("index", [base, key])
    if isinstance(base, _Filtered):
        return _Filtered(found for item in base if (found := _evaluate_index(item, key)) is not None)
    name = to_text(key)
    if isinstance(base, Unknown):
        if (found := find_key(base.known, name)) is not None:
            return base.known[found]
        return Unknown(f"{base.what}.{name.lower()}", base.varies)
    if isinstance(base, dict):
        return base.get(find_key(base, name) or "")
    return base[int(key)] if isinstance(base, list) and key in range(len(base)) else None


def _evaluate_logical(node: Expr, contexts: Contexts) -> Value:
    """Evaluate `&&` or `||`, some of whose operands may be unknown."""
    decisive, candidates = node.kind == "||", list[Value]()
    for arg in node.args:
        value = evaluate_partially(arg, contexts)
        if isinstance(value, Unknown):
            candidates.append(value)
        elif truthy(value) == decisive:
            break
    if not candidates:
        return value
    if value is not candidates[-1]:
        candidates.append(value)
    if len(candidates) == 1:
        return value
    return _derived("either" if decisive else "both", candidates, candidates if decisive else [value])


def _evaluate_format(pattern: str, args: list[Value]) -> Value:
    values: list[Value] = []
    position = 0
    for match in _PLACEHOLDER.finditer(pattern):
        given = args[int(match[1]) : int(match[1]) + 1] if match[1] else [match[2] or match[3]]
        values += [pattern[position : match.start()], *given]
        position = match.end()
    return concatenate([*values, pattern[position:]])


def evaluate_partially(node: Expr, contexts: Contexts) -> Value:
    """Evaluate an expression as far as possible.

    The result of a status function is looked up in `contexts`, under a name such as `success()`.
    """
    match node.kind:
        case "literal":
            return node.value
        case "name":
            name = node.value.lower()
            return contexts.get(name, Unknown(name, varies=True))
        case "&&" | "||":
            return _evaluate_logical(node, contexts)
        case "call" if node.value in syntax.STATUS_FUNCTIONS:
            return node.value == "always" or contexts.get(f"{node.value}()", Unknown(f"{node.value}()"))
    args = [evaluate_partially(arg, contexts) for arg in node.args]
    kind = node.value or node.kind
    if kind == "index":
        return _evaluate_index(*args)
    if kind == "filter" and isinstance(args[0], list) and not isinstance(args[0], _Filtered):
        return _Filtered(args[0])
    if kind == "filter":
        return _evaluate_index(args[0] if isinstance(args[0], Unknown) else _derived("each", args), "*")
    if kind == "format" and isinstance(args[0], str):
        return _evaluate_format(args[0], args[1:])
    if kind == "hashFiles":
        return _derived(kind, args)
    unknown = [arg for arg in args if isinstance(arg, Unknown)]
    if kind in ("==", "!=", "contains", "startsWith") and any(arg.is_outsider for arg in unknown):
        return kind == "!="
    if not unknown:
        literals = tuple(Expr("literal", 0, arg) for arg in args)
        try:
            return evaluate(Expr(node.kind, 0, node.value, literals), _EMPTY_SCOPE)
        except (ExpressionError, NotYetKnown):
            pass
    if kind == "case":
        return _derived(kind, args, [*args[1::2], args[-1]])
    return _derived(kind, args, args if kind in _CONVERSIONS else ())


def decide_condition(node: Expr, contexts: Contexts) -> bool | None:
    """Return whether a condition is true, or None if that depends on an unknown value."""
    if node.kind in ("&&", "||"):
        answers = {decide_condition(arg, contexts) for arg in node.args}
        decisive = node.kind == "||"
        if decisive in answers:
            return decisive
        return None if None in answers else not decisive
    if node.kind == "!":
        answer = decide_condition(node.args[0], contexts)
        return None if answer is None else not answer
    value = evaluate_partially(node, contexts)
    return None if isinstance(value, Unknown) else truthy(value)


def evaluate_node_partially(node: Node | None, contexts: Contexts) -> Value:
    """Evaluate a workflow node, and everything in it, as far as possible."""
    match node:
        case Scalar():
            return node.value
        case Template():
            if (source := template.sole_expression(node.text)) is not None:
                return evaluate_partially(syntax.parse(source), contexts)
            parts = enumerate(template.split(node.text))
            return concatenate(
                [evaluate_partially(syntax.parse(part), contexts) if i % 2 else part for i, part in parts]
            )
        case Sequence():
            values = []
            for item in node.items:
                value = evaluate_node_partially(item, contexts)
                values += value if isinstance(item, Template) and isinstance(value, list) else [value]
            return values
        case Mapping() if any(isinstance(key, Template) for key, _ in node.pairs):
            return Unknown("a mapping with computed keys", varies=True)
        case Mapping():
            return {key.text: evaluate_node_partially(item, contexts) for key, item in node.pairs}
    return None
