"""Runs the behaviour cases of ../shared with their own tool, which is loaded here so that Stoker can be forked."""

import os
import runpy
import subprocess
import sys
import tomllib
from functools import partial
from unittest.mock import patch

from support.box import STOKER
from support.shared import SHARED

_run_program = subprocess.run


def _run(preloaded, command, **options):
    """Do as `subprocess.run`, but fork Stoker where the box would."""
    if command[0] != "stoker":
        return _run_program(command, **options)
    if not (preloaded and preloaded.can_start(STOKER, options["env"])):
        return _run_program([*STOKER, *command[1:]], **options)
    fork = preloaded.start(command[1:], options["cwd"], options["env"], options["stdout"], options["stderr"])
    try:
        return subprocess.CompletedProcess(command, fork.wait(options["timeout"]))
    finally:
        fork.kill()


def faults(box, file):
    """Run each case of a file. Return what is wrong with each, or None for one that holds, by its name."""
    cases = tomllib.loads((SHARED / "cases" / file).read_text())
    with (
        patch.object(sys, "path", [str(SHARED / "tools"), *sys.path]),
        patch.object(sys, "dont_write_bytecode", True),
        patch.object(subprocess, "run", partial(_run, box.preloaded)),
        patch.dict(os.environ, box.env, clear=True),
    ):
        find_fault = runpy.run_path(SHARED / "tools/cases.py")["fault"]
        return {name: find_fault("stoker", case) for name, case in cases.items()}
