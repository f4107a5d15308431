"""What a workflow asks for when it names a Python, in the syntax of setup-python or in that of uv."""

import re
from collections.abc import Callable

import msgspec
from msgspec import Struct

from stoker.errors import StokerError
from stoker.worker.actions.builtin.python.version_ranges import Version, VersionRange, parse_range, parse_version

Uv = Callable[[list[str]], str]
"""Runs uv with these arguments in some place. Returns its output, or an empty string if it failed."""
PyPyRelease = Callable[[str], str]
"""Returns the version of PyPy itself, such as 7.3.17, for the path of an installed PyPy."""

_PRERELEASE = re.compile(r"(\d+\.\d+\.\d+)(a|b|rc)(\d+)")
_STAGES = {"a": "alpha", "b": "beta", "rc": "rc"}
_FREETHREADED = re.compile(r"(\d+\.\d+(?:\.\d+)?)t(-dev)?")
_PYPY = re.compile(r"pypy-?(\d+\.\d+)(?:-([^-]+).*)?")
_PYPY_RELEASE_IN_URL = re.compile(r"-v(\d+\.\d+\.\d+)-")


def to_semver(text: str) -> str:
    """Spell Python's pre-releases as setup-python does: 3.14.0b2 becomes 3.14.0-beta.2."""
    return _PRERELEASE.sub(lambda match: f"{match[1]}-{_STAGES[match[2]]}.{match[3]}", text)


class UvRequest(Struct, frozen=True):
    """A request that uv interprets, such as `3.12`, `pypy@3.10` or `>=3.9,<3.12`. An empty one fits any Python."""

    text: str

    def find_installed(self, uv: Uv, pypy_release: PyPyRelease) -> str:
        """Return the path of the first Python that fits, or an empty string."""
        return uv(["python", "find", "--system", "--no-project", "--no-python-downloads", *filter(None, [self.text])])

    def choose_download(self, uv: Uv) -> str:
        """Return what to pass to `uv python install`, or an empty string if uv has no such Python."""
        return self.text


class _ListedPython(Struct, frozen=True):
    """One entry of `uv python list`. It has a path if it is installed, and otherwise an address."""

    key: str
    implementation: str
    version: str
    variant: str
    path: str | None = None
    url: str | None = None


class RangeRequest(Struct, frozen=True):
    """A request of setup-python. The newest Python that fits it is chosen."""

    text: str
    versions: VersionRange
    variant: str = "default"
    pypy_releases: VersionRange | None = None
    """Set if the request is for PyPy."""

    def _list(self, uv: Uv, which: str) -> list[_ListedPython]:
        """Return the Pythons of the right kind and version, the newest first."""
        output = uv(["python", "list", which, "--all-versions", "--output-format=json"])
        kind = ("pypy" if self.pypy_releases else "cpython", self.variant)
        fitting: list[tuple[Version, _ListedPython]] = []
        for python in msgspec.json.decode(output or "[]", type=list[_ListedPython]):
            version = parse_version(to_semver(python.version))
            if (python.implementation, python.variant) == kind and version and version in self.versions:
                fitting.append((version, python))
        return [python for _, python in sorted(fitting, key=lambda pair: pair[0], reverse=True)]

    def _allows_pypy(self, release: str) -> bool:
        version = parse_version(release)
        return bool(self.pypy_releases and version and version in self.pypy_releases)

    def find_installed(self, uv: Uv, pypy_release: PyPyRelease) -> str:
        """Return the path of the newest Python that fits, or an empty string."""
        for python in self._list(uv, "--only-installed"):
            if python.path and (not self.pypy_releases or self._allows_pypy(pypy_release(python.path))):
                return python.path
        return ""

    def choose_download(self, uv: Uv) -> str:
        """Return what to pass to `uv python install`, or an empty string if uv has no such Python."""
        for python in self._list(uv, "--only-downloads"):
            release = _PYPY_RELEASE_IN_URL.search(python.url or "")
            if not self.pypy_releases or (release and self._allows_pypy(release[1])):
                return python.key
        return ""


PythonRequest = UvRequest | RangeRequest


def parse_request(text: str, freethreaded: bool, allow_prereleases: bool, skip_invalid: bool) -> RangeRequest | None:
    """Read one version as setup-python takes it. Return None if it is invalid. For `skip_invalid`, see parse_range."""
    if pypy := _PYPY.fullmatch(text):
        versions, releases = parse_range(pypy[1]), parse_range(to_semver(pypy[2] or "*"))
        return RangeRequest(text, versions, pypy_releases=releases) if versions and releases else None
    wanted = text
    if suffixed := _FREETHREADED.fullmatch(text):
        wanted, freethreaded = suffixed[1] + (suffixed[2] or ""), True
    minor = re.fullmatch(r"(\d+\.\d+)(-dev)?", wanted)
    if minor and (minor[2] or allow_prereleases):
        wanted = f"~{minor[1]}.0-0"
    if not (versions := parse_range(to_semver(wanted), skip_invalid)):
        return None
    if freethreaded:
        return RangeRequest(text if suffixed else f"{text} (free-threaded)", versions, "freethreaded")
    return RangeRequest(text, versions)


def unavailable_error(request: PythonRequest) -> StokerError:
    """Return the error for a Python that is neither installed nor could be downloaded."""
    hint = "install it, such as with 'uv python install', or pick another leg with --matrix"
    if request.text in ("3.1", "3.2"):
        hint = f"YAML reads {request.text}0 as the number {request.text}, so write '{request.text}0' in quotes"
    return StokerError(f"Python {request.text} is not on this machine, and could not be downloaded", hint)
