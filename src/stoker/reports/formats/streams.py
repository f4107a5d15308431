"""JSON documents and lines of text, piece by piece, so that a file's size does not matter."""

import json
import re
from collections.abc import Iterator
from typing import IO, Any

from stoker.reports.formats.sink import MAX_VALUE, BadReportError

_CHUNK = 256 * 1024
_SPACE = re.compile(r"\s*")


def lines(text: IO[str]) -> Iterator[str]:
    while line := text.readline(MAX_VALUE):
        if len(line) == MAX_VALUE:
            raise BadReportError(f"a line is longer than {MAX_VALUE >> 20} MiB")
        yield line


class JsonStream:
    """Python's decoder does the parsing: unlike others, it takes the NaN that benchmarks write."""

    def __init__(self, text: IO[str]) -> None:
        self._text = text
        self._decode = json.JSONDecoder(strict=False).raw_decode
        self._buffer = ""
        self._at = 0
        self._lines_before = 0

    def _refill(self) -> bool:
        if not (more := self._text.read(max(_CHUNK, len(self._buffer) - self._at))):
            return False
        self._lines_before += self._buffer.count("\n", 0, self._at)
        self._buffer, self._at = self._buffer[self._at :] + more, 0
        return True

    def _peek(self) -> str:
        """The next character that is not white space; empty at the end."""
        while True:
            space = _SPACE.match(self._buffer, self._at)
            self._at = space.end() if space else self._at
            if self._at < len(self._buffer) or not self._refill():
                return self._buffer[self._at : self._at + 1]

    def _broken(self, at: int) -> BadReportError:
        line = self._lines_before + self._buffer.count("\n", 0, at) + 1
        return BadReportError(f"it is cut off or is not valid JSON at line {line}")

    def _take(self, marks: str) -> str:
        if not (mark := self._peek()) or mark not in marks:
            raise self._broken(self._at)
        self._at += 1
        return mark

    def _value(self) -> Any:
        self._peek()
        while True:
            try:
                value, end = self._decode(self._buffer, self._at)
            except (ValueError, RecursionError) as error:
                broken = self._broken(getattr(error, "pos", self._at))
                if len(self._buffer) - self._at > MAX_VALUE:
                    raise BadReportError(f"{broken}, or holds a value of over {MAX_VALUE >> 20} MiB") from None
                if not self._refill():
                    raise broken from None
            else:
                if len(self._buffer) - end > 2 or not self._refill():  # a number may go on in the next chunk
                    self._at = end
                    return value

    def _members(self, brackets: str) -> Iterator[None]:
        self._take(brackets[0])
        if self._peek() == brackets[1]:
            self._at += 1
            return
        yield
        while self._take(f",{brackets[1]}") == ",":
            yield

    def items(self) -> Iterator[Any]:
        """Of an array, or of several that were appended to one file."""
        while self._peek():
            yield from (self._value() for _ in self._members("[]"))

    def fields(self) -> Iterator[tuple[Any, Any]]:
        """Of an object, or of several. An array is given item by item, each with the array's key."""
        while self._peek():
            for _ in self._members("{}"):
                key = self._value()
                self._take(":")
                if self._peek() == "[":
                    yield from ((key, self._value()) for _ in self._members("[]"))
                else:
                    yield key, self._value()
