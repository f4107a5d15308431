"""The released program itself, taken from git."""

import subprocess
import sys

import pytest
from support import box as boxes
from support.shared import ROOT

RELEASE = "b3599cb"


class Release:
    """Release 0.1.0."""

    def __init__(self, folder):
        self.python = ["env", "-u", "PYTHONDONTWRITEBYTECODE", f"PYTHONPATH={folder / 'src'}", sys.executable]
        self.command = [*self.python, "-m", "stoker"]

    def call(self, function, *args, **options):
        """Call a method of a box or a server, with the release in place of the current program."""
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(boxes, "STOKER", self.command)
            return function(*args, **options)


def release(tmp_path_factory):
    return unpack_release(tmp_path_factory.mktemp("release"))


def unpack_release(folder):
    archive = subprocess.run(["git", "archive", RELEASE, "src"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"this checkout's history lacks the release, {RELEASE}")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    released = Release(folder)
    assert b"no command 'trust'" in subprocess.run([*released.command, "trust"], capture_output=True).stderr
    return released
