"""Runs a box's commands as an ordinary user, with no capability at all."""

import os
import shlex
import stat
import subprocess
import sys
from pathlib import Path

import pytest
from support.shared import ROOT, SHARED

USER = 4321


def _opening_script(folders):
    """Return shell code that, in a mount namespace, lets every user reach these folders.

    A closed folder above one of them, such as root's home, is covered by an open one with only the entries needed.
    """
    needed = {}
    for folder in map(Path.resolve, folders):
        for child in (folder, *folder.parents[:-1]):
            if not child.parent.stat().st_mode & stat.S_IXOTH:
                needed.setdefault(child.parent, set()).add(child.name)
    lines = []
    for closed, names in sorted(needed.items()):
        lines += (f"cd {shlex.quote(str(closed))}", "mount -t tmpfs -o mode=755 tmpfs $PWD")
        for name in map(shlex.quote, names):
            lines += (f'mkdir "$PWD"/{name}', f'mount --no-canonicalize --rbind ./{name} "$PWD"/{name}')
    return "\n".join(["start=$PWD", *lines, 'cd "$start"; exec "$@"'])


def as_user(box):
    """Give a box to an ordinary user, who may use its engine if it has one. Call this after writing its files."""
    if os.geteuid() != 0:
        pytest.skip("changing to another user needs root")
    subprocess.run(["chown", "-R", f"{USER}:{USER}", box.top], check=True)
    folders = [box.top, ROOT, Path(sys.prefix), Path(sys.base_prefix), Path(box.env["PYENV_ROOT"]), SHARED]
    script = _opening_script([*filter(Path.exists, folders), *filter(Path.exists, [ROOT / ".tools"])])
    become = ["setpriv", f"--reuid={USER}", f"--regid={USER}", "--clear-groups"]
    box.launcher = [*box.launcher, "unshare", "--mount", "--propagation=slave", "sh", "-ec", script, "sh", *become]
