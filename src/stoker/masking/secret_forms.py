"""The forms that a secret takes once a shell or a library has quoted or encoded it."""

import binascii
import json
import re
from collections.abc import Iterator
from functools import cache
from urllib.parse import quote

_LONGEST_ESCAPE = 20
"""The most bytes that one byte can become under several layers of quoting."""

_XML = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;", '"': "&quot;", "'": "&apos;"})
_URL_SAFE = bytes.maketrans(b"+/", b"-_")
_BASE64_LINE = 76
_SHORTEST_PIECE = 8
_SHORTEST_PATTERN = 6
_LONGEST_PATTERN = 256

_WORD = re.compile(r"[A-Za-z0-9]+")
_QUOTES = "\\'\""
_PARTS = re.compile(r"""([A-Za-z0-9]+)|([\\'"]+)|(.)""", re.S)
_ENTITIES = {"&": "amp", "<": "lt", ">": "gt", '"': "quot", "'": "apos"}
_LETTERS = {"\t": "t", "\a": "a", "\b": "b", "\f": "f", "\v": "v", "\x1b": "e"}


def encode(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def _base64_forms(data: bytes) -> Iterator[bytes]:
    for skipped in range(3):  # inside a longer text, the value can start at any of three alignments
        whole = binascii.b2a_base64(data[skipped:], newline=False)
        yield whole
        # What follows the value changes its last group, and the `base64` command wraps its lines.
        core = whole[: (len(data) - skipped) // 3 * 4]
        pieces = [core, whole.rstrip(b"=")]
        if not skipped:
            pieces += (core[start : start + _BASE64_LINE] for start in range(0, len(core), _BASE64_LINE))
        for piece in pieces:
            if len(piece) >= _SHORTEST_PIECE:
                yield piece
                yield piece.translate(_URL_SAFE)


def exact_forms(value: str) -> Iterator[bytes]:
    """Yield the value itself, the forms that GitHub's runner masks, and the encodings that also change its letters."""
    data = encode(value)
    texts = [value, json.dumps(value)[1:-1], json.dumps(value, ensure_ascii=False)[1:-1], value.translate(_XML)]
    texts += [quote(data, safe=""), value.replace('"', '\\"'), value.replace("'", "''")]
    if len(value) > _SHORTEST_PIECE and value[0] == value[-1] == '"':
        texts.append(value[1:-1])
    if "&" in value:
        texts += (part for part in (value.rpartition("&")[0] + "&", value.rpartition("&")[2]) if len(part) >= 6)
    if len(data) >= _SHORTEST_PIECE:
        texts += [data.hex(), data.hex().upper()]
    yield from map(encode, texts)
    yield from _base64_forms(data)


def _escapes(character: str) -> str:
    """Return a pattern for the escape sequences of one character in URLs, markup and programming languages.

    It leaves out the backslashes that a sequence starts with, since each layer of quoting doubles them.
    """
    code, data = ord(character), encode(character)
    halves = character.encode("utf-16-be", "surrogatepass").hex(" ", 2).split()
    after_backslash = [
        r"\\+".join(f"u{half}" for half in halves),
        r"\\+".join(f"(?:x{byte:02x}|{byte:03o})" for byte in data),
        rf"x{code:02x}|u{code:08x}|u\{{{code:x}\}}",
        *_LETTERS.get(character, ""),
    ]
    choices = [
        "".join(f"%(?:25)?{byte:02x}" for byte in data),
        f"&(?:amp;)?(?:#0*{code}|#x0*{code:x}|{_ENTITIES.get(character, f'#{code}')});",
        rf"(?<=\\)(?:{'|'.join(after_backslash)})",
    ]
    if character == " ":  # as in a query, and where YAML or a formatter has folded the line
        choices += [r"\+", r" {0,200}+\n {0,200}+(?:\\ )?"]
    return f"(?>(?i:{'|'.join(choices)}))"


@cache
def _compile(value: str) -> re.Pattern[bytes]:
    any_quote = "|".join([r"""[\\'"]""", *map(_escapes, _QUOTES)])
    parts, follows_quotes = [], False
    for word, quotes, other in _PARTS.findall(value):
        if quotes:  # a shell writes one quote as up to five, so any run of them stands for any other
            parts.append(f"(?:{any_quote}){{1,{_LONGEST_ESCAPE * len(quotes)}}}")
        elif other:
            # If two parts could both take a backslash, a near miss would take exponential time.
            backslashes = "" if follows_quotes else r"\\{0,8}+"
            part = f"{backslashes}(?:{_escapes(other)}|{re.escape(other)})"
            if not (other.isascii() and other.isprintable()):  # GNU's tools write it as '$'\303\251''
                part = rf"(?:'?\$'\\)?+{part}(?:''(?!'))?+"
            parts.append(part)
        else:
            parts.append(word)
        follows_quotes = bool(quotes)
    return re.compile(encode("".join(parts)))


class EscapedForm:
    """Finds a value whose punctuation has been escaped, in whichever way.

    Quoting leaves letters and digits alone, so the pattern is compiled and tried only where the value's longest run of
    them is seen.
    """

    def __init__(self, value: str) -> None:
        self._value = value
        self._longest_word = encode(max(_WORD.findall(value), key=len, default=""))

    def spans(self, data: bytes) -> list[tuple[int, int]]:
        if self._longest_word not in data:
            return []
        return [match.span() for match in _compile(self._value).finditer(data)]


def longest_escaped(line: str) -> int:
    """Return the most bytes that the line can take up when it is escaped."""
    return len(line) + _LONGEST_ESCAPE * len(encode(_WORD.sub("", line)))


def escaped_forms(line: str) -> list[EscapedForm]:
    """Return the matchers for a line, or none if quoting cannot change it.

    A long line is split, so that they compile quickly.
    """
    if len(line) < _SHORTEST_PATTERN or not line.strip(_QUOTES):
        return []
    last = max(0, len(line) - _LONGEST_PATTERN)
    pieces = [line[start : start + _LONGEST_PATTERN] for start in (*range(0, last, _LONGEST_PATTERN), last)]
    return [] if _WORD.fullmatch(line) else list(map(EscapedForm, pieces))
