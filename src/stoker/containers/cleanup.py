"""Removes what a job left in a container engine, and the files that its containers own."""

import io
import os
import shutil
import stat
import subprocess
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from stoker.containers import ledger
from stoker.containers.engine import PATIENCE, ContainerEngine
from stoker.errors import MachineError

_PAUSES = (0.1, 0.4, 1.0, 3.0)
_LISTING_PATIENCE = {"docker": 10.0, "podman": PATIENCE}
"""Docker's containers can be ended without its daemon, so it is given up sooner."""
_ALL_FILES_PATIENCE = 1800.0
_SYSTEM_FOLDERS = ("/bin", "/lib", "/lib64", "/nix", "/usr")
_PATH = "/usr/bin:/bin:/nix/var/nix/profiles/system/sw/bin"


class Cleared(Struct):
    removed: int = 0
    """Containers."""
    left: list[str] = []
    """A sentence on each thing that could not be removed."""
    may_run: bool = False
    """Something that is left could still hold a GPU."""


def _remove_all(engine: ContainerEngine, listing: Sequence[str], removal: Sequence[str]) -> tuple[set[str], list[str]]:
    """Gives all that were found, and those that are left. One that is removing itself makes the removal fail."""
    seen: set[str] = set()
    patience = _LISTING_PATIENCE[engine.kind]
    for pause in _PAUSES:
        if not (found := engine.ask(*listing, timeout=patience)):
            return seen, []
        seen.update(found)
        if engine.run(*removal, *found, timeout=PATIENCE).returncode:
            time.sleep(pause)
    return seen, engine.ask(*listing, timeout=patience)


def _clear_engine(engine: ContainerEngine, token: str, cleared: Cleared) -> None:
    own = ("--quiet", "--filter", f"label={ledger.LABEL}={token}")
    at_once = ("--time", "0") if engine.kind == "podman" else ()
    if engine.kind == "podman":
        _remove_all(engine, ("pod", "ps", *own), ("pod", "rm", "--force", *at_once))
    seen, left = _remove_all(engine, ("ps", "--all", *own), ("rm", "--force", "--volumes", *at_once))
    cleared.removed += len(seen - set(left))
    if left:
        cleared.may_run = True
        cleared.left.append(f"{engine.kind} could not remove the job's containers {', '.join(left)}")
    for kind in ("network", "volume"):
        if left := _remove_all(engine, (kind, "ls", *own), (kind, "rm"))[1]:
            cleared.left.append(f"{engine.kind} could not remove the job's {kind}s {', '.join(left)}")


def _catch_up(engine: ContainerEngine, folder: Path) -> None:
    """Removes the containers of jobs that ended while this daemon was stopped."""
    for path in folder.glob("*.postponed"):
        if ledger.is_token(path.stem) and engine.address in [other.address for other in ledger.read(path)]:
            _clear_engine(engine, path.stem, cleared := Cleared())
            if not cleared.left:
                with suppress(OSError):
                    path.unlink()


def _without_daemon(engine: ContainerEngine, token: str, end_limited: Callable[[int], bool], cleared: Cleared) -> None:
    """Containers outlive a daemon that was killed, that hangs, or that was stopped under `live-restore`."""
    if end_limited(ledger.file_lock_limit(token)) and not engine.must_answer:
        ledger.share(engine, ledger.shared_file(token).with_suffix(".postponed"))
    else:
        cleared.may_run = True
        cleared.left.append(
            "Docker's daemon does not answer, and the job's containers may still run. Its GPUs stay out of use until "
            "they are gone; restart Docker"
        )


def remove_containers(token: str, end_limited: Callable[[int], bool], folder: Path | None = None) -> Cleared:
    """Once the job's processes are gone, so that none can start another. `folder` is its claim's.

    `end_limited` ends the processes that have a given limit on file locks, and says whether none is left.
    """
    cleared = Cleared()
    if not ledger.is_token(token):
        return cleared
    shared = ledger.shared_file(token)
    engines = ledger.read(shared, *([ledger.own_file(folder)] if folder else []))
    for engine in engines:
        try:
            if engine.is_down():
                _without_daemon(engine, token, end_limited, cleared)
            else:
                _clear_engine(engine, token, cleared)
                _catch_up(engine, shared.parent)
        except MachineError as error:
            if engine.kind == "docker":  # a daemon can hang, and still tell its version
                _without_daemon(engine, token, end_limited, cleared)
            else:
                cleared.left.append(f"The job's containers may be left, since {error}")
                cleared.may_run = True
    if engines and not cleared.left:
        with suppress(OSError):
            shared.unlink()
    return cleared


def _import_empty_image(engine: ContainerEngine, name: str) -> bool:
    import tarfile

    with tarfile.open(fileobj=(archive := io.BytesIO()), mode="w") as tar:
        tar.addfile(tarfile.TarInfo("empty"))
    return not engine.run("import", "-", name, input=archive.getvalue().decode(), timeout=PATIENCE).returncode


def as_root(engine: ContainerEngine, folder: Path, command: Sequence[str]) -> bool:
    """Runs a tool of this machine as a container's root, with `folder` at /job. Nothing has to be pulled for it."""
    from stoker.containers.arguments import write_fields

    image = f"localhost/stoker-files:{os.urandom(8).hex()}"
    mounts = [write_fields([("type", "bind"), ("source", str(folder)), ("target", "/job")])]
    mounts += (f"type=bind,source={path},target={path},readonly" for path in _SYSTEM_FOLDERS if os.path.isdir(path))
    options = ["--rm", "--network=none", "--user=0:0", "--userns=host", "--security-opt=label=disable"]
    options += (f"--env=PATH={_PATH}", *(f"--mount={mount}" for mount in mounts))
    with suppress(MachineError):
        if not engine.is_down() and _import_empty_image(engine, image):
            done = engine.run("run", *options, image, *command, timeout=_ALL_FILES_PATIENCE)
            engine.run("rmi", image, timeout=PATIENCE)
            return not done.returncode
    return False


def remove_tree(path: Path) -> bool:
    """Also removes what a step made read-only. Says whether it is gone."""
    with suppress(RecursionError):
        shutil.rmtree(path, ignore_errors=True)
    if os.path.lexists(path):
        if stat.S_ISDIR(path.lstat().st_mode):  # neither command follows links, or minds any depth
            subprocess.run(["chmod", "-R", "u+rwX", path], capture_output=True, check=False)
        subprocess.run(["rm", "-rf", path], capture_output=True, check=False)
    return not os.path.lexists(path)


def remove_folder(path: Path, claim_folder: Path) -> bool:
    """Also removes what the job's containers own. Says whether the folder is gone."""
    engines = ledger.read(ledger.own_file(claim_folder))
    if remove_tree(path):
        return True
    wipe = ["find", "/job", "-xdev", "-mindepth", "1", "-delete"]
    return not path.is_symlink() and any(as_root(engine, path, wipe) and remove_tree(path) for engine in engines)


def give_back(folder: Path, claim_folder: Path) -> bool:
    """Hands what the job's containers own in a folder to the folder's owner. Says whether all of it is now theirs."""
    engines = ledger.read(ledger.own_file(claim_folder))
    if not engines or os.geteuid() == 0:
        return True
    search = ["find", str(folder), "-xdev", "!", "-uid", str(folder.stat().st_uid), "-print", "-quit"]
    if not subprocess.run(search, capture_output=True, check=False).stdout:
        return True
    # A rootless engine renumbers users, so the owner is named by the folder itself.
    chown = ["find", "/job", "-xdev", "-exec", "chown", "--no-dereference", "--reference=/job", "{}", "+"]
    return any(as_root(engine, folder, chown) for engine in engines)
