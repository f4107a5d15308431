"""Parses the text of an expression into a syntax tree."""

import math
import re
from collections.abc import Collection, Iterator
from functools import lru_cache

from msgspec import Struct

from stoker.errors import suggest
from stoker.expressions.values import ExpressionError, Value, normalize_number, to_number

MAX_LENGTH = 21_000
MAX_DEPTH = 50

STATUS_FUNCTIONS = frozenset({"success", "failure", "cancelled", "always"})
_ARITY = {
    "case": (3, 255),
    "contains": (2, 2),
    "endsWith": (2, 2),
    "format": (1, 255),
    "fromJSON": (1, 1),
    "join": (1, 2),
    "startsWith": (2, 2),
    "toJSON": (1, 1),
    "hashFiles": (1, 255),
    "success": (0, 255),
    "failure": (0, 255),
    "cancelled": (0, 0),
    "always": (0, 0),
}
_CANONICAL_NAMES = {name.lower(): name for name in _ARITY}
_RESTRICTED_FUNCTIONS = STATUS_FUNCTIONS | {"hashFiles"}
"""These functions are available only under certain workflow keys."""
_CONTEXTS = frozenset("github env vars job jobs steps runner secrets strategy matrix needs inputs".split())
_KEYWORDS = {"true": True, "false": False, "null": None, "NaN": math.nan, "Infinity": math.inf}
_PRECEDENCE = {"||": 1, "&&": 2, "==": 3, "!=": 3, "<": 4, "<=": 4, ">": 4, ">=": 4}

_STRING = re.compile(r"'(?>(?:[^']|'')*)'")
_OPERATOR = re.compile(r"&&|\|\||[=!<>]=|[()\[\],!<>*]")
_WORD = re.compile(r".[^\s()\[\],.!<>=&|]*")
_NUMBER = re.compile(r".[^\s()\[\],!<>=&|]*")
_NAME = re.compile(r"[A-Za-z_][\w-]*", re.ASCII)


class Expr(Struct, frozen=True):
    """A node of the syntax tree. `kind` is literal, name, call, index, filter (`.*`), `!` or a binary operator."""

    kind: str
    offset: int
    value: Value = None
    args: tuple["Expr", ...] = ()
    depth: int = 1

    def walk(self) -> Iterator["Expr"]:
        """Yield this node and every node below it."""
        yield self
        for arg in self.args:
            yield from arg.walk()


class _Token(Struct):
    """A token of an expression. For an operator, `kind` is the operator itself."""

    kind: str
    offset: int
    text: str
    value: Value = None


def _unexpected_token_error(text: str, offset: int) -> ExpressionError:
    hints = {'"': "strings take single quotes", "'": "is a quote missing?", "=": "compare with '=='", "&": "use '&&'"}
    hint = "expressions do not nest: drop the inner '${{ }}'" if text.startswith("${{") else hints.get(text[0], "")
    return ExpressionError(f"unexpected {text[:40]!r} in expression", offset, hint)


def _read_token(text: str, offset: int, previous: str) -> _Token:
    """Read the token at `offset`. `previous` is the kind of the token before it."""
    first = text[offset]
    if match := _STRING.match(text, offset):
        return _Token("literal", offset, match[0], match[0][1:-1].replace("''", "'"))
    if match := _OPERATOR.match(text, offset):
        return _Token(match[0], offset, match[0])
    if first == "." and previous in ("name", "]", ")", "*"):
        return _Token(".", offset, ".")
    numeric = first in "0123456789+-."
    match = (_NUMBER if numeric else _WORD).match(text, offset)
    assert match
    word = match[0]
    if numeric and not math.isnan(number := to_number(word)):
        return _Token("literal", offset, word, normalize_number(number))
    if word in _KEYWORDS and previous != ".":
        return _Token("literal", offset, word, _KEYWORDS[word])
    if _NAME.fullmatch(word):
        return _Token("name", offset, word)
    raise _unexpected_token_error(word, offset)


def _tokenize(text: str) -> list[_Token]:
    tokens: list[_Token] = []
    offset = 0
    while offset < len(text):
        if text[offset].isspace():
            offset += 1
            continue
        tokens.append(_read_token(text, offset, tokens[-1].kind if tokens else ""))
        offset += len(tokens[-1].text)
    return tokens


def _too_deep_error(offset: int) -> ExpressionError:
    return ExpressionError(f"expression nests deeper than {MAX_DEPTH} levels", offset, "split it up")


def _make_node(kind: str, offset: int, *args: Expr, value: Value = None) -> Expr:
    depth = 1 + max((arg.depth for arg in args), default=0)
    if depth > MAX_DEPTH:
        raise _too_deep_error(offset)
    return Expr(kind, offset, value, args, depth)


class _Parser:
    """A recursive-descent parser that handles binary operators by precedence climbing."""

    def __init__(self, tokens: list[_Token]) -> None:
        self.tokens = tokens
        self.position = 0
        self.nesting = 0

    def peek(self) -> str:
        """Return the kind of the next token, or an empty string at the end."""
        return self.tokens[self.position].kind if self.position < len(self.tokens) else ""

    def expect(self, *kinds: str) -> _Token:
        """Consume the next token, which must be of one of these kinds."""
        if not self.peek():
            last = self.tokens[-1]
            raise ExpressionError(f"expression ends too early, after {last.text[:40]!r}", last.offset)
        token = self.tokens[self.position]
        if token.kind not in kinds:
            raise _unexpected_token_error(token.text, token.offset)
        self.position += 1
        return token

    def accept(self, kind: str) -> bool:
        """Consume the next token if it is of this kind. Return True if it was."""
        if self.peek() != kind:
            return False
        self.position += 1
        return True

    def parse_binary(self, min_precedence: int = 1) -> Expr:
        left = self.parse_unary()
        while _PRECEDENCE.get(self.peek(), 0) >= min_precedence:
            kind = self.peek()
            operands = [left]
            while self.accept(kind):
                operands.append(self.parse_binary(_PRECEDENCE[kind] + 1))
                if kind not in ("&&", "||"):  # only these two chain without adding depth
                    break
            left = _make_node(kind, left.offset, *operands)
        return left

    def parse_unary(self) -> Expr:
        token = self.expect("!", "literal", "name", "(")
        if token.kind == "literal":
            return Expr("literal", token.offset, token.value)
        self.nesting += 1
        if self.nesting > 2 * MAX_DEPTH:
            raise _too_deep_error(token.offset)
        node = (
            _make_node("!", token.offset, self.parse_unary())
            if token.kind == "!"
            else self.parse_postfix(self.parse_primary(token))
        )
        self.nesting -= 1
        return node

    def parse_primary(self, token: _Token) -> Expr:
        if token.kind == "(":
            inner = self.parse_binary()
            self.expect(")")
            return inner
        if not self.accept("("):
            return Expr("name", token.offset, token.text)
        name = _CANONICAL_NAMES.get(token.text.lower())
        if name is None:
            raise ExpressionError(f"unknown function '{token.text}'", token.offset, suggest(token.text, _ARITY))
        args = []
        if not self.accept(")"):
            args.append(self.parse_binary())
            while self.expect(",", ")").kind == ",":
                args.append(self.parse_binary())
        min_args, max_args = _ARITY[name]
        if not min_args <= len(args) <= max_args:
            wanted = min_args if min_args == max_args else f"{min_args} to {max_args}"
            raise ExpressionError(f"{name}() takes {wanted} arguments, not {len(args)}", token.offset)
        if name == "case" and len(args) % 2 == 0:
            raise ExpressionError("case() takes an odd number of arguments", token.offset, "end it with a default")
        return _make_node("call", token.offset, *args, value=name)

    def parse_postfix(self, node: Expr) -> Expr:
        while self.peek() in (".", "["):
            dotted = self.expect(".", "[").kind == "."
            if self.accept("*"):
                node = _make_node("filter", node.offset, node)
            elif dotted:
                key = self.expect("name")
                node = _make_node("index", node.offset, node, Expr("literal", key.offset, key.text))
            else:
                node = _make_node("index", node.offset, node, self.parse_binary())
            if not dotted:
                self.expect("]")
        return node


@lru_cache(maxsize=4096)
def parse(text: str) -> Expr:
    """Parse an expression, written without `${{ }}`. An empty one gives null."""
    if len(text) > MAX_LENGTH:
        raise ExpressionError(f"expression is longer than {MAX_LENGTH:,} characters")
    parser = _Parser(_tokenize(text))
    if not parser.tokens:
        return Expr("literal", 0)
    tree = parser.parse_binary()
    if parser.peek():
        parser.expect()
    return tree


def find_unavailable(tree: Expr, available: Collection[str]) -> Iterator[ExpressionError]:
    """Yield an error for each use of a context, a status function or hashFiles that is not in `available`."""
    known = {name.lower() for name in available}
    for node in tree.walk():
        if node.kind == "name" and node.value.lower() not in known:
            contexts = sorted(set(available) - _RESTRICTED_FUNCTIONS)
            if node.value.lower() in _CONTEXTS:
                hint = f"available here: {', '.join(contexts) or 'none'}"
                yield ExpressionError(f"the '{node.value}' context is not available here", node.offset, hint)
            else:
                yield ExpressionError(f"unknown context '{node.value}'", node.offset, suggest(node.value, contexts))
        elif node.kind == "call" and node.value in _RESTRICTED_FUNCTIONS and node.value.lower() not in known:
            place = "a step" if node.value == "hashFiles" else "an 'if'"
            yield ExpressionError(f"{node.value}() is not available here", node.offset, f"use it in {place}")


def calls_status_function(tree: Expr) -> bool:
    """Return whether the expression calls success(), failure(), cancelled() or always()."""
    return any(node.kind == "call" and node.value in STATUS_FUNCTIONS for node in tree.walk())
