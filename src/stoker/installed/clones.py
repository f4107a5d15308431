"""Finds the repositories that steps have cloned into the workspace with git itself."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from stoker.installed.file_readers import FileReader, Query

_ORIGIN = re.compile(r'^\[remote "origin"\][^\[]*?^\s*url\s*=\s*(\S+)', re.M)
_CHECKED_OUT = re.compile(r"^[0-9a-f]+ ([0-9a-f]{40,64}) [^\t\n]*\t(?:clone|checkout|reset|pull[^:\n]*: Fast)", re.M)
"""An entry of the reflog that came from the remote. A commit that a step made on top is new in every job."""
_SERVER = re.compile(r"\w+://[^/]*/|[^/]*:")


class Clone(NamedTuple):
    folder: str
    repository: str
    """The path of its origin, such as `owner/name`. The server is left out, with any credentials."""
    commit: str


def find_clones(reader: FileReader, workspace: str) -> Iterator[Clone]:
    """Look one and two folders deep. Submodules are left out, since the project's commit fixes theirs."""
    logs = [Query("text", workspace, f"{depth}/.git/logs/HEAD") for depth in ("*", "*/*")]
    for found in reader.read(logs).values():
        for path, log in found:
            folder = path.removesuffix("/.git/logs/HEAD")
            query = Query("text", folder, ".git/config")
            origin = _ORIGIN.search("".join(file.content for file in reader.read([query])[query]))
            if origin and not origin[1].startswith(workspace) and (commits := _CHECKED_OUT.findall(log)):
                server = _SERVER.match(origin[1])
                repository = origin[1][server.end() if server else 0 :].partition("?")[0]
                yield Clone(folder, repository.strip("/").removesuffix(".git"), commits[-1])
