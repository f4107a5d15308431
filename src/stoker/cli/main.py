"""The entry point. It imports next to nothing, since the workers' helper must be forked before all else."""

import gc
import os
import sys
from typing import NoReturn

_STARTS_JOBS = ("run", "rerun", "sweep")


def main() -> NoReturn:
    gc.disable()  # loading makes no garbage, and a command that lives long turns it on again
    helper = None
    for name in ("stdin", "stdout", "stderr"):
        if getattr(sys, name) is None:  # closed, so the next file opened would take its number
            setattr(sys, name, open(os.devnull, "r+"))  # noqa: SIM115
    try:
        if sys.platform == "linux" and sys.argv[1:2] and sys.argv[1] in _STARTS_JOBS:
            from stoker.pools.fork_server import ForkServer

            helper = ForkServer()
        from stoker import log
        from stoker.cli.app import invoke

        log.configure()
        status = invoke(sys.argv[1:], helper)
    except KeyboardInterrupt:
        status = 130
    if helper:
        helper.close()
    os._exit(status)  # all is written and closed; taking the interpreter apart would add a tenth to a short run
