"""Pythons, uv and a package for the tests of the set-up actions. `.ci/setup/actions.sh` installs what is missing."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from support.node import TOOLS

OWN_VERSION = "{}.{}".format(*sys.version_info)
_PYENV = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
PYTHON_3_10 = next(iter([*_PYENV.glob("versions/3.10.*/bin"), *TOOLS.glob("python-3.10/bin")]), None)
"""The `bin` folder of a Python 3.10. Stoker finds it if it is anywhere on PATH."""
UV_WHEELS = TOOLS / "uv-wheels"
OLDER_UV = "0.7.22"

needs_python_3_10 = pytest.mark.skipif(
    not (PYTHON_3_10 and shutil.which("cc") and shutil.which("pkg-config")),
    reason="needs Python 3.10, a C compiler and pkg-config; run .ci/setup/debian.sh and actions.sh",
)
needs_older_uv = pytest.mark.skipif(not UV_WHEELS.is_dir(), reason="needs uv's wheel; run .ci/setup/actions.sh")


@pytest.fixture
def python_box(box):
    """A box without a network, whose user has activated an environment. $WHEEL is a package that must stay out of it.

    The Python that runs the tests is the default one, and Python 3.10 is last on PATH.
    """
    path = box.top / "probe-1-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("probe.py", "def main(): print(__file__)")
        archive.writestr("probe-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: probe\nVersion: 1\n")
        archive.writestr("probe-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr("probe-1.dist-info/entry_points.txt", "[console_scripts]\nprobe = probe:main\n")
        archive.writestr("probe-1.dist-info/RECORD", "")
    users = box.top / "users"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", users], check=True)
    others = [folder for folder in box.env["PATH"].split(":") if not Path(folder).is_relative_to(_PYENV)]
    folders = [users / "bin", Path(sys.executable).resolve().parent, *others, PYTHON_3_10]
    box.env |= {"WHEEL": str(path), "VIRTUAL_ENV": str(users), "PATH": ":".join(map(str, filter(None, folders)))}
    box.env |= {"UV_OFFLINE": "1", "PIP_NO_INDEX": "1", "PYENV_ROOT": str(box.top / "no-pyenv")}
    box.env.pop("PYTHONDONTWRITEBYTECODE", None)  # or a job's pip is compiled again for each call
    yield box
    assert not list(users.rglob("probe*"))
