"""An engine's command line, split as the engine splits it."""

import csv
import io
from collections.abc import Collection, Iterable, Sequence

from msgspec import Struct


class CommandOption(Struct, frozen=True):
    name: str
    value: str | None = None

    @property
    def is_on(self) -> bool:
        return (self.value or "true").lower() in ("1", "t", "true")


class CommandLine(Struct):
    options: list[CommandOption]
    operands: list[str]
    switches: Collection[str] = ()

    def named(self, *names: str) -> list[CommandOption]:
        return [option for option in self.options if option.name in names]

    def values(self, *names: str) -> list[str]:
        return [option.value for option in self.named(*names) if option.value is not None]

    def has(self, *names: str) -> bool:
        """Whether a switch is on."""
        return any(option.is_on for option in self.named(*names)[-1:])

    def words(self) -> list[str]:
        words = []
        for option in self.options:
            if option.value is None:
                words.append(option.name)
            elif option.name in self.switches:
                words.append(f"{option.name}={option.value}")
            else:
                words += (option.name, option.value)
        return [
            *words,
            *(["--"] if self.operands and self.operands[0][:1] == "-" != self.operands[0] else []),
            *self.operands,
        ]


class MissingValueError(Exception):
    """The line ends where an option's value should be. The engine's own message says so best."""


def split(args: Sequence[str], switches: Collection[str], mixed: bool = False) -> CommandLine:
    """Any option but the `switches` takes a value. Unless `mixed`, the first operand ends the options."""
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
    """The `key=value` fields of --gpus, --mount and --network. A bare word is a key with no value."""
    fields = next(csv.reader([value.replace("\r", " ").replace("\n", " ")]), [])
    return [(key.strip(), text) for key, _, text in (field.partition("=") for field in fields)]


def write_fields(fields: Iterable[tuple[str, str]]) -> str:
    csv.writer(text := io.StringIO(), lineterminator="").writerow(f"{k}={v}" if v else k for k, v in fields)
    return text.getvalue()
