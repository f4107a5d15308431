"""Reads the text files that users supply, with errors that say what to fix."""

from pathlib import Path

from stoker.errors import StokerError

MAX_SIZE = 32 * 1024 * 1024


class NotUtf8Error(StokerError):
    """A file is not UTF-8 text. `line` is the line of its first invalid byte."""

    reason = "the file is not UTF-8 text"

    def __init__(self, name: object, line: int) -> None:
        super().__init__(f"{name}:{line}: {self.reason}", "save it as UTF-8")
        self.line = line


def decode(data: bytes, name: object) -> str:
    """Decode UTF-8, dropping a byte order mark and converting every line ending to a line feed."""
    try:
        return data.decode("utf-8-sig").replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise NotUtf8Error(name, line) from None


def read_text(path: Path) -> str:
    """Return a file's text. Raise StokerError if it is unreadable, too large or not UTF-8."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_SIZE + 1)
    except OSError as error:
        raise StokerError(f"cannot read {path}: {error.strerror}", "check the path") from None
    if len(data) > MAX_SIZE:
        raise StokerError(f"{path} is larger than {MAX_SIZE >> 20} MiB", "check that it is the right file")
    return decode(data, path)
