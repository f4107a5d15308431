"""The addresses of the pages that show evidence."""

import zlib
from urllib.parse import quote, urlencode, urlsplit

from msgspec import Struct


class Link(Struct, frozen=True):
    text: str
    address: str
    note: str = ""


class ResultLinks(Struct, frozen=True):
    """Makes links to a project's results. They keep the period, the branch and the choice of runs of their page."""

    project: str
    days: int | None = None
    by_hand: bool = False
    branch: str = ""
    tries: bool = False

    def with_tries(self) -> "ResultLinks":
        """Return links that also lead to the tries of bisections, which may be the only jobs of a commit.

        They drop the branch and the choice of runs, which a try need not share with the history.
        """
        return ResultLinks(self.project, self.days, tries=True)

    def _address(self, path: str, filters: dict[str, object]) -> str:
        scope = {"project": self.project, "days": self.days, "by_hand": self.by_hand, "branch": self.branch}
        query = {name: "true" if value is True else value for name, value in (scope | filters).items() if value}
        return f"{path}?{urlencode(query)}"

    def jobs(self, **filters: object) -> str:
        """Return the address of the list of jobs. `filters` are fields of a `ResultFilter`."""
        return self._address("/results", {"tries": self.tries} | filters)

    def test(self, number: int, **filters: object) -> str:
        """A test goes by its number, since its name can be too long for an address."""
        return self._address(f"/tests/{number}", filters)


def log_address(job: int, step: int, line: int | None = None) -> str:
    """Return the address of a step's log, or of one of its lines."""
    return f"/jobs/{job}?step={step}&line={line}#L{step}-{line}" if line else f"/jobs/{job}?step={step}"


def source_address(commit_files: str, file: str, line: int | None) -> str:
    """Return the address of a file's line under `commit_files`, or "" if the file is not in the repository."""
    if not commit_files or file.startswith("/") or ".." in file.split("/"):
        return ""
    return f"{commit_files}/{quote(file)}#L{line}" if line else f"{commit_files}/{quote(file)}"


def benchmark_anchor(name: str) -> str:
    """Return the id of a benchmark's row on the page of a job's results."""
    return f"benchmark-{zlib.crc32(name.encode()):08x}"


def web_address(url: str) -> str:
    """Return another CI's address if it is safe to link to, and "" otherwise."""
    try:
        parts = urlsplit(url)
    except ValueError:
        return ""
    is_plain = url.isprintable() and not set(url) & set(" \\") and "@" not in parts.netloc
    return url if is_plain and parts.scheme in ("http", "https") and parts.hostname else ""
