"""Parses a JUnit file in pieces, and goes on after the damage that a test's output can do to it."""

import re
from collections.abc import Iterator
from typing import IO, Protocol
from xml.parsers import expat

from stoker.reports.builder import MAX_RESULTS, MAX_VALUE, BadReportError, ReportBuilder, TooLargeError

TEXT_PIECE = 64 * 1024
_CHUNK = 1024 * 1024
_MAX_RESTARTS = 10_000
_CONTROL_CHARACTERS = bytes(set(range(32)) - set(b"\t\n\r"))
"""XML forbids these, but some tools copy them from a test's output."""
_REFERENCE = re.compile(rb"&#(?:x([0-9a-fA-F]{1,8})|([0-9]{1,10}));")
_UNFINISHED_MARKUP = re.compile(r"[&<][^&<>;]*\Z")
_NEXT_ELEMENT = re.compile(rb"<testcase\b|</?testsuites?\b")


class ElementHandler(Protocol):
    """Receives the elements of a file, from one parser after another."""

    def attach(self, parser: expat.XMLParserType) -> None:
        """Set the handlers of a new parser."""

    def open_tags(self) -> list[str]:
        """Return the suite elements that have started and not ended."""

    def abandon_case(self, in_failure: bool) -> None:
        """Give up on the current test case. `in_failure` says that the damage is in the tag of a failure."""


def _keep_if_allowed(reference: re.Match[bytes]) -> bytes:
    code = int(reference[1], 16) if reference[1] else int(reference[2])
    is_allowed = code in (9, 10, 13) or 0x20 <= code < 0xD800 or 0xE000 <= code < 0xFFFE or 0x10000 <= code < 0x110000
    return reference[0] if is_allowed else b""


def _clean_chunks(text: IO[str]) -> Iterator[bytes]:
    """Yield the text as UTF-8, without the characters that XML forbids. No chunk ends inside a name or a reference."""
    held = ""
    while chunk := held + (more := text.read(_CHUNK)):
        unfinished = _UNFINISHED_MARKUP.search(chunk[-16:]) if more else None
        held = unfinished[0] if unfinished else ""
        chunk = chunk.removesuffix(held).replace("\ufffe", "").replace("\uffff", "")
        yield _REFERENCE.sub(_keep_if_allowed, chunk.encode(errors="replace").translate(None, _CONTROL_CHARACTERS))


def _check_doctype(name: str, system: str | None, public: str | None, declares: bool) -> None:
    if declares:
        raise BadReportError("it declares XML entities or attributes, which no test report needs")


class XmlStream:
    """Feeds a file to expat. After an error, a new parser starts at the next test case or suite."""

    def __init__(self, handler: ElementHandler, builder: ReportBuilder) -> None:
        self._handler = handler
        self._builder = builder
        self._parser: expat.XMLParserType | None = None
        self._bytes_fed = 0
        self._lines_before = 0
        self._starts = 0

    def _start_parser(self) -> expat.XMLParserType:
        self._starts += 1
        if self._starts > _MAX_RESTARTS:
            raise BadReportError(f"it holds more than {_MAX_RESTARTS:,} errors or XML documents")
        parser = expat.ParserCreate("utf-8")
        parser.buffer_text, parser.buffer_size = True, TEXT_PIECE
        parser.StartDoctypeDeclHandler = _check_doctype
        reopened = "".join(f"<{tag}>" for tag in self._handler.open_tags())
        parser.Parse(reopened)
        self._bytes_fed = len(reopened)
        self._handler.attach(parser)
        return parser

    def _handle_error(self, error: expat.ExpatError, chunk: bytes, position: int) -> None:
        """Record an error. Text outside the root element is none: it is a program's output, or the next document."""
        if self._handler.open_tags() or not self._builder.report.holds_tests:
            line = self._lines_before + chunk.count(b"\n", 0, position) + 1
            self._builder.add_problem(f"line {line}: {expat.ErrorString(error.code)}")
        last_tag = max(0, chunk.rfind(b"<", 0, position))
        self._handler.abandon_case(chunk.startswith((b"<failure", b"<error"), last_tag))

    def _feed(self, chunk: bytes, start: int) -> None:
        while True:
            if self._parser is None:
                if not (element := _NEXT_ELEMENT.search(chunk, start)):
                    return
                self._parser, start = self._start_parser(), element.start()
            chunk_offset = self._bytes_fed - start
            self._bytes_fed += len(chunk) - start
            try:
                self._parser.Parse(memoryview(chunk)[start:])
            except expat.ExpatError as error:
                position = max(start, self._parser.ErrorByteIndex - chunk_offset)
                self._handle_error(error, chunk, position)
                # The search always moves on, or an element that cannot be parsed would be tried for ever.
                self._parser, start = None, max(position, start + 1)
            else:
                if self._bytes_fed - self._parser.CurrentByteIndex > MAX_VALUE:
                    raise BadReportError(f"line {self._lines_before + 1}: a tag is larger than {MAX_VALUE >> 20} MiB")
                return

    def parse(self, text: IO[str]) -> None:
        for count, chunk in enumerate(_clean_chunks(text)):
            start = 0
            if not count:
                first_tag = re.search(rb"(?m)^[ \t]*(<)[?!t]", chunk)  # a program's output may come first
                self._parser, start = self._start_parser(), first_tag.start(1) if first_tag else 0
            self._feed(chunk, start)
            self._lines_before += chunk.count(b"\n")
            if len(self._builder.report.tests) > MAX_RESULTS:
                raise TooLargeError
        try:
            if self._parser:
                self._parser.Parse(b"", True)
        except expat.ExpatError:
            self._handler.abandon_case(False)
            raise BadReportError(f"it is cut off at line {self._lines_before + 1}") from None
