"""Hides secrets in a job's output, even where colour codes or line breaks interrupt them."""

import re
import threading
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from typing import TypeAlias

from stoker.masking import secret_forms
from stoker.masking.secret_forms import EscapedForm, encode

Span: TypeAlias = tuple[int, int]

_CONTROL_BYTES = bytes([*range(0x09), *range(0x0B, 0x20), 0x7F])
_INVISIBLE = re.compile(
    rb"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)|\x1b\(B|[\x00-\x08\x0b-\x1f\x7f]"
)
"""The sequences that a terminal or a page does not show."""
_LINE_BREAK = re.compile(rb"\n")
_SHORTEST_WRAPPED = 16
"""A shorter form could run over the end of a line by chance."""
_RESET_COLOUR = b"\x1b[0m"


def _occurrences(forms: Iterable[bytes], data: bytes) -> Iterator[Span]:
    for form in forms:
        start = data.find(form)
        while start >= 0:
            yield start, start + len(form)
            start = data.find(form, start + 1)


def _with_gaps(spans: list[Span], data: bytes, gap: re.Pattern[bytes]) -> list[Span]:
    """Convert spans that were found in `data` with its gaps removed to positions in `data` itself."""
    if not spans:
        return []
    places, removed = [], [0]
    for match in gap.finditer(data):
        places.append(match.start() - removed[-1])
        removed.append(removed[-1] + len(match[0]))
    return [
        (start + removed[bisect_right(places, start)], end + removed[bisect_right(places, end - 1)])
        for start, end in spans
    ]


def _merge_spans(spans: Iterable[Span]) -> list[Span]:
    merged: list[Span] = []
    for start, end in sorted(spans):
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(end, merged[-1][1])
        else:
            merged.append((start, end))
    return merged


def _stars(secret: bytes) -> bytes:
    """Return the replacement for a secret.

    It has as many lines, and resets any colour that may have ended inside the secret.
    """
    stars = b"\n".join([b"***"] * (secret.count(b"\n") + 1))
    return stars + _RESET_COLOUR if b"\x1b[" in secret else stars


class Masker:
    """Finds and replaces secrets. Steps share it across threads; its lists only grow, so a reader needs no lock."""

    def __init__(self, secrets: Iterable[str] = ()) -> None:
        self.forms: list[bytes] = []
        """The exact forms of all secrets."""
        self.longest = 0
        """The most bytes that one secret can take up in the output."""
        self._wrappable: list[bytes] = []
        """The forms that are searched for with the output's lines joined."""
        self._unbroken: list[bytes] = []
        self._escaped: list[EscapedForm] = []
        self._known: set[str] = set()
        self._lock = threading.Lock()
        for secret in secrets:
            self.add(secret)

    def add(self, secret: str) -> None:
        """Register a secret. Each of its lines is also masked by itself."""
        lines = {line.strip() for line in secret.replace("\r", "\n").split("\n")}
        with self._lock:
            for value in {secret, *lines} - self._known:
                if value.strip():
                    self._known.add(value)
                    forms = {form for form in secret_forms.exact_forms(value) if form.strip()}
                    escaped = secret_forms.escaped_forms(value) if value in lines else []
                    widest = secret_forms.longest_escaped(value) if escaped else 0
                    self.longest = max(self.longest, widest, *map(len, forms))
                    self.forms += forms
                    for form in forms:
                        may_wrap = len(form) >= _SHORTEST_WRAPPED and b"\n" not in form
                        (self._wrappable if may_wrap else self._unbroken).append(form)
                    self._escaped += escaped

    def _visible_spans(self, data: bytes) -> list[Span]:
        found = [*_occurrences(self._unbroken, data), *(span for form in self._escaped for span in form.spans(data))]
        if self._wrappable:
            found += _with_gaps(list(_occurrences(self._wrappable, data.replace(b"\n", b""))), data, _LINE_BREAK)
        return found

    def spans(self, data: bytes) -> list[Span]:
        """Return where the secrets are, with spans that overlap or touch merged."""
        if not self.forms:
            return []
        found = self._visible_spans(data)
        if len(data.translate(None, _CONTROL_BYTES)) < len(data):
            found += _with_gaps(self._visible_spans(_INVISIBLE.sub(b"", data)), data, _INVISIBLE)
        return _merge_spans(found)

    def replace(self, data: bytes, substitute: Callable[[bytes], bytes]) -> bytes:
        """Return the data with each secret replaced by what `substitute` returns for it."""
        pieces, position = [], 0
        for start, end in self.spans(data):
            pieces += [data[position:start], substitute(data[start:end])]
            position = end
        return b"".join([*pieces, data[position:]])

    def mask(self, data: bytes) -> bytes:
        return self.replace(data, _stars)

    def text(self, text: str) -> str:
        """Mask text, and make it valid UTF-8, as an event requires."""
        return self.mask(encode(text)).decode(errors="replace")
