"""Fixtures for the stand-ins for GitHub, and for reading what an import stored."""

import pytest
from support.github import TOKEN, GitHub
from support.github_site import Site
from support.openapi import require_description
from support.scale_sets import ScaleSetGitHub
from support.scale_sets_client import connected

from stoker.store.store import Store


@pytest.fixture
def github(box, monkeypatch):
    """A stand-in for GitHub, which the command and the client use whatever this machine's environment says."""
    require_description()
    server = GitHub()
    box.env = {name: value for name, value in box.env.items() if not name.startswith(("GH_", "GITHUB_"))}
    box.env |= {"GITHUB_API_URL": server.api, "GITHUB_TOKEN": TOKEN, "no_proxy": "*"}
    monkeypatch.setenv("no_proxy", "*")
    yield server
    server.close()


@pytest.fixture
def run_import(box, github):
    return lambda *args, **options: box.stoker("import", "acme/kernels", "--json", *args, **options).json


@pytest.fixture
def stored(box):
    """A function that returns the project's observations, oldest first, with their tests' passes and failures."""

    def read():
        with Store(box.store) as store:
            history = store.results.history("acme/kernels")
        found = []
        for observation in history.observations:
            tests = history.tests.get(observation.id)
            counts = {test_id: tests.tallies.get(test_id, (tests.rounds, 0)) for test_id in tests.ran} if tests else {}
            found.append(
                (observation, {history.names[test_id].rpartition(":")[2]: count for test_id, count in counts.items()})
            )
        return found

    return read


@pytest.fixture
def site(box):
    stand_in = Site(box)
    yield stand_in
    stand_in.close()


@pytest.fixture
def hub(box):
    """The stand-in for GitHub's scale sets, on loopback, for tests that start no runner. Its polls return at once."""
    stand_in = ScaleSetGitHub(box)
    stand_in.poll_seconds = 0
    yield stand_in
    stand_in.close()


@pytest.fixture
def client(hub):
    with connected(hub) as connection:
        yield connection
