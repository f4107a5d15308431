import shutil

import pytest
from support.box import Box
from support.hosts import amd_host
from support.server import RUNNERS, Server


@pytest.fixture(scope="session")
def shared_server(tmp_path_factory, preloaded):
    box = Box(tmp_path_factory.mktemp("served"), preloaded)
    amd_host(box.host, 1)
    box.commit()
    repo = 'workflows = ["[!_]*"]\nvars = { colour = "red" }\npriorities = { "urgent.yml" = 99 }'
    try:
        with Server(box, repo=repo, server="jobs = 2", runners=f"{RUNNERS}[runners.gpu]\ngpus = 1\n") as server:
            yield server
    finally:
        box.close()


@pytest.fixture
def server(shared_server):
    """The shared server, on an empty `main`.

    It has two slots and one GPU, and leaves workflows named `_*` to GitHub.
    """
    box = shared_server.box
    box.git("checkout", "-qf", "main")
    for path in box.repo.glob("[!.]*"):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()
    shutil.rmtree(box.repo / ".github", ignore_errors=True)
    box.commit()
    box.clear_marks()
    yield shared_server
    shared_server.cancel_all()
