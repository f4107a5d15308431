"""Finds the versions of CUDA and ROCm that steps would build with."""

import os
import re
from collections.abc import Mapping
from typing import NamedTuple

from stoker.installed.file_readers import Answers, Query
from stoker.installed.model import Installation
from stoker.installed.pythons import absolute_folders

_VERSION = re.compile(r"\d{1,4}(?:\.\d+)+(?:-\d+)?")


class _Toolkit(NamedTuple):
    name: str
    variables: tuple[str, ...]
    """The variables that name its folder."""
    compiler: str
    usual_folder: str
    version_files: tuple[str, ...]
    """Files whose first version number is the toolkit's."""


_TOOLKITS = (
    _Toolkit("CUDA", ("CUDA_HOME", "CUDA_PATH"), "nvcc", "/usr/local/cuda", ("version.json", "version.txt")),
    _Toolkit("ROCm", ("ROCM_PATH", "ROCM_HOME"), "hipcc", "/opt/rocm", (".info/version",)),
)
VARIABLES = tuple(name for toolkit in _TOOLKITS for name in toolkit.variables)


class ToolkitSearch:
    """Looks where a variable points, then beside the compiler on PATH, and then in the usual folder."""

    def __init__(self, variables: Mapping[str, str]) -> None:
        self._variables = variables
        self._path = absolute_folders(variables.get("PATH", ""))

    def queries(self) -> list[Query]:
        return [Query("target", folder, toolkit.compiler) for toolkit in _TOOLKITS for folder in self._path]

    def version_queries(self, compilers: Answers) -> dict[Query, str]:
        """Return what may give a version, best first, each with its toolkit's name."""
        queries: dict[Query, str] = {}
        for toolkit in _TOOLKITS:
            named = absolute_folders(":".join(self._variables.get(name, "") for name in toolkit.variables))
            on_path = [folder for folder in self._path if compilers[Query("target", folder, toolkit.compiler)]]
            for folder in (*named, *map(os.path.dirname, on_path[:1]), toolkit.usual_folder):
                queries |= {Query("text", folder, file): toolkit.name for file in toolkit.version_files}
                queries[Query("target", folder, ".")] = toolkit.name  # as in /usr/local/cuda-12.4
        return queries


def installation(queries: Mapping[Query, str], answers: Answers) -> Installation:
    versions: dict[str, str] = {}
    chosen_by = ""
    for query, name in queries.items():
        for found in answers[query]:
            text = found.content if query.reads == "text" else os.path.basename(found.content)
            if name not in versions and (version := _VERSION.search(text)):
                versions[name], chosen_by = version[0], query.folder
    return Installation("toolkit", versions, chosen_by=chosen_by)
