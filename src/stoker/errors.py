"""Errors that are the user's or the machine's to fix. Anything else that escapes is a bug."""

from collections.abc import Iterable


class StokerError(Exception):
    """Bad usage, configuration or input. The message says where and what, the hint what to do next."""

    status = 2
    is_report = False
    """The message is in a compiler's form, and says by itself that it is an error."""

    def __init__(self, message: str, hint: str = "") -> None:
        super().__init__(message)
        self.message = message
        self.hint = hint

    def __str__(self) -> str:
        return f"{self.message}; {self.hint}" if self.hint else self.message


class MachineError(StokerError):
    """The machine cannot do what was asked."""

    status = 3


def describe_bug(error: BaseException) -> str:
    """One line on an exception that nothing expected, with the last places in Stoker's code that it came through."""
    import os
    import traceback

    package = os.path.dirname(__file__) + os.sep
    own = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename.startswith(package)]
    places = ", from ".join(f"{frame.filename.removeprefix(package)}:{frame.lineno}" for frame in own[:-5:-1])
    return f"Stoker has a bug: {ascii(error)[:1000]} at {places}. Please report it"


def suggest(word: str, choices: Iterable[str]) -> str:
    """A hint that names the nearest choice, or all of them."""
    import difflib

    known = {choice.lower(): choice for choice in choices}
    if close := difflib.get_close_matches(word.lower()[:100], known, n=1):
        return f"did you mean '{known[close[0]]}'?"
    return f"expected one of: {', '.join(sorted(known.values()))}" if known else ""


def unseen(text: str) -> str:
    """A hint that names a character which looks like a space or like nothing, as pasted text often has."""
    import unicodedata

    odd = (one for one in text if not one.isascii() and unicodedata.category(one) in ("Zs", "Cf"))
    return next(
        (f"retype the invisible {unicodedata.name(one)} (U+{ord(one):04X}) on or above this line" for one in odd), ""
    )
