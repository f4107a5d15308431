"""Decides whether the files that a commit changed can explain a change in a benchmark.

Only what is known to be harmless is listed. Any other file can explain a change, such as a lock file or a Dockerfile.
"""

import re
from collections.abc import Iterable, Sequence
from enum import IntEnum
from fnmatch import fnmatchcase
from pathlib import PurePosixPath
from typing import Protocol

CommitRange = tuple[str, str]
"""The measured commits before and at a change."""

_PROSE = re.compile(r"\.(md|mdx|markdown|rst|adoc)$")
_PROJECT_NOTES = re.compile(
    r"(^|/)(readme|changelog|changes|news|licen[cs]e|copying|notice|authors|contributors|contributing|codeowners)"
    r"(\.(md|rst|txt))?$|(^|/)citation\.(cff|bib)$"
)
_DOCS_FOLDER = re.compile(r"^(docs?|documentation)/")
_TOOL_SETTINGS = re.compile(
    r"(^|/)\.(gitignore|git-blame-ignore-revs|mailmap|editorconfig|clang-format|clang-tidy|flake8|pylintrc)$"
    r"|(^|/)\.?(pre-commit-config|readthedocs|mkdocs|codecov|renovate|ruff|rustfmt|prettierrc|eslintrc|\w*formatter)"
    r"\.(ya?ml|toml|json)$"
    r"|^\.(vscode|idea)/|^\.github/(issue_template/|[^/]+\.ya?ml$)"
)
_CHORE_WORKFLOW = re.compile(
    r"^\.github/workflows/([^/]*[-_.])?(docs?|document\w*|lint\w*|format\w*|style|spell\w*|typos|pre-commit|codeql"
    r"|coverage|release\w*|publish\w*|tag\w*|changelog|backport|stale|label\w*|compat\w*|dependabot)[-_.][^/]*$"
)
_TESTS_FOLDER = re.compile(r"^(tests?|examples?|src/test)/")
"""Only at the top. A folder of that name inside a package may be imported by the package's own code."""
_TEST_CASE = re.compile(r"(^|/)test_[^/]+$|[_.](test|spec)\.\w+$")
_DEPENDENCIES = re.compile(r"(^|/)((docker|container)file[^/]*|requirements[^/]*\.txt|[^/]*[-.]lock(\.\w+)?)$")
_BENCHMARK_PATH = re.compile(r"bench|(?<![a-z])(perf|performance|speed|timings?)(?![a-z])")
_BENCHMARK_TEXTS = ("bench", "perf_counter", "timeit")
_MAX_SEARCHED = 200
"""The most paths, and the most names of benchmarks, that are passed to one search."""


class Repository(Protocol):
    """The project's git repository, as `git.ranges.RangeReader` reads it."""

    def changed_paths(self, ranges: Iterable[CommitRange]) -> dict[CommitRange, list[str]]: ...

    def files_under(self, commit: str, folders: Sequence[str]) -> list[str]: ...

    def mentions(self, commits: CommitRange, paths: Sequence[str], texts: Iterable[str]) -> bool: ...


class Reach(IntEnum):
    """Whether a file can affect a benchmark."""

    NONE = 0
    TESTS = 1
    """A test or an example, which can only if the benchmarks live among them."""
    CODE = 2


def _default_reach(path: str) -> Reach:
    path = path.lower()
    if _PROJECT_NOTES.search(path):
        return Reach.NONE
    if _DOCS_FOLDER.search(path):
        return Reach.CODE if "bench" in path and not _PROSE.search(path) else Reach.NONE
    if _BENCHMARK_PATH.search(path):
        return Reach.CODE
    if any(pattern.search(path) for pattern in (_PROSE, _TOOL_SETTINGS, _CHORE_WORKFLOW)):
        return Reach.NONE
    if (_TESTS_FOLDER.search(path) or _TEST_CASE.search(path)) and not _DEPENDENCIES.search(path):
        return Reach.TESTS
    return Reach.CODE


def _is_named_after(path: str, benchmark: str) -> bool:
    """Return whether a benchmark bears a file's name, as `test_ops.py::test_add` or `examples/train.py`'s `train`."""
    file = PurePosixPath(path)
    return file.name in benchmark or file.stem == benchmark.partition("[")[0]


class Diffs:
    """The diffs between a project's measured commits. The two lists of globs override the built-in rules."""

    def __init__(
        self, repository: Repository, inert_paths: Sequence[str] = (), relevant_paths: Sequence[str] = ()
    ) -> None:
        self._repository = repository
        self._overrides = ((relevant_paths, Reach.CODE), (inert_paths, Reach.NONE))
        self._paths: dict[CommitRange, list[str]] = {}

    def read(self, ranges: Iterable[CommitRange]) -> None:
        """Read the ranges that will be asked about, all at once."""
        self._paths = self._repository.changed_paths(ranges)

    def _file_reach(self, path: str, workflow: str) -> Reach:
        for globs, reach in self._overrides:
            if any(fnmatchcase(path, glob) or path.startswith(f"{glob.rstrip('/')}/") for glob in globs):
                return reach
        return Reach.CODE if path == workflow else _default_reach(path)

    def reach(self, commits: CommitRange, workflow: str) -> Reach | None:
        """Judge a range by its paths alone, or return None if it is unknown. `workflow` runs the benchmarks."""
        if commits not in self._paths:
            return None
        reach = Reach.NONE
        for path in self._paths[commits]:
            if (reach := max(reach, self._file_reach(path, workflow))) is Reach.CODE:
                break
        return reach

    def sets_up_the_job(self, commits: CommitRange) -> bool:
        """Return whether a range changed a file that may choose the job's image or its packages."""
        paths = (path.lower() for path in self._paths.get(commits, ()))
        return any(path.endswith((".yml", ".yaml", ".toml")) or _DEPENDENCIES.search(path) for path in paths)

    def why_inert(self, commits: CommitRange, workflow: str, benchmarks: Sequence[str]) -> str:
        """Say why a range cannot have changed these benchmarks. Return an empty string if it can, or is unknown."""
        reach = self.reach(commits, workflow)
        if reach is Reach.NONE:
            if not self._paths[commits]:
                return "no file changed"
            return "only documentation or other files that no benchmark uses changed"
        if reach is Reach.TESTS:
            tests = [path for path in self._paths[commits] if self._file_reach(path, workflow) is Reach.TESTS]
            if not self._hold_benchmarks(commits, tests, benchmarks):
                return "the only code that changed is tests or examples that hold no benchmark"
        return ""

    def _hold_benchmarks(self, commits: CommitRange, tests: list[str], benchmarks: Sequence[str]) -> bool:
        """Return whether a changed test may be a benchmark's own code, or a helper in a folder that holds one."""
        if len(tests) > _MAX_SEARCHED or any(_is_named_after(path, name) for path in tests for name in benchmarks):
            return True
        helpers = (path for path in tests if not _TEST_CASE.search(path.lower()))
        folders = sorted({path[: match.end()] for path in helpers if (match := _TESTS_FOLDER.search(path.lower()))})
        neighbours = self._repository.files_under(commits[1], folders) if folders else []
        if any(_BENCHMARK_PATH.search(path.lower()) for path in neighbours):
            return True
        functions = {name.partition("[")[0].rpartition("::")[2].strip() for name in benchmarks} - {""}
        texts = [*_BENCHMARK_TEXTS, *sorted(functions)[:_MAX_SEARCHED]]
        return self._repository.mentions(commits, [*tests, *folders], texts)
