"""Debug logging, which is turned on by setting the variable STOKER_LOG to `debug`.

Supervisors and workers get their loggers here, because importing `logging` would slow the start of every job.
"""

import os
from typing import Protocol


class DebugLogger(Protocol):
    def debug(self, message: str, /, *arguments: object) -> None: ...


class _SilentLogger:
    def debug(self, message: str, /, *arguments: object) -> None:
        pass


def is_debugging() -> bool:
    return os.environ.get("STOKER_LOG", "").lower() == "debug"


def configure() -> None:
    """If debugging is on, send all that Stoker's modules log to standard error."""
    if is_debugging():
        import logging

        logging.basicConfig(format="%(asctime)s %(name)s[%(process)d] %(message)s")
        logging.getLogger("stoker").setLevel(logging.DEBUG)


def get_logger(name: str) -> DebugLogger:
    if not is_debugging():
        return _SilentLogger()
    import logging

    configure()
    return logging.getLogger(name)
