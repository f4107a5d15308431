"""A pytest plugin that gives one item's reports files of their own, wherever their paths were set.

`reports` copies this file to where an item's pytest finds it. That pytest may run on an old Python without Stoker.
"""

from __future__ import annotations

import contextlib
import json
import os
import shutil
from pathlib import Path
from typing import Any

import pytest

_NO_TESTS_COLLECTED = 5
_tag, _, _notes = os.environ.pop("STOKER_ITEM_REPORTS", "").partition(":")
"""The variable is removed, so that a pytest which a test starts is left alone."""
_targets: dict[str, str] = {}
"""The path that the user gave, by the path that is written in its place."""


def _note(**facts: object) -> None:
    with open(_notes, "a", encoding="utf-8") as file:
        file.write(json.dumps(facts) + "\n")


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config: Any) -> None:
    if _notes and getattr(config.option, "cov_source", None) and not getattr(config.option, "no_cov", False):
        _note(coverage_file=os.path.abspath(os.environ.get("COVERAGE_FILE", ".coverage")))
    options = ["xmlpath", "report_log", "benchmark_json"]
    if getattr(config.option, "json_report", False):
        options.append("json_report_file")
    for option in options if _notes else ():
        given = getattr(config.option, option, None)
        if not isinstance(given, (str, os.PathLike)) or str(given).lower() in ("", "none"):
            continue
        path = os.path.abspath(os.path.expanduser(os.path.expandvars(given)))
        stem, suffix = os.path.splitext(path)
        if _tag in path:  # the command line was changed already
            _note(part=path)
        elif not path.startswith(("/dev/std", "/dev/fd/", os.devnull)) and not path.endswith((".gz", ".bz2", ".xz")):
            part = stem + _tag + suffix
            _targets[part] = path
            _note(part=part)
            setattr(config.option, option, part if isinstance(given, str) else Path(part))


@pytest.hookimpl(trylast=True)
def pytest_sessionfinish(session: Any) -> None:
    """In one run of all the files, a file that has no test to run is no failure."""
    if _notes and session.exitstatus == _NO_TESTS_COLLECTED:
        _note(has_no_tests=True)
        session.exitstatus = 0


@pytest.hookimpl(trylast=True)
def pytest_unconfigure() -> None:
    """Put each report at the user's path too, since the item's script may go on to read it."""
    for part, target in _targets.items():
        with contextlib.suppress(OSError):
            shutil.copyfile(part, part + ".tmp")
            os.replace(part + ".tmp", os.path.realpath(target))
