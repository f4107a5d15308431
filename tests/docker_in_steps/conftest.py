import os
from unittest.mock import patch

import pytest
from support.engines import SMALL
from support.hosts import amd_host

from stoker.containers.job_scope import ContainerScope
from stoker.containers.shim_install import install_shims
from stoker.gpu.vendors import amd


class Shell:
    """What a step has, without a worker: a private HOME, and the shims first on PATH. $E is the engine's name."""

    def __init__(self, box, gpus=(), sudo=False):
        self.box, self.token = box, os.urandom(16).hex()
        self.top = box.top / self.token
        for name in ("bin", "home"):
            (self.top / name).mkdir(parents=True)
        with patch.dict(os.environ, box.env, clear=True):
            found = amd.discover(box.host)[0]
            self.scope = ContainerScope.new(self.token, [found[n] for n in gpus], self.top / "claim", self.top / "home")
            self.scope.save()
            install_shims(self.top / "bin", self.top / "claim", sudo=sudo)
        self.env = box.env | {"PATH": f"{self.top}/bin:{box.env['PATH']}", "HOME": str(self.top / "home")}
        self.env |= {"E": box.engine.name, "IMAGE": SMALL}

    def run(self, script, **options):
        return self.box.engine.inside("bash", "-eo", "pipefail", "-c", script, env=self.env, cwd=self.top, **options)

    def __call__(self, script):
        return self.run(script).stdout.splitlines()


@pytest.fixture
def shell(box):
    amd_host(box.host, 4)
    return lambda *args, **options: Shell(box, *args, **options)
