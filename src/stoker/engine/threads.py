"""Runs work that may wait for a git remote, so that it blocks nothing else and can be cancelled."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from functools import partial
from typing import TypeVar, TypeVarTuple

from stoker.git.cancellation import GitCancellation

Result = TypeVar("Result")
Arguments = TypeVarTuple("Arguments")

_under_way: set[GitCancellation] = set()


async def in_executor(executor: Executor, work: Callable[[], Result]) -> Result:
    """Run `work` in the executor. Cancelling the caller ends the git that `work` waits for."""
    cancellation = GitCancellation()
    _under_way.add(cancellation)
    try:
        return await asyncio.get_running_loop().run_in_executor(executor, cancellation.run, work)
    finally:
        _under_way.discard(cancellation)
        cancellation.cancel()


async def in_thread(function: Callable[[*Arguments], Result], *arguments: *Arguments) -> Result:
    """Call the function in a thread of its own. A few stuck fetches would use up the pool of `asyncio.to_thread`."""
    thread = ThreadPoolExecutor(1)
    try:
        return await in_executor(thread, partial(function, *arguments))
    finally:
        thread.shutdown(wait=False)


def abandon_all() -> None:
    """End every git that such work waits for, for a process that is about to exit with its tasks unfinished."""
    for cancellation in _under_way:
        cancellation.cancel()
