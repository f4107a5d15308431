"""Hides secrets in a job's output, also where colours or line breaks cut through them."""

import re
import threading
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from typing import TypeAlias

from stoker.masking import secret_forms
from stoker.masking.secret_forms import EscapedForm, encode

Span: TypeAlias = tuple[int, int]

_CONTROL_BYTES = bytes([*range(0x09), *range(0x0B, 0x20), 0x7F])
_UNSEEN = re.compile(rb"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)|\x1b\(B|[\x00-\x08\x0b-\x1f\x7f]")
"""What a terminal or a page does not show."""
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
    """Moves spans that were found in `data` without its gaps to their places in `data` itself."""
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


def _merged(spans: Iterable[Span]) -> list[Span]:
    merged: list[Span] = []
    for start, end in sorted(spans):
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(end, merged[-1][1])
        else:
            merged.append((start, end))
    return merged


def _stars(secret: bytes) -> bytes:
    """The number of lines stays the same, and a colour that may have ended inside the secret is ended after it."""
    stars = b"\n".join([b"***"] * (secret.count(b"\n") + 1))
    return stars + _RESET_COLOUR if b"\x1b[" in secret else stars


class Masker:
    """Steps share it across threads. Its lists only grow, so a reader needs no lock."""

    def __init__(self, secrets: Iterable[str] = ()) -> None:
        self.forms: list[bytes] = []
        """The exact forms of all secrets."""
        self.longest = 0
        """The most bytes that one secret can take up in the output."""
        self._wrappable: list[bytes] = []
        """Those that are looked for with the output's lines joined."""
        self._unbroken: list[bytes] = []
        self._escaped: list[EscapedForm] = []
        self._known: set[str] = set()
        self._adding = threading.Lock()
        for secret in secrets:
            self.add(secret)

    def add(self, secret: str) -> None:
        """Each line of the secret is a secret of its own."""
        lines = {line.strip() for line in re.split(r"[\r\n]", secret)}
        with self._adding:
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
        """Where secrets stand, with those that overlap or touch merged."""
        if not self.forms:
            return []
        found = self._visible_spans(data)
        if len(data.translate(None, _CONTROL_BYTES)) < len(data):
            found += _with_gaps(self._visible_spans(_UNSEEN.sub(b"", data)), data, _UNSEEN)
        return _merged(found)

    def replace(self, data: bytes, substitute: Callable[[bytes], bytes]) -> bytes:
        """With each secret replaced by what `substitute` gives for it."""
        pieces, position = [], 0
        for start, end in self.spans(data):
            pieces += [data[position:start], substitute(data[start:end])]
            position = end
        return b"".join([*pieces, data[position:]])

    def mask(self, data: bytes) -> bytes:
        return self.replace(data, _stars)

    def text(self, text: str) -> str:
        """Also makes the text valid UTF-8, as an event needs."""
        return self.mask(encode(text)).decode(errors="replace")
