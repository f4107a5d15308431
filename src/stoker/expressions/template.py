"""Splits and renders templates: strings that contain `${{ }}` expressions."""

import re
from functools import lru_cache

from stoker.expressions.evaluator import ExpressionScope, evaluate
from stoker.expressions.syntax import MAX_LENGTH, parse
from stoker.expressions.values import ExpressionError, Value, to_text

# An atomic group, since before Python 3.11.5 a possessive one goes wrong around a lookahead.
_BODY = re.compile(r"((?>(?:[^'}]+|'[^']*'|\}(?!\}))*))\}\}")


@lru_cache(maxsize=4096)
def split(text: str) -> tuple[str, ...]:
    """Split a template into parts, with plain text at the even indexes and expressions at the odd ones."""
    if len(text) > MAX_LENGTH:
        message = f"text that holds an expression is limited to {MAX_LENGTH:,} characters"
        raise ExpressionError(message, hint="move the script to a file, or pass the value through 'env'")
    parts = []
    position = 0
    while (start := text.find("${{", position)) >= 0:
        body = _BODY.match(text, start + 3)
        if body is None:
            raise ExpressionError("'${{' is never closed", start, "add '}}', or close the quote inside it")
        if not body[1].strip():
            raise ExpressionError("'${{ }}' holds no expression", start)
        parts += [text[position:start], body[1].strip()]
        position = body.end()
    return (*parts, text[position:])


def sole_expression(text: str) -> str | None:
    """Return the expression if `text` is exactly one `${{ }}`, and None otherwise."""
    parts = split(text)
    return parts[1] if len(parts) == 3 and not parts[0] and not parts[2] else None


def render(text: str, scope: ExpressionScope) -> Value:
    """Evaluate a template. A single expression keeps its type; anything else becomes a string."""
    if (source := sole_expression(text)) is not None:
        return evaluate(parse(source), scope)
    return "".join(to_text(evaluate(parse(part), scope)) if i % 2 else part for i, part in enumerate(split(text)))


def as_expression(text: str) -> str:
    """Convert the value of an `if` to one expression.

    `${{ }}` is optional there, and any text around it makes the result a string.
    """
    if "${{" not in text:
        return text.strip()
    if (source := sole_expression(text)) is not None:
        return source
    parts = split(text)
    escapes = {ord("'"): "''", ord("{"): "{{", ord("}"): "}}"}
    pattern = "".join(f"{{{i // 2}}}" if i % 2 else part.translate(escapes) for i, part in enumerate(parts))
    return f"format('{pattern}', {', '.join(parts[1::2])})"
