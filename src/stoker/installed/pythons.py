"""Finds Python interpreters and virtual environments, and lists their packages by the names of their metadata."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import unquote

import msgspec

from stoker.installed.file_readers import Answers, Query
from stoker.installed.model import Installation

_MAX_VIRTUAL_ENVIRONMENTS = 8
_MAX_PATH_ENTRIES = 100
_CONFIGURATIONS = ("*/pyvenv.cfg", "*/*/pyvenv.cfg")
_INTERPRETER = re.compile(r"(.*)/bin/python(\d\.\d+t?)")
_METADATA = re.compile(r"^([0-9]+(?:\.[0-9]+)?) ([^-\n]+)-([^-\n]+)(?:-[^\n]*)?\.(?:dist|egg)-info$", re.M)
_SETTING = re.compile(r"^([\w-]+) *= *([^\r\n]*)", re.M)
_RELEASE = re.compile(r"(\d+\.\d+)(?:\.\d+)?")
_HEADER_VERSION = re.compile(r'#define PY_VERSION\s+"([^"]+)"')


class _VcsInfo(msgspec.Struct):
    commit_id: str = ""


class _DirectUrl(msgspec.Struct):
    """The part of `direct_url.json` that says where a package was installed from, if not from an index."""

    url: str = ""
    vcs_info: _VcsInfo | None = None
    dir_info: dict[str, object] | None = None


class Python(NamedTuple):
    """An interpreter, and the folders in which it looks for packages, in order."""

    place: str
    version: str
    package_folders: list[Query]
    chosen_by: str = ""
    header: Query | None = None
    """A file that gives the version more exactly, if it is installed."""

    def queries(self) -> list[Query]:
        return [*self.package_folders, *map(_origins, self.package_folders), *filter(None, [self.header])]


def _origins(packages: Query) -> Query:
    return Query("text", packages.folder, f"{packages.pattern}/*.dist-info/direct_url.json")


def absolute_folders(search_path: str) -> list[str]:
    """Return the distinct absolute folders of a value such as PATH."""
    folders = dict.fromkeys(folder.rstrip("/") for folder in search_path.split(":") if folder.startswith("/"))
    return list(folders)[:_MAX_PATH_ENTRIES]


def _system_folders(prefix: str, release: str, home: str) -> list[Query]:
    """Return where an interpreter outside a virtual environment looks. Distributions add folders of their own."""
    own = [f"{lib}/python{release}/site-packages" for lib in ("lib", "lib64")]
    if prefix == "/usr":
        debian = [f"local/lib/python{release}/dist-packages", "lib/python3/dist-packages"]
        own = [*(f"local/{pattern}" for pattern in own), *debian, *own]
    user = [Query("metadata", home, f".local/lib/python{release}/site-packages")] if home else []
    return [*user, *(Query("metadata", prefix, pattern) for pattern in own)]


def _virtual_environment(folder: str, configuration: str, place: str, home: str) -> Python:
    settings = dict(_SETTING.findall(configuration))
    release = _RELEASE.match(settings.get("version") or settings.get("version_info", ""))
    folders = [Query("metadata", folder, "lib/*/site-packages")]
    if release and settings.get("include-system-site-packages", "").strip() == "true":
        folders += _system_folders(os.path.dirname(settings.get("home", "")), release[1], home)
    return Python(place, release[0] if release else "", folders)


class PythonSearch:
    """Finds the Python on PATH, and the virtual environments in some folders."""

    def __init__(self, variables: Mapping[str, str], workspace: str, other_folders: Mapping[str, str]) -> None:
        """`other_folders` gives more folders to look in, by a name that is the same in every job."""
        self._variables = variables
        self._home = variables.get("HOME", "")
        self._workspace = workspace
        self._programs = [
            Query("target", folder, name)
            for folder in absolute_folders(variables.get("PATH", ""))
            for name in ("python", "python3")
        ]
        inside = {Query("text", workspace, pattern): "" for pattern in _CONFIGURATIONS if workspace}
        self._configurations = inside | {
            Query("text", folder, pattern): f"{name}/"
            for pattern in _CONFIGURATIONS
            for name, folder in other_folders.items()
        }
        self._pyenv_choices = [Query("text", workspace, ".python-version")] if workspace else []
        shims = (program.folder for program in self._programs if program.folder.endswith("/shims"))
        self._pyenv_choices += (Query("text", os.path.dirname(folder), "version") for folder in shims)

    @staticmethod
    def _configuration_of(program: Query) -> Query:
        return Query("text", os.path.dirname(program.folder), "pyvenv.cfg")

    def queries(self) -> list[Query]:
        configurations = [*map(self._configuration_of, self._programs), *self._configurations]
        return [*self._programs, *configurations, *self._pyenv_choices]

    def _behind_shim(self, program: Query, answers: Answers) -> Python | None:
        """Return the Python that pyenv would start, or None if it would go on along PATH."""
        written = (found.content for query in self._pyenv_choices for found in answers[query])
        names = " ".join([self._variables.get("PYENV_VERSION", "").replace(":", " "), *written]).split()
        if not names or names[0] == "system":
            return None
        prefix = f"{os.path.dirname(program.folder)}/versions/{names[0]}"
        release = _RELEASE.fullmatch(names[0])
        own = [Query("metadata", prefix, "lib/*/site-packages")]
        return Python("", names[0], _system_folders(prefix, release[1], self._home) if release else own)

    def _python_of(self, program: Query, answers: Answers) -> Python | None:
        if found := answers[self._configuration_of(program)]:
            return _virtual_environment(os.path.dirname(program.folder), found[0].content, "", self._home)
        if interpreter := _INTERPRETER.fullmatch(answers[program][0].content):
            prefix, release = interpreter.groups()
            header = Query("text", prefix, f"include/python{release}/patchlevel.h")
            return Python("", release, _system_folders(prefix, release, self._home), header=header)
        return self._behind_shim(program, answers) if program.folder.endswith("/shims") else None

    def _on_path(self, answers: Answers) -> Python | None:
        """A script in place of an interpreter is taken to pass its call on to the next one."""
        for program in self._programs:
            if answers[program] and (python := self._python_of(program, answers)):
                written = filter(None, self._variables.get("PYTHONPATH", "").split(":"))
                search_path = ":".join(os.path.join(self._workspace, folder) for folder in written)
                added = [Query("metadata", folder, ".") for folder in absolute_folders(search_path)]
                return python._replace(package_folders=[*added, *python.package_folders], chosen_by=program.folder)
        return None

    def pythons(self, answers: Answers) -> list[Python]:
        """Return what the answers to `queries` show."""
        on_path = self._on_path(answers)
        pythons = {os.path.dirname(on_path.chosen_by): on_path} if on_path else {}
        for query, name in self._configurations.items():
            for path, configuration in answers[query]:
                folder = os.path.dirname(path)
                place = name + folder.removeprefix(f"{query.folder}/")
                pythons.setdefault(folder, _virtual_environment(folder, configuration, place, self._home))
        return list(pythons.values())[: _MAX_VIRTUAL_ENVIRONMENTS + 1]


def _direct_urls(answers: Answers, packages: Query) -> dict[str, _DirectUrl]:
    """Return the origins of the packages that have one, by name."""
    origins = {}
    for path, content in answers[_origins(packages)]:
        with suppress(msgspec.DecodeError):
            name = os.path.basename(os.path.dirname(path)).partition("-")[0]
            origins[name] = msgspec.json.decode(content, type=_DirectUrl)
    return origins


def _is_built_from(origin: _DirectUrl, folders: Sequence[str]) -> bool:
    source = unquote(origin.url).removeprefix("file://") + "/"
    return origin.dir_info is not None and any(source.startswith(f"{folder}/") for folder in folders)


def installations(python: Python, answers: Answers, project_folders: Sequence[str]) -> Iterator[Installation]:
    """Yield the interpreter and its packages. One that was built from `project_folders` is the commit's own."""
    headers = answers[python.header] if python.header else []
    exact = _HEADER_VERSION.search(headers[0].content) if headers else None
    if version := exact[1] if exact else python.version:
        yield Installation("python", {"Python": version}, python.place, chosen_by=python.chosen_by)
    versions: dict[str, str] = {}
    installed_at: dict[str, float] = {}
    for query in python.package_folders:
        origins = _direct_urls(answers, query)
        listed = (entry for found in answers[query] for entry in _METADATA.findall(found.content))
        for modified, name, version in sorted(listed, reverse=True):  # of two versions in one folder, the later counts
            origin = origins.get(name)
            if name in versions or (origin and _is_built_from(origin, project_folders)):
                continue
            versions[name] = f"{version} ({origin.vcs_info.commit_id})" if origin and origin.vcs_info else version
            if modified != "0":
                installed_at[name] = float(modified)
    yield Installation("package", versions, python.place, installed_at, python.chosen_by)
