"""Parses numbers as tools and spreadsheets write them, and refuses those that can be read in two ways."""

import math
import re

_DECIMAL_COMMA = re.compile(r"[+-]?(\d+|\d{1,3}(\.\d{3})+),\d+([eE][+-]?\d+)?")
_GROUPED_WITH_COMMAS = re.compile(r"[+-]?\d{1,3}(,\d{3})+\.\d+")
_AMBIGUOUS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
"""A number such as 1,234, whose one mark may separate either decimals or thousands."""


def shows_decimal_comma(value: object) -> bool:
    """Return whether a value is a number whose comma can only be a decimal comma."""
    text = str(value).strip()
    return bool(_DECIMAL_COMMA.fullmatch(text)) and not _AMBIGUOUS.fullmatch(text)


def to_float(value: object, decimal_comma: bool = False) -> float | None:
    """Return a value as a finite number, or None if it is not one, or is ambiguous.

    `decimal_comma` says that other numbers in the file have a decimal comma.
    """
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        return None
    if isinstance(value, str) and (decimal_comma or "," in value):
        value = value.strip()
        if _AMBIGUOUS.fullmatch(value) and not (decimal_comma and "," in value):
            return None
        if _DECIMAL_COMMA.fullmatch(value):
            value = value.replace(".", "").replace(",", ".")
        elif _GROUPED_WITH_COMMAS.fullmatch(value):
            value = value.replace(",", "")
    try:
        number = float(value)
    except (ValueError, OverflowError):
        return None
    return number if math.isfinite(number) else None
