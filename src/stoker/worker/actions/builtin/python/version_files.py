"""Reads the versions of Python and uv that a project's files name."""

import re
import tomllib
from typing import Any

from msgspec import Struct

from stoker.errors import StokerError

_UV_REQUIREMENT = re.compile(r"\s*uv\s*([<>=!~][^;#\\]*)")


class ProjectFile(Struct, frozen=True):
    """A file of the project, under the name that the workflow gives it."""

    name: str
    text: str

    def value(self, *keys: str) -> Any:
        """Return what a TOML file has under these nested keys, or None."""
        try:
            found: Any = tomllib.loads(self.text)
        except (ValueError, RecursionError) as error:
            raise StokerError(f"{self.name} is not valid TOML: {error}", "correct the file") from None
        for key in keys:
            found = found.get(key) if isinstance(found, dict) else None
        return found

    def setting(self, *keys: str) -> str:
        """Return the text that a TOML file has under these nested keys, or an empty string."""
        found = self.value(*keys)
        if found is not None and not isinstance(found, str):
            raise StokerError(f"{self.name}: '{'.'.join(keys)}' must be a text", "put it in quotes")
        return (found or "").strip()

    def words_by_line(self) -> list[list[str]]:
        """Return the words of each line that has any, without comments."""
        return [words for line in self.text.splitlines() if (words := line.partition("#")[0].split())]


def tool_versions(file: ProjectFile, tool: str) -> list[str]:
    """Return the versions that a .tool-versions file lists for one tool. The first one is the default."""
    versions = next((words[1:] for words in file.words_by_line() if words[0] == tool), [])
    return [version.removeprefix("v") for version in versions]


def python_versions(file: ProjectFile) -> list[str]:
    """Return the Python versions that a file names."""
    if file.name.endswith(".tool-versions"):
        return tool_versions(file, "python")[:1]
    if file.name.endswith(".toml"):
        found = file.setting("project", "requires-python") or file.setting("tool", "poetry", "dependencies", "python")
    elif file.name.endswith("Pipfile"):
        found = file.setting("requires", "python_full_version") or file.setting("requires", "python_version")
    else:  # pyenv writes a virtual environment as 3.12/envs/name
        return [" ".join(words).partition("/")[0] for words in file.words_by_line()]
    return [found] if found else []


def uv_setting(file: ProjectFile, key: str) -> str:
    """Return one of uv's settings from uv.toml or pyproject.toml, or an empty string."""
    if file.name.endswith("pyproject.toml"):
        return file.setting("tool", "uv", key)
    return file.setting(key) if file.name.endswith(".toml") else ""


def _items(value: object) -> list[Any]:
    """Return the items of a list, or of all the lists in a table."""
    if isinstance(value, dict):
        return [item for group in value.values() for item in _items(group)]
    return value if isinstance(value, list) else []


def _uv_among(requirements: list[Any]) -> str:
    matches = (_UV_REQUIREMENT.match(line) for line in requirements if isinstance(line, str))
    return next((match[1].partition(" --")[0].strip() for match in matches if match), "")


def uv_version(file: ProjectFile) -> str:
    """Return the version or the range of uv that a file names, or an empty string."""
    if file.name.endswith(".tool-versions"):
        return next(iter(tool_versions(file, "uv")), "")
    if file.name.endswith(".txt"):
        return _uv_among(file.text.splitlines())
    if file.name.endswith("uv.lock"):
        packages = (package for package in _items(file.value("package")) if isinstance(package, dict))
        return next((str(package.get("version", "")) for package in packages if package.get("name") == "uv"), "")
    if required := uv_setting(file, "required-version"):
        return required
    if not file.name.endswith("pyproject.toml"):
        return ""
    places = (("project", "dependencies"), ("project", "optional-dependencies"), ("dependency-groups",))
    return _uv_among([item for keys in places for item in _items(file.value(*keys))])
