"""Properties that hold for any expression, filter pattern or matrix."""

import itertools
import re

from hypothesis import given
from hypothesis import strategies as st
from support.seeded import seeded

from stoker.checks.analysis import symbolic
from stoker.expressions import syntax, template
from stoker.expressions.evaluator import ExpressionScope, evaluate
from stoker.expressions.values import ExpressionError, truthy
from stoker.workflow import matrix, patterns

PRECEDENCE = {"||": 1, "&&": 2, "==": 3, "!=": 3, "<": 4, ">=": 4}
TEXT = st.text("'}{$ aB\n", max_size=6)
TREES = st.recursive(
    st.sampled_from(["a", "b", "c"]).map(lambda name: ("name", name))
    | (TEXT | st.integers(-9, 9) | st.booleans() | st.none()).map(lambda value: ("literal", value)),
    lambda inner: (
        st.tuples(st.sampled_from(list(PRECEDENCE)), inner, inner)
        | st.tuples(st.just("!"), inner)
        | st.tuples(st.just("contains"), inner, inner)
    ),
    max_leaves=10,
)
VALUES = st.sampled_from([None, True, False, 0, 1, "", "a", "1"])


def to_source(tree, min_precedence=0, always=False):
    """Write a tree as an expression, with the brackets that precedence needs or, with `always`, with all of them."""
    kind, *args = tree
    if kind == "literal" and isinstance(args[0], str):
        return "'" + args[0].replace("'", "''") + "'"
    if kind in ("name", "literal"):
        return "null" if args[0] is None else str(args[0]).lower()
    if kind == "!":
        return f"!{to_source(args[0], 5, always)}"
    if kind == "contains":
        return f"CONTAINS({', '.join(to_source(arg, 0, always) for arg in args)})"
    text = f"{to_source(args[0], PRECEDENCE[kind], always)} {kind} {to_source(args[1], PRECEDENCE[kind] + 1, always)}"
    return f"({text})" if always or PRECEDENCE[kind] < min_precedence else text


def to_tree(node):
    """Convert a parsed expression to the form of a generated tree, in which operators associate to the left."""
    if node.kind in ("name", "literal"):
        return node.kind, node.value
    tree = node.value or node.kind, *map(to_tree, node.args[:2])
    for arg in node.args[2:]:
        tree = node.kind, tree, to_tree(arg)
    return tree


@seeded(150)
@given(TREES, st.booleans())
def test_an_expression_parses_to_the_tree_that_was_written(tree, always):
    source = to_source(tree, always=always)
    assert repr(to_tree(syntax.parse(source))) == repr(tree)
    assert template.split(f"}}}} ${{{{ {source} }}}} '") == ("}} ", source, " '")


@seeded(150)
@given(TREES, VALUES, VALUES, VALUES)
def test_partial_evaluation_agrees_with_full_evaluation(tree, a, b, c):
    node = syntax.parse(to_source(tree))
    value = evaluate(node, ExpressionScope({"a": a, "b": b, "c": c}))
    assert repr(symbolic.evaluate_partially(node, {"a": a, "b": b, "c": c})) == repr(value)
    assert symbolic.decide_condition(node, {"a": a}) in (None, truthy(value))


@seeded(200)
@given(st.lists(st.sampled_from([*"()[].,!*'-1 a", "&&", "==", "0x", "e9", "format", "'{0}'", "fromJSON", "é"])))
def test_any_text_is_a_value_or_a_located_error(pieces):
    source = "".join(pieces)
    try:
        evaluate(syntax.parse(source), ExpressionScope({"a": [{"a": 1}]}))
    except ExpressionError as error:
        assert 0 <= error.offset < len(source)


AS_REGEX = {"a": "a", "b": "b", "/": "/", ".": r"\.", "*": "[^/]*", "**": ".*", "**/": "(?:.*/)?", r"\*": r"\*"}
AS_REGEX |= {"a?": "a?", "b+": "b+", "[a-b]": "[a-b]", "[ab]+": "[ab]+"}
PATTERNS = st.lists(st.sampled_from(list(AS_REGEX)), min_size=1, max_size=5).filter(
    lambda parts: not any(a.endswith("*") and b[0] in "*/"[: len(a)] for a, b in itertools.pairwise(parts))
)
NAMES = ["".join(name) for length in range(5) for name in itertools.product("ab/*", repeat=length)]


@seeded(100)
@given(PATTERNS)
def test_a_pattern_matches_what_its_regular_expression_does(parts):
    regex = re.compile("".join(map(AS_REGEX.get, parts)))
    assert [name for name in NAMES if patterns.matches("".join(parts), name)] == list(filter(regex.fullmatch, NAMES))


@seeded(50)
@given(st.lists(st.tuples(st.booleans(), PATTERNS.map("".join)), max_size=4), st.sampled_from(NAMES))
def test_the_last_matching_pattern_decides(rules, name):
    verdicts = [not negated for negated, pattern in rules if patterns.matches(pattern, name)]
    filters = [f"!{pattern}" if negated else pattern for negated, pattern in rules]
    assert patterns.selects(filters, name) == any(verdicts[-1:])


@seeded(50)
@given(st.lists(st.dictionaries(st.sampled_from("xyz"), st.integers(0, 2), min_size=1), max_size=4))
def test_exclude_removes_exactly_the_legs_that_it_describes(entries):
    every = [dict(zip("xyz", values, strict=True)) for values in itertools.product(range(3), repeat=3)]
    axes = {axis: [0, 1, 2] for axis in "xyz"}
    kept = [leg for leg in every if not any(entry.items() <= leg.items() for entry in entries)]
    assert [combination.values for combination in matrix.expand(axes | {"exclude": entries})] == kept
