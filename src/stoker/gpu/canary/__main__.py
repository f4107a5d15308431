"""The HIP canary in a container: `python3 -m canary GENTLE SOAK`.

It prints an empty line at once, a word as its kernels start, and then its report.
"""

import json
import os
import sys
import threading

from . import procedure
from .hip import Hip


def _exit_with_caller() -> None:
    """Exit when standard input closes. Killing the engine's client closes it, but does not stop a container."""
    os.read(0, 1)
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_exit_with_caller, daemon=True).start()
    print(flush=True)
    report = procedure.run(Hip, sys.argv[1] == "1", float(sys.argv[2]), lambda: print(procedure.STARTED, flush=True))
    print(json.dumps(report), flush=True)
