"""Removes what a job left in a container engine, and the files that its containers own."""

import os
import shutil
import stat
import subprocess
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from stoker.containers import engine_records
from stoker.containers.engine import CALL_TIMEOUT, ContainerEngine
from stoker.containers.root_access import as_root
from stoker.errors import MachineError

_RETRY_DELAYS = (0.1, 0.4, 1.0, 3.0)
_LISTING_TIMEOUT = {"docker": 10.0, "podman": CALL_TIMEOUT}
"""Docker's containers can be ended without its daemon, so its timeout is shorter."""


class CleanupResult(Struct):
    """The result of removing a job's containers, networks and volumes."""

    removed: int = 0
    """The number of containers that were removed."""
    left: list[str] = []
    """A message for each thing that could not be removed."""
    may_run: bool = False
    """Whether something that is left could still hold a GPU."""


def _remove_all(engine: ContainerEngine, listing: Sequence[str], removal: Sequence[str]) -> tuple[set[str], list[str]]:
    """Remove everything that `listing` shows. Return all that were found, and those that remain.

    The removal is retried, since it fails for a container that is removing itself.
    """
    seen: set[str] = set()
    timeout = _LISTING_TIMEOUT[engine.kind]
    for pause in _RETRY_DELAYS:
        if not (found := engine.list_words(*listing, timeout=timeout)):
            return seen, []
        seen.update(found)
        if engine.run(*removal, *found, timeout=CALL_TIMEOUT).returncode:
            time.sleep(pause)
    return seen, engine.list_words(*listing, timeout=timeout)


def _clean_engine(engine: ContainerEngine, token: str, result: CleanupResult) -> None:
    own_filter = ("--quiet", "--filter", f"label={engine_records.LABEL}={token}")
    no_grace = ("--time", "0") if engine.kind == "podman" else ()
    if engine.kind == "podman":
        _remove_all(engine, ("pod", "ps", *own_filter), ("pod", "rm", "--force", *no_grace))
    seen, left = _remove_all(engine, ("ps", "--all", *own_filter), ("rm", "--force", "--volumes", *no_grace))
    result.removed += len(seen - set(left))
    if left:
        result.may_run = True
        result.left.append(f"{engine.kind} could not remove the job's containers {', '.join(left)}")
    for kind in ("network", "volume"):
        if left := _remove_all(engine, (kind, "ls", *own_filter), (kind, "rm"))[1]:
            result.left.append(f"{engine.kind} could not remove the job's {kind}s {', '.join(left)}")


def _clean_postponed(engine: ContainerEngine, folder: Path) -> None:
    """Remove the containers of jobs that ended while this daemon was stopped."""
    for path in folder.glob("*.postponed"):
        if engine_records.is_token(path.stem) and engine.address in [
            other.address for other in engine_records.read(path)
        ]:
            result = CleanupResult()
            _clean_engine(engine, path.stem, result)
            if not result.left:
                with suppress(OSError):
                    path.unlink()


def _clean_without_daemon(
    engine: ContainerEngine, token: str, end_limited: Callable[[int], bool], result: CleanupResult
) -> None:
    """Kill a job's containers by their processes.

    Containers outlive a daemon that was killed, that hangs, or that was stopped under `live-restore`.
    """
    if end_limited(engine_records.file_lock_limit(token)) and not engine.must_answer:
        engine_records.share(engine, engine_records.shared_file(token).with_suffix(".postponed"))
    else:
        result.may_run = True
        result.left.append(
            "Docker's daemon does not answer, and the job's containers may still run. Its GPUs stay out of use until "
            "they are gone; restart Docker"
        )


def remove_containers(token: str, end_limited: Callable[[int], bool], folder: Path | None = None) -> CleanupResult:
    """Remove what a job left in any engine. Call this once its processes are gone, so that none can start a container.

    `folder` is the job's private folder for containers. `end_limited` kills the processes that have a given limit on
    file locks, and returns whether none is left.
    """
    result = CleanupResult()
    if not engine_records.is_token(token):
        return result
    shared = engine_records.shared_file(token)
    engines = engine_records.read(shared, *([engine_records.own_file(folder)] if folder else []))
    for engine in engines:
        try:
            if engine.is_down():
                _clean_without_daemon(engine, token, end_limited, result)
            else:
                _clean_engine(engine, token, result)
                _clean_postponed(engine, shared.parent)
        except MachineError as error:
            if engine.kind == "docker":  # a daemon can hang, and still tell its version
                _clean_without_daemon(engine, token, end_limited, result)
            else:
                result.left.append(f"The job's containers may be left, since {error}")
                result.may_run = True
    if engines and not result.left:
        with suppress(OSError):
            shared.unlink()
    return result


def remove_tree(path: Path) -> bool:
    """Remove a tree, including what a step made read-only. Return whether it is gone."""
    with suppress(RecursionError):
        shutil.rmtree(path, ignore_errors=True)
    if os.path.lexists(path):
        if stat.S_ISDIR(path.lstat().st_mode):  # neither command follows links, or has a depth limit
            subprocess.run(["chmod", "-R", "u+rwX", path], capture_output=True, check=False)
        subprocess.run(["rm", "-rf", path], capture_output=True, check=False)
    return not os.path.lexists(path)


def remove_folder(path: Path, scope_folder: Path) -> bool:
    """Remove a folder, including files that the job's containers own. Return whether it is gone."""
    engines = engine_records.read(engine_records.own_file(scope_folder))
    if remove_tree(path):
        return True
    wipe = ["find", "/job", "-xdev", "-mindepth", "1", "-delete"]
    return not path.is_symlink() and any(as_root(engine, path, wipe) and remove_tree(path) for engine in engines)


def restore_ownership(folder: Path, scope_folder: Path) -> bool:
    """Give the files that the job's containers own in a folder to the folder's owner. Return whether that succeeded."""
    engines = engine_records.read(engine_records.own_file(scope_folder))
    if not engines or os.geteuid() == 0:
        return True
    search = ["find", str(folder), "-xdev", "!", "-uid", str(folder.stat().st_uid), "-print", "-quit"]
    if not subprocess.run(search, capture_output=True, check=False).stdout:
        return True
    # A rootless engine renumbers users, so the owner is named by the folder itself.
    chown = ["find", "/job", "-xdev", "-exec", "chown", "--no-dereference", "--reference=/job", "{}", "+"]
    return any(as_root(engine, folder, chown) for engine in engines)
