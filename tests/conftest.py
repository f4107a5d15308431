"""The `box` fixture, and the environment that all tests run in."""

import gc
import os
import shutil
from contextlib import closing

import pytest
from support import webhooks
from support.box import Box
from support.preloaded import Preloaded

from stoker.containers.engine import PROGRAMS, is_shim
from stoker.store.store import Store

pytest_plugins = ["support.engines", "support.kubernetes", "support.pythons"]
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # NumPy's idle threads spin, on cores that other tests need
os.environ.pop("NODE_EXTRA_CA_CERTS", None)  # reading them is a third of each start of Node
gc.set_threshold(50_000)  # by default, the collector takes a third of the time in which tests are collected
for name in [name for name in os.environ if name.startswith(("GITHUB_", "RUNNER_"))]:  # of a job that runs the tests
    del os.environ[name]
os.environ.pop("STOKER_JOB_CALLS", None)
# When the tests run inside a Stoker job, that job's shims would hide the tests' own containers from them.
_SHIMS = {os.path.dirname(found) for found in map(shutil.which, (*PROGRAMS, "stoker")) if found and is_shim(found)}
os.environ["PATH"] = os.pathsep.join(folder for folder in os.get_exec_path() if folder not in _SHIMS)
_NOT_ABOUT_NEW_STORES = "actions containers docker_in_steps gpu items parallel results running verdicts".split()


def pytest_collection_finish():
    """Spare the garbage collector all that has been imported and collected, which lives as long as the process."""
    gc.freeze()


@pytest.fixture(scope="session")
def preloaded():
    """The interpreters from which commands are forked. With STOKER_TESTS_FULL=1 there are none."""
    with closing(Preloaded()) as interpreters:
        yield None if os.environ.get("STOKER_TESTS_FULL") else interpreters


@pytest.fixture(scope="session")
def empty_store(tmp_path_factory):
    """A new store to copy, since its migrations are a quarter of what a short run costs."""
    with Store(tmp_path_factory.mktemp("empty") / "store") as store:
        return store.home


@pytest.fixture
def box(request, tmp_path, preloaded, empty_store):
    """A fresh Box. Commands that are still running in it are killed after the test."""
    box = Box(tmp_path, preloaded)
    if request.path.parent.name in _NOT_ABOUT_NEW_STORES:
        box.empty_store = empty_store
    yield box
    box.close()


receiver = pytest.fixture(webhooks.receiver)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """Turn a skip into a failure in CI, unless the test needs a GPU."""
    report = yield
    excused = item.get_closest_marker("gpu")
    if report.skipped and os.environ.get("STOKER_TESTS_MUST_RUN") and not excused:
        report.outcome, report.longrepr = "failed", f"may not be skipped in CI: {report.longrepr[2]}"
    return report
