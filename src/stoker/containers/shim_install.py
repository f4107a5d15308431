"""Installs shims for the container engines in a folder at the front of a job's PATH."""

import os
import shlex
import sys
from pathlib import Path

import msgspec

import stoker
from stoker.containers.engine import PROGRAMS, SHIM_MARK, find_program

_MAX_SHEBANG = 120
_PACKAGE_PATHS = [str(Path(package.__path__[0]).parent) for package in (stoker, msgspec)]


def _script(name: str, scope_folder: Path) -> str:
    """Return a shim's source. A step's own Python, variables and HOME must not change what it loads."""
    shebang = f"#!{sys.executable} -IS"
    if len(shebang) > _MAX_SHEBANG or len(shebang.split()) != 2:
        shebang = f"#!/bin/sh\n'''exec' {shlex.quote(sys.executable)} -IS \"$0\" \"$@\"\n'''"
    return (
        f"{shebang}\n# {SHIM_MARK}\nimport sys\nsys.path += {_PACKAGE_PATHS!a}\n"
        f"from stoker.containers.shim import main\nmain({name!a}, {str(scope_folder.absolute())!a})\n"
    )


def install_shims(bin_folder: Path, scope_folder: Path, path: str | None = None, sudo: bool = False) -> bool:
    """Install a shim for each engine on `path`, and no others, so that scripts can test for them.

    Return whether any was found.

    A shim reads the job's saved scope at each call. While there is none, it passes the call on unchanged.
    """
    names = [name for name in PROGRAMS if find_program(name, path)]
    if names and sudo and find_program("sudo", path):
        names.append("sudo")
    for name in names:
        (bin_folder / name).write_text(_script(name, scope_folder), "utf-8")
        os.chmod(bin_folder / name, 0o755)
    return bool(names)
