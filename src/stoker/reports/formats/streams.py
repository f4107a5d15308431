"""Reads JSON documents and lines of text incrementally, so that memory use does not depend on a file's size."""

import json
import re
from collections.abc import Iterator
from typing import IO, Any

from stoker.reports.builder import MAX_VALUE, BadReportError

_CHUNK = 256 * 1024
_SPACE = re.compile(r"\s*")


def read_lines(text: IO[str]) -> Iterator[str]:
    while line := text.readline(MAX_VALUE):
        if len(line) == MAX_VALUE:
            raise BadReportError(f"a line is longer than {MAX_VALUE >> 20} MiB")
        yield line


class JsonStream:
    """Reads the top level of a JSON document one value at a time.

    Python's decoder does the parsing: unlike others, it accepts the NaN that benchmarks write.
    """

    def __init__(self, text: IO[str]) -> None:
        self._text = text
        self._decode = json.JSONDecoder(strict=False).raw_decode
        self._buffer = ""
        self._position = 0
        self._lines_before = 0

    def _refill(self) -> bool:
        if not (more := self._text.read(max(_CHUNK, len(self._buffer) - self._position))):
            return False
        self._lines_before += self._buffer.count("\n", 0, self._position)
        self._buffer, self._position = self._buffer[self._position :] + more, 0
        return True

    def _peek(self) -> str:
        """Return the next character that is not white space, or "" at the end."""
        while True:
            space = _SPACE.match(self._buffer, self._position)
            self._position = space.end() if space else self._position
            if self._position < len(self._buffer) or not self._refill():
                return self._buffer[self._position : self._position + 1]

    def _syntax_error(self, position: int) -> BadReportError:
        line = self._lines_before + self._buffer.count("\n", 0, position) + 1
        return BadReportError(f"it is cut off or is not valid JSON at line {line}")

    def _expect(self, marks: str) -> str:
        """Consume and return the next character, which must be one of `marks`."""
        if not (mark := self._peek()) or mark not in marks:
            raise self._syntax_error(self._position)
        self._position += 1
        return mark

    def _read_value(self) -> Any:
        self._peek()
        while True:
            try:
                value, end = self._decode(self._buffer, self._position)
            except (ValueError, RecursionError) as error:
                syntax_error = self._syntax_error(getattr(error, "pos", self._position))
                if len(self._buffer) - self._position > MAX_VALUE:
                    raise BadReportError(f"{syntax_error}, or holds a value of over {MAX_VALUE >> 20} MiB") from None
                if not self._refill():
                    raise syntax_error from None
            else:
                if len(self._buffer) - end > 2 or not self._refill():  # a number may go on in the next chunk
                    self._position = end
                    return value

    def _members(self, brackets: str) -> Iterator[None]:
        """Yield once for each member of an array or object. The caller reads the member each time."""
        self._expect(brackets[0])
        if self._peek() == brackets[1]:
            self._position += 1
            return
        yield
        while self._expect(f",{brackets[1]}") == ",":
            yield

    def items(self) -> Iterator[Any]:
        """Yield the items of an array, or of several that were appended to one file."""
        while self._peek():
            yield from (self._read_value() for _ in self._members("[]"))

    def fields(self) -> Iterator[tuple[Any, Any]]:
        """Yield the keys and values of one or more objects.

        An array is given item by item, each with the array's key.
        """
        while self._peek():
            for _ in self._members("{}"):
                key = self._read_value()
                self._expect(":")
                if self._peek() == "[":
                    yield from ((key, self._read_value()) for _ in self._members("[]"))
                else:
                    yield key, self._read_value()
