"""The entry point. It imports almost nothing, since the fork server must be started before anything else is loaded."""

import gc
import importlib
import os
import sys
from typing import TYPE_CHECKING, NoReturn

if TYPE_CHECKING:
    from stoker.pools.local.fork_server import ForkServer

_STARTS_JOBS = ("run", "rerun", "sweep", "bisect")


def _prepare_for_jobs() -> "ForkServer":
    """Start the fork server, and load the command line's modules while that loads the worker's."""
    from stoker import fast_imports

    fast_imports.find_modules_directly()
    with fast_imports.lazy_patterns():
        fast_imports.import_msgspec()
        from stoker.pools.local.fork_server import ForkServer

        fork_server = ForkServer()
        importlib.import_module("stoker.cli.app")
        importlib.import_module("stoker.cli.workflows.flags")
    return fork_server


def main() -> NoReturn:
    gc.disable()  # imports create no garbage, and long-running commands enable it again
    fork_server = None
    for name in ("stdin", "stdout", "stderr"):
        if getattr(sys, name) is None:  # closed, so the next file opened would take its number
            setattr(sys, name, open(os.devnull, "r+"))  # noqa: SIM115
    try:
        if sys.platform == "linux" and sys.argv[1:2] and sys.argv[1] in _STARTS_JOBS:
            fork_server = _prepare_for_jobs()
        from stoker import log
        from stoker.cli.app import invoke

        log.configure()
        status = invoke(sys.argv[1:], fork_server)
    except KeyboardInterrupt:
        status = 130
    if fork_server:
        fork_server.close()
    os._exit(status)  # everything is flushed and closed, and interpreter shutdown would add 10% to a short run
