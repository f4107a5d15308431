"""A real file system of a chosen size for the store, in a mount namespace of its own."""

import subprocess
from contextlib import contextmanager

import pytest


@contextmanager
def small_disk(box, size):
    """Put the store on a tmpfs of this size. Yield a function that runs a shell script in its mount namespace."""
    if subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode:
        pytest.skip("mounting needs root")
    box.store.mkdir()
    script = f'mount -t tmpfs -o size={size} tmpfs "$0" && echo && read -r _'
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["unshare", "--mount", "sh", "-c", script, box.store], **pipes) as holder:
        holder.stdout.readline()
        box.launcher = ["sh", "-c", f'exec nsenter --target {holder.pid} --mount --wdns="$PWD" -- "$@"', "sh"]
        box.store = box.top.joinpath(f"/proc/{holder.pid}/root{box.store}")
        try:
            yield lambda script: subprocess.run([*box.launcher, "sh", "-c", script], env=box.env, check=True)
        finally:
            box.close()
