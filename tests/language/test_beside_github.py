"""Compares Stoker's evaluator with GitHub's on generated expressions. `.ci/setup/language.sh` installs GitHub's."""

import json
import random
import re
import subprocess

import pytest
from support.node import TOOLS, find_node, needs_node
from support.seeded import SCALE

from stoker.expressions import syntax
from stoker.expressions.evaluator import ExpressionScope, evaluate
from stoker.expressions.functions import to_json
from stoker.expressions.values import ExpressionError

EVALUATOR = TOOLS / "expressions/evaluator.cjs"
SCRIPT = """
const {Lexer, Parser, Evaluator, data} = require(process.argv[1]);
const [contexts, sources] = JSON.parse(require('fs').readFileSync(0, 'utf8'));
const values = JSON.parse(JSON.stringify(contexts), data.reviver);
console.log(JSON.stringify(sources.map(source => {
  try {
    const tree = new Parser(new Lexer(source).lex().tokens, Object.keys(contexts), []).parse();
    return [JSON.parse(JSON.stringify(new Evaluator(tree, values).evaluate(), data.replacer))];
  } catch { return 'refused'; }
})));
"""
CONTEXTS = {
    "list": [1, "a", None, [2, "B"], {"k": "v"}, {"K": [True]}],
    "map": {"1": "one", "k": "Value", "n": 2, "empty": "", "inner": {"k": [0, 1.5]}, "true": False},
}
ATOMS = [
    *"null true false 0 1 -1 2 1.5 .5 +2 0x10 0o7 1e2 list map".split(),
    *(f"'{text}'" for text in ("", " ", "a", "A", "b", "k", "1", " 1 ", "0x10", "1e2", "true", "é", "É", "''", "_")),
    *("'{0}'", "'{{{0}}}{1}'", "'{'", "'[1, \"a\"]'", "'{\"k\": null}'"),
]
ARITY = {"contains": 2, "startsWith": 2, "endsWith": 2, "format": 3, "join": 2, "toJSON": 1, "fromJSON": 1}
# The runner reads more JSON than this evaluator, and skips arguments that it does not need. See tests/parity.
LAXER_IN_THE_RUNNER = re.compile(r"fromJSON|.(case|format)")


def generate_expression(rng, depth):
    def inner():
        return generate_expression(rng, depth - 1)

    match rng.randrange(7) if depth else 0:
        case 0:
            return rng.choice(ATOMS)
        case 1 | 2:
            return f"{inner()} {rng.choice(['==', '!=', '<', '<=', '>', '>=', '&&', '||'])} {inner()}"
        case 3:
            return rng.choice(["!{}", "({})"]).format(inner())
        case 4:
            name = rng.choice([*ARITY, "case"])
            if name == "case":  # this evaluator also refuses a fault in the branch that is not taken
                return f"case({inner()}, {rng.choice(ATOMS)}, {rng.choice(ATOMS)})"
            return f"{name}({', '.join(inner() for _ in range(ARITY[name]))})"
    steps = (rng.choice([".k", ".K", ".inner", ".*", "[*]", "[3]", f"[{inner()}]"]) for _ in range(rng.randint(1, 3)))
    return rng.choice(["list", "map", f"({inner()})"]) + "".join(steps)


def evaluate_with_stoker(source):
    try:
        tree = syntax.parse(source)
        for error in syntax.find_unavailable(tree, CONTEXTS):
            raise error
        return [json.loads(to_json(evaluate(tree, ExpressionScope(CONTEXTS))))]
    except ExpressionError:
        return "refused"


@needs_node(24)
@pytest.mark.skipif(not EVALUATOR.exists(), reason="needs GitHub's evaluator; run .ci/setup/language.sh")
def test_generated_expressions_give_what_github_gives():
    rng = random.Random(1)
    sources = [generate_expression(rng, rng.randint(1, 3)) for _ in range(5000 * SCALE)]
    command = [find_node(24), "-e", SCRIPT, EVALUATOR]
    github_results = json.loads(subprocess.check_output(command, input=json.dumps([CONTEXTS, sources]).encode()))
    assert github_results.count("refused") < len(sources) / 4
    results = (
        (source, evaluate_with_stoker(source), value) for source, value in zip(sources, github_results, strict=True)
    )
    mismatches = [
        (source, actual, expected)
        for source, actual, expected in results
        if repr(actual) != repr(expected) and not (expected == "refused" and LAXER_IN_THE_RUNNER.search(source))
    ]
    assert sorted(mismatches, key=lambda mismatch: len(mismatch[0]))[:40] == []
