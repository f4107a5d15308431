import os
import subprocess

import pytest
from support.box import IN_SANDBOX
from support.users import as_user


@pytest.fixture(autouse=True, scope="session")
def namespaces():
    if IN_SANDBOX:
        pytest.skip("the tests run in a sandbox themselves")
    user = ["--map-current-user"] if os.geteuid() else []
    if subprocess.run(["unshare", *user, "--pid", "--fork", "--mount-proc", "true"], capture_output=True).returncode:
        pytest.skip("namespaces cannot be made here")


@pytest.fixture(params=["this user", "an ordinary user"])
def become(request):
    """Call it with the box once its files are written."""
    return as_user if request.param == "an ordinary user" else lambda box: None
