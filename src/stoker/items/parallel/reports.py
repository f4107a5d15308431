"""Keeps items from overwriting each other's reports, and merges the reports at the end.

Each item writes a part beside the path that the user gave: `report.xml` becomes `report.part-RUN-ITEM.xml`. So even if
nothing is left to merge the parts, they are where a job looks for reports. A path that is known to be a report's is
changed in the command. A plugin does the same inside pytest, which also has options from variables and files.
"""

import filecmp
import os
import re
import shutil
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from importlib.resources import files
from pathlib import Path

import msgspec
from msgspec import Struct

from stoker import __version__
from stoker.items.parallel import merging
from stoker.items.parallel.overwritten import OverwrittenReports
from stoker.items.parallel.template import command_for

_OPTION = re.compile(
    r"(?s)(--(?:junit-?xml|report-log|json-report-file|benchmark-json|benchmark_out|output-junit|xunit-xml-output))"
    r"(?:=(.+))?"
)
_GOOGLETEST_OPTION = re.compile(r"(?s)(--gtest_output=(?:xml|json):)(.+)")
_JUNIT_REPORT = re.compile(
    r"""(?ix)
    (?: --[\w-]* (?:[jx]unit|reporter-destination) [\w-]* [=\s]  # an option,
      | [jx]unit\w*= | gtest_output=xml:                         # a variable,
      | (?<=[\s'"])>                                             # or a shell's redirection
    ) \s* ['"]?
    ( (?:[\w./+$-] | \$\{\w+\})+ \.xml ) (?=$|[\s'";&|)])
    """
)
"""A path at which a command writes XML. Unlike the options above, it may stand in the middle of a script."""
_SEARCHED_DEPTH = 4
_PLUGIN = "stoker_parallel"


class _PluginNote(Struct):
    """One line of what the plugin says about an item."""

    part: str = ""
    has_no_tests: bool = False
    coverage_file: str = ""


def _install_plugin(folder: Path) -> None:
    """Make a folder in which pytest finds the plugin, as if it were an installed package."""
    (metadata := folder / f"{_PLUGIN}-{__version__}.dist-info").mkdir(parents=True)
    (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {_PLUGIN}\nVersion: {__version__}\n")
    (metadata / "entry_points.txt").write_text(f"[pytest11]\n{_PLUGIN} = {_PLUGIN}\n")
    (folder / f"{_PLUGIN}.py").write_bytes(files(__package__).joinpath("pytest_plugin.py").read_bytes())


def _can_be_redirected(path: str) -> bool:
    is_special = path.startswith(("/dev/std", "/dev/fd/", "-")) or (os.path.exists(path) and not os.path.isfile(path))
    return not (is_special or path.lower() == "none" or path.endswith(("/", ".gz", ".bz2", ".xz")))


class ItemReports:
    """The reports of all items. An item is known by its number."""

    def __init__(
        self, template: Sequence[str], env: Mapping[str, str], scratch: Path, warn: Callable[[str], None]
    ) -> None:
        self._run = os.urandom(3).hex()
        self._template = template
        written = set(_JUNIT_REPORT.findall(" ".join(template)))
        self._common_reports = {path for path in written if "$" not in os.path.expandvars(path)}
        """The paths at which all items would write, as the template spells them."""
        self._scratch = scratch
        self._warn = warn
        self._parts: dict[int, set[Path]] = defaultdict(set)
        self._targets: set[Path] = set()
        self.without_tests: set[int] = set()
        """The items for which pytest found no test to run."""
        self._coverage_files: dict[int, str] = {}
        _install_plugin(scratch / "plugin")
        self._python_path = os.pathsep.join(filter(None, [env.get("PYTHONPATH"), str(scratch / "plugin")]))
        words = [*template, env.get("PYTEST_ADDOPTS", ""), env.get("GTEST_OUTPUT", "")]
        self._overwritten = OverwrittenReports(words, scratch, self._is_kept_apart)

    def _tag(self, number: int | str) -> str:
        return f".part-{self._run}-{number}"

    def _notes(self, number: int) -> Path:
        return self._scratch / f"{number}.notes"

    def _target_of(self, part: Path, number: int) -> Path:
        return part.with_name(part.name.replace(self._tag(number), ""))

    def _add_part(self, part: Path, number: int) -> None:
        self._parts[number].add(part)
        self._targets.add(self._target_of(part, number))

    def _is_kept_apart(self, path: Path) -> bool:
        if self._tag("") in path.name or path in self._targets:
            return True
        return any(os.path.realpath(target) == str(path) for target in self._targets)

    def _part_for(self, path: str, number: int) -> str:
        stem, suffix = os.path.splitext(path)
        return stem + self._tag(number) + suffix

    def _redirect(self, path: str, number: int) -> str:
        if self._tag(number) in path or not _can_be_redirected(path):
            return path
        part = self._part_for(path, number)
        self._add_part(Path(os.path.abspath(os.path.expandvars(part))), number)
        return part

    def command(self, item: str, number: int) -> list[str]:
        """Return an item's command, with each report that it names replaced by the item's part."""
        template = self._template
        for path in self._common_reports:  # every mention, since a script may go on to read its report
            mention, part = re.compile(rf"(?<![\w./+$}}-]){re.escape(path)}(?![\w.-])"), self._redirect(path, number)
            template = [mention.sub(part, word) for word in template]
        command = command_for(template, item, number)
        words = list(command)
        for position, word in enumerate(command):
            if option := _GOOGLETEST_OPTION.fullmatch(word):
                words[position] = option[1] + self._redirect(option[2], number)
            elif (option := _OPTION.fullmatch(word)) and option[2]:
                words[position] = f"{option[1]}={self._redirect(option[2], number)}"
            elif option and position + 1 < len(command):
                words[position + 1] = self._redirect(command[position + 1], number)
        return words

    def variables(self, number: int) -> dict[str, str]:
        """Return the variables that make an item's pytest load the plugin."""
        return {"PYTHONPATH": self._python_path, "STOKER_ITEM_REPORTS": f"{self._tag(number)}:{self._notes(number)}"}

    def _read_notes(self, number: int) -> list[_PluginNote]:
        with suppress(OSError, msgspec.DecodeError):
            return msgspec.json.Decoder(_PluginNote).decode_lines(self._notes(number).read_bytes())
        return []

    def collect(self, number: int) -> None:
        """Take note of what an item's try has written."""
        for notes in self._scratch.glob("*.notes"):  # an item that still runs may have put its report in place already
            writer = int(notes.stem)
            for note in self._read_notes(writer):
                if note.part:
                    self._add_part(Path(note.part), writer)
                if note.has_no_tests:
                    self.without_tests.add(writer)
                if note.coverage_file:
                    self._coverage_files[writer] = note.coverage_file
        self._notes(number).unlink(missing_ok=True)
        self._overwritten.save(number)

    def discard(self, number: int) -> None:
        """Delete the reports of a try that is about to be repeated."""
        self.without_tests.discard(number)
        self._overwritten.discard(number)
        for part in self._parts.pop(number, ()):
            with suppress(OSError):
                if filecmp.cmp(part, target := self._target_of(part, number), shallow=False):
                    target.unlink()
            with suppress(OSError):
                part.unlink()

    def _merge_into(self, target: Path, parts: list[Path]) -> None:
        destination = target.resolve()
        if len(parts) == 1:
            shutil.move(parts[0], destination)
            return
        draft = parts[0].with_name(f"{parts[0].name}.tmp")
        try:
            left_out = merging.merge(parts, draft)
            if len(left_out) < len(parts):
                shutil.move(draft, destination)
        finally:
            draft.unlink(missing_ok=True)
        for part in parts:
            if part in left_out:
                self._warn(f"{part} stays a file of its own, since it is damaged or in a format that is not merged")
            else:
                part.unlink()

    def _find_stray_parts(self) -> None:
        """Look for parts that a command wrote from another folder, as `ctest --test-dir build` does."""
        for depth in range(_SEARCHED_DEPTH):
            for part in Path.cwd().glob(f"{'*/' * depth}*{self._tag('*')}"):
                if found := re.search(rf"{self._tag('([0-9]+)')}(\.\w+)?$", part.name):
                    self._add_part(part, int(found[1]))

    def _written_parts(self) -> dict[Path, list[Path]]:
        """Return the parts that exist, in the items' order, by the path that the user gave."""
        by_target = defaultdict(list)
        for number in sorted(self._parts):
            for part in sorted(filter(os.path.isfile, self._parts[number])):
                by_target[self._target_of(part, number)].append(part)
        return by_target

    def merge(self) -> list[Path]:
        """Merge the parts into the paths that the user gave, and return those paths."""
        if self._targets - self._written_parts().keys():
            with suppress(OSError):
                self._find_stray_parts()
        if len(set(self._coverage_files.values())) < len(self._coverage_files):
            self._warn(
                "the items overwrite each other's coverage data; put 'env COVERAGE_FILE=.coverage.{#}' before the "
                "command, and run 'coverage combine' afterwards"
            )
        for warning in self._overwritten.warnings():
            self._warn(warning)
        for path, copies in self._overwritten.copies().items():
            for number, copy in copies.items():
                with suppress(OSError):
                    self._add_part(Path(shutil.move(copy, self._part_for(str(path), number))), number)
        by_target = self._written_parts()
        for target, parts in by_target.items():
            try:
                self._merge_into(target, parts)
            except OSError as error:
                self._warn(f"the items' reports stay beside {target}, which cannot be written: {error.strerror}")
        return [target for target in by_target if target.exists()]
