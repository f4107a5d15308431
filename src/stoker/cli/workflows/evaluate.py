"""`stoker eval`: evaluates one expression."""

import re
from pathlib import Path

import click

from stoker.cli import option_values
from stoker.cli.terminal import output
from stoker.errors import StokerError
from stoker.expressions import evaluator, syntax, template
from stoker.expressions.functions import to_json
from stoker.expressions.values import ExpressionError, Value, is_primitive, to_text
from stoker.files import read_text


def _evaluate_source(source: str, contexts: dict[str, Value]) -> Value:
    try:
        if re.search(r"^[^']*\$\{\{", source):
            source = template.as_expression(source.strip())
        tree = syntax.parse(source)
        for error in syntax.find_unavailable(tree, contexts):
            is_call = re.match(r"\w+\s*\(", source[error.offset :])
            hint = "only a running job can answer it" if is_call else "named values come from the keys of --contexts"
            raise ExpressionError(error.message, error.offset, hint)
        return evaluator.evaluate(tree, evaluator.ExpressionScope(contexts))
    except ExpressionError as error:
        start = max(0, error.offset - 80)
        shown = source[start : start + 160].replace("\n", " ")
        raise StokerError(f"{error.message}\n  {shown}\n  {' ' * (error.offset - start)}^", error.hint) from None


@click.command("eval", context_settings={"ignore_unknown_options": True})  # an expression may start with a minus
@click.argument("expression")
@click.option("--contexts", default="{}", metavar="JSON", help="An object whose keys are the named values, or @FILE.")
@output.json_option
def evaluate(expression: str, contexts: str, as_json: bool) -> None:
    """Evaluate an expression."""
    text = read_text(Path(contexts[1:])) if contexts.startswith("@") else contexts
    value = _evaluate_source(expression, option_values.parse_json_object(text, "--contexts"))
    if as_json:
        output.print_json({"value": value})
    else:
        output.echo(to_text(value) if is_primitive(value) and value is not None else to_json(value))
