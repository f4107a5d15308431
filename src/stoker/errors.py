"""Errors that are the user's or the machine's to fix. Anything else that escapes is a bug."""

from collections.abc import Iterable


class StokerError(Exception):
    """Bad usage, configuration or input. The message says where and what, the hint what to do next."""

    status = 2
    is_report = False
    """True if the message is formatted like a compiler's diagnostics, and so needs no "error:" prefix."""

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
    """Describe an unexpected exception in one line, with its innermost frames in Stoker's own code."""
    import os
    import traceback

    package = os.path.dirname(__file__) + os.sep
    own = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename.startswith(package)]
    places = ", from ".join(f"{frame.filename.removeprefix(package)}:{frame.lineno}" for frame in own[:-5:-1])
    return f"Stoker has a bug: {ascii(error)[:1000]} at {places}. Please report it"


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return a hint that names the choice closest to `word`, or all the choices if none is close."""
    import difflib

    known = {choice.lower(): choice for choice in choices}
    if close := difflib.get_close_matches(word.lower()[:100], known, n=1):
        return f"did you mean '{known[close[0]]}'?"
    return f"expected one of: {', '.join(sorted(known.values()))}" if known else ""


def invisible_character_hint(text: str) -> str:
    """Return a hint that names the first invisible character or unusual space in `text`, or "" if there is none.

    Pasted text often has such characters.
    """
    import unicodedata

    for character in text:
        if not character.isascii() and unicodedata.category(character) in ("Zs", "Cf"):
            name = unicodedata.name(character)
            return f"retype the invisible {name} (U+{ord(character):04X}) on or above this line"
    return ""
