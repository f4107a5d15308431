"""Joins reports of one format into the file that a single run of the tool would have written."""

import json
import shutil
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol
from xml.etree import ElementTree

from stoker.reports.detection import HEAD_BYTES, detect_format

_TOTALS = ("tests", "failures", "errors", "skipped", "disabled", "assertions", "time")
_NO_TESTS_COLLECTED = 5


class _Merger(Protocol):
    def add(self, part: Path) -> None:
        """Raise ValueError, and change nothing, if the file is damaged."""

    def write(self, target: Path) -> None: ...


def _add_totals(element: ElementTree.Element, other: ElementTree.Element) -> None:
    for name in _TOTALS:
        with suppress(KeyError, ValueError):
            total = float(element.get(name, "0")) + float(other.attrib[name])
            element.set(name, f"{total:.3f}" if name == "time" else str(int(total)))


class _JunitMerger:
    """Suites of the same name become one, with their totals added up."""

    def __init__(self) -> None:
        self._root: ElementTree.Element | None = None
        """The first `testsuites` element, if there has been one."""
        self._suites: dict[str | None, ElementTree.Element] = {}

    def add(self, part: Path) -> None:
        try:
            root = ElementTree.parse(part).getroot()
        except (ElementTree.ParseError, LookupError) as error:
            raise ValueError(error) from None
        suites = [root]
        if root.tag == "testsuites":
            suites = root.findall("testsuite")
            others = [child for child in root if child.tag != "testsuite"]
            if self._root is None:
                self._root = ElementTree.Element(root.tag, root.attrib)
            else:
                _add_totals(self._root, root)
            self._root.extend(others)
        for suite in suites:
            if (first := self._suites.setdefault(suite.get("name"), suite)) is not suite:
                self._extend(first, suite)

    @staticmethod
    def _extend(first: ElementTree.Element, suite: ElementTree.Element) -> None:
        _add_totals(first, suite)
        for child in suite:
            if child.tag == "properties" and (properties := first.find("properties")) is not None:
                known = [entry.attrib for entry in properties]
                properties.extend([entry for entry in child if entry.attrib not in known])
            else:
                first.append(child)

    def write(self, target: Path) -> None:
        suites = list(self._suites.values())
        if self._root is None and len(suites) == 1:  # as CTest writes it
            root = suites[0]
        else:
            root = ElementTree.Element("testsuites") if self._root is None else self._root
            root.extend(suites)
        ElementTree.ElementTree(root).write(target, "utf-8", xml_declaration=True)


class _JsonMerger:
    """Lists of results are joined, and totals are added up. Whatever else there is stays as in the first report."""

    def __init__(self) -> None:
        self._document: dict[str, Any] = {}

    def add(self, part: Path) -> None:
        document = self._document
        for key, value in json.loads(part.read_bytes()).items():
            if key not in document:
                document[key] = value
            elif isinstance(value, list) or (key in (*_TOTALS, "duration") and isinstance(value, int | float)):
                document[key] += value
            elif key == "summary" and isinstance(value, dict):
                document[key] |= {name: document[key].get(name, 0) + count for name, count in value.items()}
            elif key == "exitcode":
                document[key] = max({document[key], value} - {_NO_TESTS_COLLECTED}, default=_NO_TESTS_COLLECTED)

    def write(self, target: Path) -> None:
        target.write_text(json.dumps(self._document), "utf-8")


class _LinesMerger:
    def __init__(self) -> None:
        self._parts: list[Path] = []

    def add(self, part: Path) -> None:
        self._parts.append(part)

    def write(self, target: Path) -> None:
        with target.open("w+b") as merged:
            for part in self._parts:
                with part.open("rb") as file:
                    shutil.copyfileobj(file, merged)
                    file.seek(max(0, file.tell() - 1))
                    if file.read() != b"\n":
                        merged.write(b"\n")


_MERGERS: dict[str | None, type[_Merger]] = {
    "xml": _JunitMerger,
    "pytest-json-report": _JsonMerger,
    "pytest-benchmark": _JsonMerger,
    "google-benchmark": _JsonMerger,
    "googletest-json": _JsonMerger,
    "pytest-report-log": _LinesMerger,
    "json-lines": _LinesMerger,
}


def format_of(path: Path) -> str | None:
    with path.open("rb") as file:
        return detect_format(file.read(HEAD_BYTES), path.name)


def merge(parts: Sequence[Path], target: Path) -> list[Path]:
    """Write the parts to `target` as one report. Return those that are left out: damaged, or of another format."""
    formats = {part: format_of(part) for part in parts}
    usual = Counter(name for name in formats.values() if name in _MERGERS).most_common(1)
    if not usual:
        return list(parts)
    merger, left_out = _MERGERS[usual[0][0]](), []
    for part in parts:
        if formats[part] != usual[0][0]:
            left_out.append(part)
            continue
        try:
            merger.add(part)
        except ValueError:
            left_out.append(part)
    if len(left_out) < len(parts):
        merger.write(target)
    return left_out
