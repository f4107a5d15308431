"""The nodes of a YAML file: typed values that know their position and are not yet evaluated."""

from collections.abc import Iterator
from typing import TypeAlias

from msgspec import Struct

from stoker.expressions.values import to_text


class Position(Struct, frozen=True, order=True, array_like=True, gc=False):
    """A place in a file. Lines and columns count from 1."""

    line: int
    column: int


class Scalar(Struct, frozen=True, tag=True, array_like=True):
    """A string without expressions, a boolean, a number or null."""

    at: Position
    value: str | bool | int | float | None

    @property
    def text(self) -> str:
        return to_text(self.value)


class Template(Struct, frozen=True, tag=True, array_like=True):
    """A string that holds `${{ }}`."""

    at: Position
    text: str


class Sequence(Struct, frozen=True, tag=True, array_like=True):
    """A YAML list."""

    at: Position
    items: tuple["Node", ...]


class Mapping(Struct, frozen=True, tag=True, array_like=True):
    """A YAML mapping, with its keys in the order of the file."""

    at: Position
    pairs: tuple[tuple[Scalar | Template, "Node"], ...]


Node: TypeAlias = Scalar | Template | Sequence | Mapping


def pairs(node: Node | None) -> tuple[tuple[Scalar | Template, Node], ...]:
    return node.pairs if isinstance(node, Mapping) else ()


def fields(node: Node | None) -> dict[str, Node]:
    """Return a mapping's values by key. Any other node gives an empty dict."""
    return {key.text: value for key, value in pairs(node)}


def items(node: Node | None) -> tuple[Node, ...]:
    """Return the elements of a list. A single value counts as a list of one."""
    if node is None:
        return ()
    return node.items if isinstance(node, Sequence) else (node,)


def text(node: Node | None) -> str:
    """Return the unevaluated text of a scalar or a template. Any other node gives an empty string."""
    return node.text if isinstance(node, Scalar | Template) else ""


def is_true(node: Node | None) -> bool:
    return isinstance(node, Scalar) and node.value is True


def walk(node: Node) -> Iterator[Node]:
    """Yield a node and every node in it, keys included."""
    yield node
    if isinstance(node, Sequence):
        for item in node.items:
            yield from walk(item)
    for key, value in pairs(node):
        yield key
        yield from walk(value)
