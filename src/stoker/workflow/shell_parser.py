"""Parses the outline of a shell script: enough to list its commands and follow their status. It accepts any text."""

import re
from collections.abc import Iterator
from typing import TypeAlias

from msgspec import Struct

MAX_LENGTH = 32 * 1024
MAX_DEPTH = 30
MAX_WORDS = 200

_BLANK = re.compile(r"(?>(?:[ \t\r]+|\\\r?\n|#[^\n]*)*)")
_OPERATOR = re.compile(r"\d?<<-?(?!<)|\d?<<<|(?:\d|&)?(?:>>|[<>][&|]?)(?!\()|&&|\|\||\|&|;;|[;&|()\n]")
_PLAIN = re.compile(r"(?:[^\s;&|()<>'\"`\\$=]|[$=](?![({]))+")
_IN_QUOTES = re.compile(r'(?>(?:[^"\\$]|\\.|\$(?!\())*)', re.S)
_IN_BRACKETS = re.compile(r"(?>(?:[^(){}'\"\\]|\\.|'[^']*'|\"(?:[^\"\\]|\\.)*\")*)", re.S)
_CLOSERS = {"if": "fi", "case": "esac", "{": "}", "(": ")"} | dict.fromkeys(("for", "while", "until"), "done")
_DIVIDERS = ("then", "elif", "else", "do")


class Word(Struct):
    """A word or an operator of a script."""

    text: str
    """The text without its quotes."""
    line: int
    operator: bool = False


class Command(Struct):
    """A simple command with its redirections, or a compound command such as `if` or `for`."""

    words: list[Word] = []
    writes: list[Word] = []
    reads: list[Word] = []
    """The files that it reads from, and the text of its here-documents."""
    parts: list[tuple[str, "Script"]] = []
    """The parts of a compound command, each with the keyword before it."""
    function: str = ""
    """The name of the function whose body this compound command is."""
    negated: bool = False
    """It follows `!`."""

    @property
    def text(self) -> str:
        return " ".join(word.text for word in self.words)


class Pipeline(Struct):
    """Commands that are joined by `|`."""

    commands: list[Command]
    then: str = ";"
    """The operator after the pipeline: `;`, `&`, `&&` or `||`."""


Script: TypeAlias = list[Pipeline]


def _after_brackets(text: str, start: int) -> int:
    """Return the offset after the bracket that closes the one at `start`."""
    depth = 0
    while start < len(text):
        if text[start] in "({":
            depth += 1
        elif text[start] in ")}":
            depth -= 1
        if depth == 0:
            break
        match = _IN_BRACKETS.match(text, start + 1)
        assert match
        start = match.end()
    return start + 1


def _read_quoted(text: str, start: int) -> tuple[str, int]:
    """Read the double-quoted string at `start`. Return its content and the offset after it."""
    end = start + 1
    while match := _IN_QUOTES.match(text, end):
        end = match.end()
        if not text.startswith("$(", end):
            break
        end = min(_after_brackets(text, end + 1), len(text))
    return re.sub(r'\\(["$`\\])', r"\1", text[start + 1 : end]), end + 1


def _read_word(text: str, start: int) -> tuple[str, int]:
    """Read the word at `start`. Return its text without quotes, and the offset after it."""
    pieces = []
    while start < len(text):
        if match := _PLAIN.match(text, start):
            piece, end = match[0], match.end()
        elif text[start] == '"':
            piece, end = _read_quoted(text, start)
        elif text[start] in "'`":
            end = text.find(text[start], start + 1) + 1 or len(text) + 1
            piece = text[start + 1 : end - 1] if text[start] == "'" else f"$({text[start + 1 : end - 1]})"
        elif text[start] == "\\":
            piece, end = text[start + 1 : start + 2].strip("\n"), start + 2
        elif text[start] in "$=" or text.startswith(("<(", ">("), start):
            end = _after_brackets(text, start + 1)
            piece = text[start:end]
        else:
            break
        pieces.append(piece)
        start = end
    return "".join(pieces), start


def _tokenize(text: str, line: int) -> list[Word]:
    tokens: list[Word] = []
    here_documents: list[Word] = []
    position = counted = 0
    while blank := _BLANK.match(text, position):
        position = blank.end()
        if position >= len(text):
            break
        line, counted = line + text.count("\n", counted, position), position
        if match := _OPERATOR.match(text, position):
            tokens.append(Word(match[0].lstrip("0123456789"), line, operator=True))
            position = match.end()
            while here_documents and match[0] == "\n":
                word = here_documents.pop(0)
                end = re.compile(rf"^[ \t]*{re.escape(word.text)}[ \t]*$|\Z", re.M).search(text, position)
                assert end
                word.text, word.line, position = text[position : end.start()], line + 1, end.end()
        else:
            written, end_of_word = _read_word(text, position)
            word = Word(written, line)
            if tokens and tokens[-1].operator and tokens[-1].text in ("<<", "<<-"):
                here_documents.append(word)
            tokens.append(word)
            position = max(end_of_word, position + 1)
    return tokens


class _ShellParser:
    def __init__(self, tokens: list[Word]) -> None:
        self.remaining = tokens[::-1]

    def parse_compound(self, opener: str, depth: int) -> Command:
        command = Command()
        while opener:
            script, ending = self.parse_script(_CLOSERS[command.parts[0][0] if command.parts else opener], depth + 1)
            command.parts.append((opener, script))
            opener = ending if ending in _DIVIDERS else ""
        return command

    def parse_script(self, closer: str, depth: int) -> tuple[Script, str]:
        """Parse pipelines up to `closer` or a keyword such as `then`. Return them and the word that ended them."""
        script: Script = []
        commands, current = list[Command](), Command()
        ending = function = ""
        while self.remaining and not ending:
            token = self.remaining.pop()
            text, at_start = token.text, not current.words and not current.parts
            keyword = token.operator or at_start or bool(current.parts)
            if keyword and closer and (text == closer or text in _DIVIDERS):
                ending = text
            elif text == "(" and token.operator and self.remaining and self.remaining[-1].text == ")":
                self.remaining.pop()
                function, current = current.words[-1].text if current.words else "", Command()
            elif len(current.words) == 2 and current.words[0].text == "function" and text in ("{", "\n"):
                self.remaining.append(token)
                function, current = current.words[1].text, Command()
            elif text in _CLOSERS and (at_start or token.operator) and depth < MAX_DEPTH:
                current = self.parse_compound(text, depth)
                current.function, function = function, ""
            elif not token.operator:
                if at_start and text == "!":
                    current.negated = True
                elif len(current.words) < MAX_WORDS:
                    current.words.append(token)
            elif "<" in text or ">" in text:
                target = [self.remaining.pop()] if self.remaining and not self.remaining[-1].operator else []
                if not text.endswith("&"):
                    redirections = current.reads if "<" in text else current.writes
                    redirections.extend(target)
            elif text == ")":  # the pattern of a `case`
                commands, current = [], Command()
            elif not at_start:
                commands, current = [*commands, current], Command()
                if text not in ("|", "|&"):
                    script.append(Pipeline(commands, text if text in ("&", "&&", "||") else ";"))
                    commands = []
        if current.words or current.parts:
            commands.append(current)
        if commands:
            script.append(Pipeline(commands))
        return script, ending


def parse(text: str, line: int = 0) -> Script:
    """Parse a script whose first line has the number `line`. A text that is too long counts as empty."""
    return _ShellParser(_tokenize(text, line)).parse_script("", 0)[0] if len(text) <= MAX_LENGTH else []


def commands_in(script: Script) -> Iterator[Command]:
    """Yield the simple commands of a script, at any depth."""
    for pipeline in script:
        for command in pipeline.commands:
            for _, part in command.parts:
                yield from commands_in(part)
            if command.words:
                yield command


def program(word: Word) -> str:
    """Return the program that a word names, without its directory."""
    return word.text.rpartition("/")[2]


def locate_word(script: str, word: Word) -> tuple[str, int]:
    """Return the script and a word's offset in it as written, before its expressions were filled in."""
    start = sum(len(line) + 1 for line in script.split("\n")[: word.line])
    found = script.find(word.text.partition("\n")[0], start)
    return script, found if found >= 0 else min(start, max(0, len(script) - 1))
