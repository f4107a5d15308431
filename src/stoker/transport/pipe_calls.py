"""Calls from a job's processes to its worker through named pipes, which a shell script can make in any image.

A caller chooses a number N, writes its request to the file `N` and makes the pipe `N.answer`. It then writes a line
with N to the pipe `waiting`, and reads its answer.
"""

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

WAITING = "waiting"


def _answer_call(request: Path, answer: Callable[[bytes], bytes]) -> None:
    with suppress(OSError), open(request.with_suffix(".answer"), "wb") as pipe:
        pipe.write(answer(request.read_bytes()))


def serve(folder: Path, answer: Callable[[bytes], bytes]) -> None:
    """Make the folder, and answer each call in a thread of its own for as long as this process lasts.

    Any user of a container may call. The job's own folder keeps the host's other users out.
    """
    folder.mkdir()
    folder.chmod(0o777)
    os.mkfifo(folder / WAITING)
    (folder / WAITING).chmod(0o666)
    waiting = os.open(folder / WAITING, os.O_RDWR)

    def listen() -> None:
        with open(waiting, "rb") as callers:
            for caller in map(bytes.strip, callers):
                if caller.isdigit():
                    threading.Thread(target=_answer_call, args=(folder / caller.decode(), answer), daemon=True).start()

    threading.Thread(target=listen, daemon=True).start()


def call(folder: Path, request: bytes) -> bytes:
    """Make a call, and wait for its answer. That is empty if the worker could not give one."""
    number = str(int.from_bytes(os.urandom(8)))
    path, pipe = folder / number, folder / f"{number}.answer"
    try:
        path.write_bytes(request)
        os.mkfifo(pipe)
        for made in (path, pipe):
            made.chmod(0o666)
        with open(os.open(folder / WAITING, os.O_WRONLY), "w") as waiting:
            waiting.write(f"{number}\n")
        return pipe.read_bytes()
    finally:
        path.unlink(missing_ok=True)
        pipe.unlink(missing_ok=True)
