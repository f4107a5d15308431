"""Reads JSON documents and lines of text incrementally, so that memory use does not depend on a file's size."""

import json
import re
from collections.abc import Iterator
from typing import IO, Any

from stoker.reports.builder import MAX_VALUE, BadReportError, ReportBuilder
from stoker.reports.formats.registry import DOCUMENT_START

_CHUNK = 256 * 1024
_SPACE = re.compile(r"\s*")
_BAD_BYTE = re.compile(r"[\udc80-\udcff]")
"""What a byte that is not UTF-8 becomes in the text that readers get."""


def _not_utf8(line: int) -> str:
    return f"line {line} is not UTF-8 text; save the file as UTF-8"


def read_lines(text: IO[str]) -> Iterator[str]:
    while line := text.readline(MAX_VALUE):
        if len(line) == MAX_VALUE:
            raise BadReportError(f"a line is longer than {MAX_VALUE >> 20} MiB")
        yield line


def is_decoded(text: str, line: int, builder: ReportBuilder) -> bool:
    """Return whether the bytes of a row were all valid, and record a problem if they were not."""
    if text.isascii() or not _BAD_BYTE.search(text):
        return True
    builder.add_problem(_not_utf8(line))
    return False


class JsonStream:
    """Reads a JSON document one value at a time. A value that holds invalid bytes is a problem, and is left out.

    Python's decoder does the parsing: unlike others, it accepts the NaN that benchmarks write.
    """

    def __init__(self, text: IO[str], builder: ReportBuilder, start: str = DOCUMENT_START) -> None:
        """Anything before the first match of the pattern `start` is skipped."""
        self._text = text
        self._builder = builder
        self._decode = json.JSONDecoder(strict=False).raw_decode
        self._buffer = ""
        self._position = 0
        self._lines_before = 0
        self.peek()
        if found := re.search(start, self._buffer[self._position :]):
            self._position += found.start()

    def _refill(self) -> bool:
        if not (more := self._text.read(max(_CHUNK, len(self._buffer) - self._position))):
            return False
        self._lines_before += self._buffer.count("\n", 0, self._position)
        self._buffer, self._position = self._buffer[self._position :] + more, 0
        return True

    def peek(self) -> str:
        """Return the next character that is not white space, or "" at the end."""
        while True:
            space = _SPACE.match(self._buffer, self._position)
            self._position = space.end() if space else self._position
            if self._position < len(self._buffer) or not self._refill():
                return self._buffer[self._position : self._position + 1]

    def _line_at(self, position: int) -> int:
        return self._lines_before + self._buffer.count("\n", 0, position) + 1

    def _syntax_error(self, position: int) -> BadReportError:
        return BadReportError(f"it is cut off or is not valid JSON at line {self._line_at(position)}")

    def _expect(self, marks: str) -> str:
        """Consume and return the next character, which must be one of `marks`."""
        if not (mark := self.peek()) or mark not in marks:
            raise self._syntax_error(self._position)
        self._position += 1
        return mark

    def _read_value(self) -> tuple[Any, int]:
        """Read a value, and return it with its position in the buffer."""
        self.peek()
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
                    start, self._position = self._position, end
                    return value, start

    def _members(self, brackets: str) -> Iterator[None]:
        """Yield once for each member of an array or object. The caller reads the member each time."""
        self._expect(brackets[0])
        if self.peek() == brackets[1]:
            self._position += 1
            return
        yield
        while self._expect(f",{brackets[1]}") == ",":
            yield

    def _next_value(self) -> list[Any]:
        """Read a value, and return it in a list. The list is empty if the value holds invalid bytes."""
        value, start = self._read_value()
        if self._buffer.isascii() or not (bad := _BAD_BYTE.search(self._buffer, start, self._position)):
            return [value]
        self._builder.add_problem(_not_utf8(self._line_at(bad.start())))
        return []

    def array(self) -> Iterator[Any]:
        """Yield the items of the array that comes next."""
        for _ in self._members("[]"):
            yield from self._next_value()

    def member_names(self) -> Iterator[str]:
        """Yield the keys of the object that comes next. The caller reads or skips each key's value."""
        for _ in self._members("{}"):
            key, _ = self._read_value()
            self._expect(":")
            yield str(key)

    def skip_value(self) -> None:
        """Skip a value. An array is skipped item by item, so it may be of any size."""
        if self.peek() != "[":
            self._read_value()
            return
        for _ in self._members("[]"):
            self._read_value()

    def object_without_arrays(self) -> dict[str, Any]:
        """Read the object that comes next, with None in place of each array. It is empty if it holds invalid bytes."""
        members: dict[str, list[Any]] = {}
        for key in self.member_names():
            if self.peek() == "[":
                self.skip_value()
                members[key] = [None]
            else:
                members[key] = self._next_value()
        return {key: value for key, (value,) in members.items()} if all(members.values()) else {}

    def fields(self) -> Iterator[tuple[str, Any]]:
        """Yield the keys and values of one or more objects.

        An array is given item by item, each with the array's key.
        """
        while self.peek():
            for key in self.member_names():
                for value in self.array() if self.peek() == "[" else self._next_value():
                    yield key, value
