"""Workflow commands: the `::command::` lines in a step's output, and command files such as GITHUB_ENV."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING

from msgspec import Struct

from stoker.errors import StokerError
from stoker.worker.output.step_log import StepLog

if TYPE_CHECKING:
    from stoker.worker.output.matchers import ProblemMatcher

MAX_SUMMARY = 1024 * 1024
MAX_FILE = 16 * 1024 * 1024
FOLDER = "_runner_file_commands"
FILES = ("env", "path", "output", "state", "step_summary")

_MAX_UNMASKED_TOKEN = 6
_COMMANDS = frozenset(
    "add-mask add-matcher add-path debug echo endgroup error group notice remove-matcher save-state set-env "
    "set-output stop-commands warning".split()
)
_CURRENT_FORM = re.compile(r"\ufeff?\s*::([^\s:]*)(?: (.*?))?::(.*)", re.S)
_OLD_FORM = re.compile(r"(?>.*?##\[)([^\s\]]*)(?: ([^\]]*))?\](.*)", re.S)
_ESCAPES = {"%0D": "\r", "%0A": "\n", "%25": "%"}


class StepEffects(Struct):
    """What a step has set for later steps."""

    env: dict[str, str] = {}
    path: list[str] = []
    outputs: dict[str, str] = {}
    state: dict[str, str] = {}


def _unescape(text: str, escapes: dict[str, str]) -> str:
    return re.sub(r"%[0-9A-F]{2}", lambda match: escapes.get(match[0], match[0]), text)


def _parse(line: str) -> tuple[str, dict[str, str], str] | None:
    """Return a command's name, properties and data, or None if the line is not a command."""
    if (match := _CURRENT_FORM.fullmatch(line)) and match[1].lower() in _COMMANDS:
        separator, data_escapes, property_escapes = ",", _ESCAPES, _ESCAPES | {"%3A": ":", "%2C": ","}
    elif (match := _OLD_FORM.match(line)) and match[1].lower() in _COMMANDS:
        separator = ";"
        data_escapes = property_escapes = _ESCAPES | {"%3B": ";", "%5D": "]"}
    else:
        return None
    pairs = (pair.partition("=") for pair in (match[2] or "").strip().split(separator))
    properties = {name.lower(): _unescape(value.lstrip("="), property_escapes) for name, _, value in pairs if value}
    return match[1].lower(), properties, _unescape(match[3], data_escapes)


def _assignments(text: str, variable: str) -> Iterator[tuple[str, str]]:
    """Yield the names and values in a command file. `variable` names the file in errors."""
    lines = enumerate(text.split("\n"), 1)
    for number, line in lines:
        if not line:
            continue
        match = re.fullmatch(r"(.*?)(=|<<)(.*)", line, re.S)
        if not match or not match[1] or (match[2] == "<<" and not match[3]):
            hint = "write NAME=value, or NAME<<END for a value of several lines"
            raise StokerError(f"line {number} of ${variable} is not an assignment: '{line}'", hint)
        name, marker, value = match.groups()
        if marker == "<<":
            body = []
            for _, inner in lines:
                if inner == value:
                    break
                body.append(inner)
            else:
                hint = "the closing delimiter must be on a line of its own"
                raise StokerError(f"'{name}' in ${variable} is never closed by '{value}'", hint)
            value = "\n".join(body)
        yield name, value


class CommandProcessor:
    """Applies the workflow commands and command files of one step."""

    def __init__(self, log: StepLog, effects: StepEffects, debug: bool, variables: Mapping[str, str]) -> None:
        """`variables` are the step's. Two of them allow commands that are otherwise refused."""
        self.log = log
        self.effects = effects
        self.debug = debug
        self._variables = variables
        self.failed = False
        self._echo = False
        self._has_finished = False
        self._paused_until: re.Pattern[str] | None = None
        self._output_names: dict[str, str] = {}

    def handle(self, line: str) -> bool:
        """Apply a line if it is a command. Return True if the line is to be left out of the log."""
        if self._paused_until is not None:
            if self._paused_until.match(line):
                self._paused_until = None
            return False
        command = _parse(line)
        if command is None:
            return False
        name, properties, data = command
        if self._has_finished and name != "add-mask":
            return True
        try:
            self._run(name, properties, data)
        except StokerError as error:
            self.failed = True
            self.log.annotate("error", str(error))
        return not self._echo or name in ("add-mask", "notice", "warning", "error", "debug")

    def _allows(self, what: str) -> bool:
        return self._variables.get(f"ACTIONS_ALLOW_UNSECURE_{what}", "").strip().lower() == "true"

    def _run(self, name: str, properties: dict[str, str], data: str) -> None:
        match name:
            case "add-mask":
                self.log.masker.add(data)
            case "notice" | "warning" | "error":
                self.log.annotate(name, data, self._with_relative_file(properties))
            case "debug" if self.debug:
                self.log.say(f"##[debug]{data}")
            case "group":
                self.log.say(f"##[group]{data}")
            case "endgroup":
                self.log.say("##[endgroup]")
            case "echo":
                if data.strip().lower() not in ("on", "off"):
                    raise StokerError(f"::echo:: takes on or off, not '{data}'")
                self._echo = data.strip().lower() == "on"
            case "stop-commands":
                if data.lower() in _COMMANDS | {"", "pause-logging"} and not self._allows("STOPCOMMAND_TOKENS"):
                    raise StokerError(f"'{data}' cannot be the token of ::stop-commands::", "use a random one")
                if len(data) > _MAX_UNMASKED_TOKEN:
                    self.log.masker.add(data)
                token = re.escape(data)
                self._paused_until = re.compile(rf"\s*::{token}( .*)?::|(?>.*?##\[){token}( .*)?\]", re.I)
            case "set-output" | "save-state":
                file = name.partition("-")[2]
                self._assign(file, self._required_name(name, properties), data)
                self.log.annotate("warning", f"::{name}:: is deprecated; write to $GITHUB_{file.upper()} instead")
            case "set-env" | "add-path" if not self._allows("COMMANDS"):
                raise StokerError(f"::{name}:: is disabled", f"write to $GITHUB_{name[4:].upper()} instead")
            case "set-env":
                self._assign("env", self._required_name(name, properties), data)
            case "add-path" if not data:
                raise StokerError("::add-path:: needs a folder")
            case "add-path":
                self.effects.path.append(data)
            case "add-matcher" if not data:
                self.log.annotate("warning", "::add-matcher:: needs the path of a file")
            case "add-matcher":
                self.log.matchers.add(self._load_matchers(data))
            case "remove-matcher" if ("owner" in properties) == bool(data):
                self.log.annotate("warning", "::remove-matcher:: needs either an owner or the path of a file")
            case "remove-matcher":
                owners = [matcher.owner for matcher in self._load_matchers(data)] if data else [properties["owner"]]
                self.log.matchers.remove(owners)

    def _with_relative_file(self, properties: dict[str, str]) -> dict[str, str]:
        """Return an annotation's properties, with a file in the workspace given relative to it."""
        path = self.log.on_host(properties["file"]) if os.path.isabs(properties.get("file", "")) else None
        if path and path.is_relative_to(self.log.workspace):
            return properties | {"file": str(path.relative_to(self.log.workspace))}
        return properties

    def _load_matchers(self, file: str) -> "list[ProblemMatcher]":
        from stoker.worker.output.matchers import load

        if "\0" in file or (path := self.log.on_host(file)) is None:
            raise StokerError(f"{file} is not a file that the runner can read", "copy it to $RUNNER_TEMP first")
        return load(self.log.copy_of(path) if self.log.copy_of else path)

    @staticmethod
    def _required_name(command: str, properties: dict[str, str]) -> str:
        if "name" not in properties:
            raise StokerError(f"::{command}:: needs a name", f"write ::{command} name=NAME::value")
        return properties["name"]

    def _assign(self, file: str, name: str, value: str) -> None:
        if file == "output":  # their names ignore case
            self.effects.outputs[self._output_names.setdefault(name.lower(), name)] = value
        elif file == "state":
            self.effects.state[name] = value
        elif name.upper() == "NODE_OPTIONS":
            self.log.annotate("error", "NODE_OPTIONS cannot be set through $GITHUB_ENV")
        else:
            self.effects.env[name] = value

    def finish(self, paths: dict[str, str]) -> None:
        """Apply the command files of a step that has ended. A process that outlives it can only add masks."""
        self._has_finished = True
        for name, path in paths.items():
            try:
                if text := _read(path):
                    self._apply(name, text)
            except StokerError as error:
                self.failed = True
                self.log.annotate("error", str(error))

    def _apply(self, name: str, text: str) -> None:
        variable = f"GITHUB_{name.upper()}"
        if name == "step_summary":
            if len(text.encode()) > MAX_SUMMARY:
                self.log.annotate("error", f"${variable} is larger than {MAX_SUMMARY >> 20} MiB, and was dropped")
            else:
                self.log.summary += self.log.masker.text(text)
        elif len(text) > MAX_FILE:
            raise StokerError(f"${variable} is larger than {MAX_FILE >> 20} MiB", "pass large data in a file")
        elif name == "path":
            self.effects.path += re.findall(r"[^\r\n]+", text)
        else:
            for key, value in _assignments(text, variable):
                self._assign(name, key, value)


def create_files(paths: dict[str, str]) -> None:
    """Create empty command files, which share one folder. `paths` has them by name."""
    os.makedirs(os.path.dirname(paths["env"]), exist_ok=True)
    for path in paths.values():
        os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666))


def open_to_all_users(command_files: Iterable[str]) -> None:
    """Let a container write to the command files, whichever user it runs as."""
    for path in command_files:
        os.chmod(path, 0o666)


def _read(path: str) -> str:
    text = ""
    with suppress(OSError):  # a step may remove its own files
        if os.stat(path).st_size:
            with open(path, encoding="utf-8-sig", errors="replace", newline="") as file:
                text = file.read(MAX_FILE + 1)
    return text
