"""Reads GitHub's list of the runner's builds."""

import re

from msgspec import Struct

from stoker.github.client import GitHubReply
from stoker.github.errors import MalformedReplyError
from stoker.protocol.github_runner import RunnerDownload

_FILE_NAME = re.compile(r"actions-runner-linux-\w+-(\d+\.\d+\.\d+)\.tar\.gz", re.ASCII)
_CHECKSUM = re.compile(r"[0-9a-f]{64}")


class _Build(Struct):
    architecture: str
    download_url: str
    filename: str
    sha256_checksum: str | None = None


def read_downloads(reply: GitHubReply) -> tuple[RunnerDownload, ...]:
    """Return the builds for Linux. One without a checksum is left out, since it could not be verified."""
    downloads = []
    for build in reply.decode(list[_Build]):
        checksum = (build.sha256_checksum or "").lower()
        if (name := _FILE_NAME.fullmatch(build.filename)) and _CHECKSUM.fullmatch(checksum):
            downloads.append(RunnerDownload(build.architecture, name[1], build.download_url, checksum))
    if not downloads:
        hint = "unpack the runner on each machine, and name its folder as 'runner' in the scale set's table"
        raise MalformedReplyError("GitHub lists no runner for Linux that has a checksum", hint)
    return tuple(downloads)
