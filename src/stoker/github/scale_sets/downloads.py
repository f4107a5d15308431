"""Reads GitHub's list of the runner's builds."""

import re

from msgspec import Struct

from stoker.github.client import GitHubReply
from stoker.github.errors import MalformedReplyError
from stoker.protocol.github_runner import RunnerDownload

_VERSION = re.compile(r"\d+\.\d+\.\d+", re.ASCII)
_CHECKSUM = re.compile(r"[0-9a-f]{64}")


class _Build(Struct):
    os: str
    architecture: str
    download_url: str
    filename: str = ""
    sha256_checksum: str | None = None


def read_downloads(reply: GitHubReply) -> tuple[RunnerDownload, ...]:
    """Return the builds for Linux. One without a checksum is left out, since it could not be verified."""
    downloads = []
    for build in reply.decode(list[_Build]):
        checksum = (build.sha256_checksum or "").lower()
        if build.os == "linux" and _CHECKSUM.fullmatch(checksum):
            version = found[0] if (found := _VERSION.search(build.filename)) else checksum[:12]
            downloads.append(RunnerDownload(build.architecture, version, build.download_url, checksum))
    if not downloads:
        hint = "unpack the runner on each machine, and name its folder as 'runner' in the scale set's table"
        raise MalformedReplyError("GitHub lists no runner for Linux that has a checksum", hint)
    return tuple(downloads)
