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
_SHEBANG = f"#!{sys.executable} -IS"
if len(_SHEBANG) > _MAX_SHEBANG or len(_SHEBANG.split()) != 2:
    _SHEBANG = f"#!/bin/sh\n'''exec' {shlex.quote(sys.executable)} -IS \"$0\" \"$@\"\n'''"


def calling_code(module: str, *args: str) -> str:
    """Return Python code that calls a module's `main`. It works with `python -IS`, whatever the environment."""
    return f"import sys\nsys.path += {_PACKAGE_PATHS!a}\nfrom {module} import main\nmain(*{args!a})\n"


def write_shim(folder: Path, name: str, module: str, *args: str) -> None:
    """Write a program that calls a module's `main`. A step's Python, variables and HOME do not change what it loads."""
    with open(f"{folder}/{name}", "wb", buffering=0) as file:
        file.write(f"{_SHEBANG}\n# {SHIM_MARK}\n{calling_code(module, *args)}".encode())
        os.fchmod(file.fileno(), 0o755)


def install_shims(bin_folder: Path, scope_folder: Path, path: str | None = None, sudo: bool = False) -> bool:
    """Install a shim for each engine on `path`, and no others, so that scripts can test for them.

    Return whether any was found.

    A shim reads the job's saved scope at each call. While there is none, it passes the call on unchanged.
    """
    names = [name for name in PROGRAMS if find_program(name, path)]
    if names and sudo and find_program("sudo", path):
        names.append("sudo")
    for name in names:
        write_shim(bin_folder, name, "stoker.containers.shim", name, str(scope_folder.absolute()))
    return bool(names)
