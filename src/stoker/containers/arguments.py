"""Parses and rebuilds a container engine's command line, by the engine's own rules."""

import csv
import io
from collections.abc import Collection, Iterable, Sequence

from msgspec import Struct


class CommandOption(Struct, frozen=True):
    """One option of a command line. A switch that is given bare has no value."""

    name: str
    value: str | None = None

    @property
    def is_on(self) -> bool:
        return (self.value or "true").lower() in ("1", "t", "true")


class CommandLine(Struct):
    """A parsed command line. `switches` are the options that take no value."""

    options: list[CommandOption]
    operands: list[str]
    switches: Collection[str] = ()

    def named(self, *names: str) -> list[CommandOption]:
        return [option for option in self.options if option.name in names]

    def values(self, *names: str) -> list[str]:
        return [option.value for option in self.named(*names) if option.value is not None]

    def has(self, *names: str) -> bool:
        """Return whether a switch is on. Its last occurrence decides."""
        return any(option.is_on for option in self.named(*names)[-1:])

    def words(self) -> list[str]:
        """Return the command line as arguments."""
        words = []
        for option in self.options:
            if option.value is None:
                words.append(option.name)
            elif option.name in self.switches:
                words.append(f"{option.name}={option.value}")
            else:
                words += (option.name, option.value)
        if self.operands and self.operands[0].startswith("-") and self.operands[0] != "-":
            words.append("--")
        return words + self.operands


class MissingValueError(Exception):
    """The command line ends where an option's value should be. The engine's own message explains that best."""


def split(args: Sequence[str], switches: Collection[str], mixed: bool = False) -> CommandLine:
    """Parse arguments.

    Every option except the `switches` takes a value. Unless `mixed`, the first operand ends the options.
    """
    line = CommandLine([], [], {*switches, "--help"})
    words = iter(args)
    for word in words:
        if word == "--":
            line.operands += words
        elif word == "-" or not word.startswith("-"):
            line.operands += [word] if mixed else [word, *words]
        else:
            if word.startswith("--"):
                name, equals, value = word.partition("=")
                rest = equals + value
            else:
                name, rest = word[:2], word[2:]
                while name in switches and rest and rest[0] != "=":
                    line.options.append(CommandOption(name))
                    name, rest = f"-{rest[0]}", rest[1:]
            if rest:
                line.options.append(CommandOption(name, rest.removeprefix("=")))
            elif name in line.switches:
                line.options.append(CommandOption(name))
            elif (following := next(words, None)) is None:
                raise MissingValueError(name)
            else:
                line.options.append(CommandOption(name, following))
    return line


def read_fields(value: str) -> list[tuple[str, str]]:
    """Parse the `key=value` fields of --gpus, --mount or --network. A bare word is a key with an empty value."""
    fields = next(csv.reader([value.replace("\r", " ").replace("\n", " ")]), [])
    return [(key.strip(), text) for key, _, text in (field.partition("=") for field in fields)]


def write_fields(fields: Iterable[tuple[str, str]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="").writerow(f"{key}={value}" if value else key for key, value in fields)
    return text.getvalue()
