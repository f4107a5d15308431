"""Records which engines a job uses, before it creates anything, so that the clean-up knows where to look.

The record in the job's own folder survives a reboot. The copy beside the GPU leases is for the next holder of a GPU,
who has only the job's token.
"""

import os
import re
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec.structs import replace

from stoker.containers.engine import KINDS, ContainerEngine, find_program
from stoker.gpu.locks import lock_folder, shared_folder

LABEL = "stoker.job"
_MAX_SIZE = 1024 * 1024
_TOKEN = re.compile(r"[0-9a-f]{32}")


def own_file(folder: Path) -> Path:
    return folder / "engines"


def shared_file(token: str) -> Path:
    return lock_folder() / f"{token}.engines"


def is_token(token: str) -> bool:
    """Return whether a token is well formed. A dead job's token comes from a file that any user can write."""
    return bool(_TOKEN.fullmatch(token))


def file_lock_limit(token: str) -> int:
    """Return the limit on file locks that marks every process in a job's Docker containers.

    The processes are found by it while the daemon is down. Linux no longer enforces this limit, and every user can read
    it. The number is small enough for any JSON reader.
    """
    return int(token[:12], 16) | 1 << 52


def append(path: Path, engine: ContainerEngine) -> None:
    with open(os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW, 0o644), "wb") as file:
        os.fchmod(file.fileno(), 0o644)  # whatever the step's umask, the GPU's next holder may be another user
        file.write(msgspec.json.encode(engine) + b"\n")


def share(engine: ContainerEngine, shared: Path) -> None:
    """Add an engine to the record that all users can read."""
    with suppress(OSError):  # if GPUs cannot be leased here, no later holder needs the record
        shared_folder(shared.parent)
        append(shared, engine)


def record(engine: ContainerEngine, folder: Path, shared: Path) -> None:
    share(engine, shared)
    append(own_file(folder), engine)


def read(*paths: Path) -> list[ContainerEngine]:
    """Return the recorded engines.

    Another user's file says only which kind of engine to ask, and never which program to run.
    """
    engines = []
    for path in paths:
        with suppress(OSError), open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
            trusted = os.fstat(file.fileno()).st_uid == os.geteuid()
            for line in (file.read(_MAX_SIZE) or b"").splitlines():
                with suppress(msgspec.DecodeError, UnicodeDecodeError):
                    engine = msgspec.json.decode(line, type=ContainerEngine)
                    if not trusted and engine.kind in KINDS:
                        engine = ContainerEngine(
                            engine.kind, (find_program(engine.kind) or engine.kind,), {}, engine.must_answer
                        )
                    if engine.kind in KINDS and engine not in engines:
                        engines.append(engine)
    return [engine for engine in engines if engine.must_answer or replace(engine, must_answer=True) not in engines]
