import pytest
from support.hosts import amd_host

from stoker.gpu.inventory import discover


@pytest.fixture
def root(box, monkeypatch):
    """The sandbox's machine, for this process too."""
    monkeypatch.setenv("STOKER_SYSROOT", str(box.host))
    monkeypatch.setenv("HOME", str(box.home))
    return box.host


@pytest.fixture
def gpus(root):
    amd_host(root, 4)
    return discover().gpus
