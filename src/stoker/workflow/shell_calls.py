"""Lists the programs that a shell script calls, with whether each call is sure to be made and to matter."""

import re
from collections.abc import Iterator
from functools import lru_cache

from msgspec import Struct
from msgspec.structs import replace

from stoker.workflow.shell_parser import Command, Script, Word, commands_in, parse, program

ASSIGNMENT = re.compile(r"[A-Za-z_]\w*(?:\[[^]]*\])?\+?=")
SHELLS = re.compile(r"(?:ba|z|da)?sh")

_MAX_NESTING = 3
WRAPPERS = {
    "sudo": ("-u", "-g", "-C", "-D", "-p", "--user", "--group"),
    "env": ("-u", "-C"),
    "timeout": ("-k", "-s", "--kill-after", "--signal"),
    "nice": ("-n",),
    "xargs": ("-I", "-n", "-P", "-L", "-d", "-a"),
    "time": ("-f", "-o"),
    **dict.fromkeys(("exec", "command", "nohup", "setsid", "stdbuf"), ()),
}
"""Programs that run the rest of their command line, each with its options that take a value."""
_TESTS = frozenset("[ [[ test command which type hash grep".split())
_SUBSTITUTION = re.compile(r"\$\((?!\()((?:[^()]|\([^()]*\))*)\)")


class ShellOptions(Struct):
    """The shell options that decide what happens to a failure."""

    errexit: bool = False
    pipefail: bool = False

    def apply(self, words: list[str]) -> "ShellOptions":
        """Apply the options of `set`, or of a shell's command line, in place. Return this object."""
        for before, word in zip(["", *words], words, strict=False):
            if re.fullmatch(r"[-+][a-zA-Z]*e[a-zA-Z]*", word):
                self.errexit = word[0] == "-"
            elif word in ("errexit", "pipefail"):
                setattr(self, word, before.startswith("-"))
        return self


def parse_shell_options(command_line: str) -> ShellOptions | None:
    """Return the options that a `shell:` value starts with, or None if it is not a POSIX shell."""
    words = command_line.split()
    if len(words) <= 1:
        return {"": ShellOptions(True), "sh": ShellOptions(True), "bash": ShellOptions(True, True)}.get("".join(words))
    return ShellOptions().apply(words) if any(SHELLS.fullmatch(word.rpartition("/")[2]) for word in words) else None


class Circumstances(Struct, frozen=True):
    """What the script around a command means for it."""

    conditional: bool = False
    """The script may never get there."""
    handled: bool = False
    """The script expects that it may fail, as with `|| true` or in the condition of an `if`."""
    unchecked: bool = False
    """Its failure does not end the script, though the script does not provide for one."""
    for_want_of: tuple[str, ...] = ()
    """The script gets there only if these programs are missing, as after `if ! command -v NAME`."""

    def within(self, outer: "Circumstances") -> "Circumstances":
        return Circumstances(
            self.conditional or outer.conditional,
            self.handled or outer.handled,
            self.unchecked or outer.unchecked,
            self.for_want_of + outer.for_want_of,
        )


class Call(Struct, frozen=True):
    """A call of a program, a built-in or a function. `sudo make` is two calls."""

    words: list[Word]
    """The program and its arguments. It is empty for a command that only assigns or redirects."""
    command: Command
    circumstances: Circumstances
    is_inline: bool = False
    """What it runs is in the script too: it calls one of its functions, or is a shell with `-c`."""

    @property
    def name(self) -> str:
        return program(self.words[0]) if self.words else ""


def _wrapped(words: list[Word]) -> list[Word]:
    """Return the command that a wrapper such as `sudo` or `timeout` runs, or nothing."""
    name, rest = program(words[0]), words[1:]
    if name not in WRAPPERS or (name == "command" and rest and rest[0].text in ("-v", "-V")):
        return []
    while rest and (rest[0].text.startswith("-") or ASSIGNMENT.match(rest[0].text)):
        rest = rest[2:] if rest[0].text in WRAPPERS[name] else rest[1:]
    return rest[1:] if name == "timeout" else rest


def _is_shell_with_script(words: list[Word]) -> bool:
    return len(words) > 2 and bool(SHELLS.fullmatch(program(words[0])) and re.fullmatch(r"-[a-z]*c", words[-2].text))


def _fails(script: Script) -> bool:
    """Return whether the handler after `||` ends in a failure of its own."""
    return any(re.fullmatch(r"false|(?:exit|return)(?: [^0].*)?", command.text) for command in commands_in(script))


def _has_test(script: Script) -> bool:
    return any(command.words[0].text in _TESTS for command in commands_in(script))


def _looked_up(script: Script, negated: bool) -> tuple[str, ...]:
    """Return the program that a script looks for, if it is only `command -v NAME` or the like."""
    if len(script) != 1 or script[0].commands[0].negated != negated:
        return ()
    match = re.fullmatch(r"(?:command -v|which|type|hash) ([\w.+-]+)", script[0].commands[0].text)
    return (match[1],) if match else ()


class _CallFinder:
    def __init__(self, options: ShellOptions, nesting: int, functions: set[str]) -> None:
        self.options = options
        self.nesting = nesting
        self.may_have_ended = False
        self.functions = functions

    def in_script(self, script: Script, outer: Circumstances) -> Iterator[Call]:
        start = 0
        for end, pipeline in enumerate(script, 1):
            if pipeline.then in (";", "&") or end == len(script):
                yield from self.in_list(script[start:end], end == len(script), outer)
                start = end

    def in_list(self, chain: Script, is_last: bool, outer: Circumstances) -> Iterator[Call]:
        """Yield the calls of pipelines that are joined by `&&` and `||`."""
        conditional = False
        handler = max((n + 1 for n, pipeline in enumerate(chain) if pipeline.then == "||"), default=0)
        is_forgiving = not _fails(chain[handler:]) or sum(pipeline.then == "||" for pipeline in chain) > 1
        for index, pipeline in enumerate(chain):
            is_checked = is_last or index < handler or (self.options.errexit and index == len(chain) - 1)
            for command in pipeline.commands:
                is_piped = command is not pipeline.commands[-1] and not self.options.pipefail
                own = Circumstances(
                    conditional or self.may_have_ended,
                    handled=command.negated or (index < handler and is_forgiving),
                    unchecked=is_piped or not is_checked or chain[-1].then == "&",
                    for_want_of=_looked_up(chain[:1], negated=False) if index and chain[0].then == "||" else (),
                )
                yield from (self.in_compound if command.parts else self.in_command)(command, own.within(outer))
            conditional = conditional or pipeline.then == "||" or _has_test([pipeline])

    def in_compound(self, command: Command, outer: Circumstances) -> Iterator[Call]:
        self.functions.add(command.function)
        for (_, before), (keyword, script) in zip([("", []), *command.parts], command.parts, strict=False):
            if keyword != "for":
                missing = _looked_up(before, negated=True) if keyword == "then" else ()
                is_test = keyword in ("if", "elif", "while", "until")
                is_group = keyword in ("{", "(") and not command.function
                own = Circumstances(not is_group, is_test, for_want_of=missing)
                yield from self.in_script(script, own.within(outer))

    def in_command(self, command: Command, circumstances: Circumstances) -> Iterator[Call]:
        for word in command.words:
            # `x=$(a)` fails with `a`. Elsewhere the status is lost, and the text may have been in single quotes.
            is_assigned = len(command.words) == 1 and ASSIGNMENT.match(word.text)
            inner = circumstances if is_assigned else replace(circumstances, handled=True)
            for match in _SUBSTITUTION.finditer(word.text) if "$(" in word.text else ():
                yield from self.in_text(match[1], word.line, ShellOptions(False, self.options.pipefail), inner)
        start = next((n for n, word in enumerate(command.words) if not ASSIGNMENT.match(word.text)), None)
        words = [] if start is None else command.words[start:]
        is_function = bool(words) and words[0].text in self.functions
        yield Call(words, command, circumstances, is_function or _is_shell_with_script(words))
        while words and (wrapped := _wrapped(words)):
            words = wrapped
            yield Call(words, command, circumstances, _is_shell_with_script(words))
        texts = [word.text for word in words]
        if texts[:1] == ["set"]:
            self.options.apply(texts)
        elif texts in (["exit"], ["exit", "0"], ["return"], ["return", "0"]):
            self.may_have_ended = True
        elif _is_shell_with_script(words):
            yield from self.in_text(texts[-1], words[-1].line, ShellOptions().apply(texts[:-1]), circumstances)

    def in_text(self, text: str, line: int, options: ShellOptions, outer: Circumstances) -> Iterator[Call]:
        if self.nesting < _MAX_NESTING:
            yield from _CallFinder(options, self.nesting + 1, self.functions).in_script(parse(text, line), outer)


@lru_cache(maxsize=512)
def find_calls(source: str, errexit: bool = True, pipefail: bool = False) -> list[Call]:
    """Return a script's calls in the order of its text. Those in another machine or a container are left out."""
    return list(_CallFinder(ShellOptions(errexit, pipefail), 0, set()).in_script(parse(source), Circumstances()))
