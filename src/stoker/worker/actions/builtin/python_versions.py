"""Reads which Python version a workflow asks for."""

import re
import tomllib
from pathlib import Path

from stoker.errors import StokerError
from stoker.files import read_text


def request_for(version: str, freethreaded: bool) -> str:
    """Translate setup-python's form of a version to uv's: `3.x` becomes `3`, and `>=3.9 <3.12` gets a comma."""
    text = re.sub(r"(\.[x*])+$|-dev$|-nightly$", "", version.strip().lower().removeprefix("v"))
    text = re.sub(r"^(pypy|graalpy)-?([\d.]*)(-v.*)?$", r"\1@\2", text).rstrip("@")
    text = re.sub(r"-(alpha|beta|rc)\.(\d+)", lambda m: (m[1] if m[1] == "rc" else m[1][0]) + m[2], text)
    if span := re.fullmatch(r"(\S+) - (\S+)", text):
        text = f">={span[1]},<={span[2]}.999" if span[2].count(".") == 1 else f">={span[1]},<={span[2]}"
    elif near := re.fullmatch(r"([~^])(\d+)\.(\d+)(\.\d+)?", text):
        text = f"~={near[2]}.{near[3]}{near[4] or '.0'}" if near[1] == "~" else f">={text[1:]},<{int(near[2]) + 1}"
    text = re.sub(r"(?<=\d)\s+(?=[<>=!])", ",", text)
    return f"{text}t" if freethreaded and text[-1:].isdigit() else text


def versions_in(path: Path) -> list[str]:
    """Return the Python versions that a version file names."""
    text = read_text(path)
    if path.suffix == ".toml" or path.name == "Pipfile":
        try:
            table = tomllib.loads(text)
        except tomllib.TOMLDecodeError as error:
            raise StokerError(f"{path.name}: invalid TOML: {error}") from None
        poetry = table.get("tool", {}).get("poetry", {}).get("dependencies", {}).get("python")
        found = (
            table.get("project", {}).get("requires-python") or poetry or table.get("requires", {}).get("python_version")
        )
        return [found] if found else []
    if path.name == ".tool-versions":
        return re.findall(r"^\s*python\s+(\S+)", text, re.M)
    return [line.strip().partition("/")[0] for line in text.splitlines() if line.strip() and line.strip()[0] != "#"]
