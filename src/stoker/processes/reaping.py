"""Finds and kills the processes that a job started, and no others."""

import ctypes
import os
import re
import resource
import signal
import subprocess
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

TRACKING = "RUNNER_TRACKING_ID"
MARK = "STOKER_JOB"
"""Holds the job's token under GitHub's runner, which sets TRACKING itself."""
PATIENCE = 30.0
"""A process in a driver call can take this long to die. After that it is reported and left alone."""

_BRIEF_PATIENCE = 2.0
_PR_SET_NAME, _PR_SET_CHILD_SUBREAPER = 15, 36
_RLIMIT_LOCKS = 10
_CGROUP_MOUNTS = ("/sys/fs/cgroup/unified", "/sys/fs/cgroup")
_prctl = ctypes.CDLL(None).prctl


class KillResult(NamedTuple):
    found: set[int]
    survivors: set[int]
    """Those that could not be killed, or did not die in time."""


def name_process(name: str) -> None:
    """Set the name that `ps` shows. Linux keeps the first 15 bytes."""
    _prctl(_PR_SET_NAME, name.encode(), 0, 0, 0)


def adopt_orphans() -> None:
    """Make this process a subreaper: any descendant whose parent dies becomes its child."""
    _prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1), 0, 0, 0)


def collect() -> tuple[dict[int, int], bool]:
    """Reap the children that have ended. Return the exit code of each, and whether any child is left."""
    ended = {}
    try:
        while (found := os.waitpid(-1, os.WNOHANG))[0]:
            ended[found[0]] = os.waitstatus_to_exitcode(found[1])
    except ChildProcessError:
        return ended, False
    return ended, True


def _proc_files(name: str) -> Iterator[tuple[int, bytes]]:
    for entry in os.listdir("/proc"):
        if entry.isdecimal():
            with suppress(OSError), open(f"/proc/{entry}/{name}", "rb") as file:
                yield int(entry), file.read()


def _process_trees(roots: Collection[int], spare: Collection[int] = ()) -> set[int]:
    """Return `roots` and their descendants, without this process and without the trees under `spare`."""
    children: dict[int, list[int]] = {}
    for pid, stat in _proc_files("stat"):
        if fields := stat.rpartition(b") ")[2].split():
            children.setdefault(int(fields[1]), []).append(pid)
    found = list(roots)
    for pid in found:
        found += (child for child in children.pop(pid, ()) if child not in spare)
    return set(found) - {os.getpid()}


def descendants() -> set[int]:
    return _process_trees([os.getpid()])


def _kill_all(find: Callable[[], set[int]], patience: float, sudo: bool = False) -> KillResult:
    """Kill what `find` returns, again and again, until it finds nothing or `patience` seconds have passed."""
    deadline, pause = time.monotonic() + patience, 0.001
    seen: set[int] = set()
    while (pids := find()) and time.monotonic() < deadline:
        seen |= pids
        refused = []
        for pid in pids:
            try:
                os.kill(pid, signal.SIGKILL)
            except PermissionError:
                refused.append(str(pid))
            except ProcessLookupError:
                pass
        if refused and sudo:
            with suppress(OSError):
                subprocess.run(["sudo", "-n", "kill", "-KILL", *refused], capture_output=True, check=False)
        elif len(refused) == len(pids):
            break
        time.sleep(pause)
        pause = min(2 * pause, 0.1)
    return KillResult(seen, pids)


def end_descendants(spare: Collection[int] = (), sudo: bool = False) -> KillResult:
    """Kill all descendants, except the trees under `spare`. The caller must have called `adopt_orphans`."""

    def living() -> set[int]:
        has_children = collect()[1]
        return set(filter(_is_alive, _process_trees([os.getpid()], spare))) if has_children else set()

    return _kill_all(living, PATIENCE, sudo)


def _cgroup_name(token: str) -> str:
    return f"stoker-{token}"


def make_cgroup(token: str) -> Path | None:
    """Create a cgroup, which marks even a process whose limits sudo has reset. Most users cannot create one."""
    with suppress(OSError):
        if own := re.search(r"^0::/(.*)$", Path("/proc/self/cgroup").read_text(), re.M):
            for mount in map(Path, _CGROUP_MOUNTS):
                if (mount / "cgroup.procs").exists():
                    (cgroup := mount / own[1] / _cgroup_name(token)).mkdir()
                    return cgroup
    return None


def _limit_for(token: str) -> int:
    return int(token[:14], 16) | 1 << 59


def _limit_pattern(limit: int) -> re.Pattern[bytes]:
    """Return a pattern that finds this limit on file locks in /proc/PID/limits."""
    return re.compile(rb"^Max file locks +%d " % limit, re.M)


def mark_self(token: str, cgroup: Path | None) -> None:
    """Mark this process and all that it will start.

    Linux no longer enforces the limit on file locks, and still hands it down. Unlike a variable, it survives `env -i`
    and every user can read it, so another user's Stoker can tell that a GPU is still held.
    """
    with suppress(OSError, ValueError):
        resource.setrlimit(_RLIMIT_LOCKS, (_limit_for(token), resource.getrlimit(_RLIMIT_LOCKS)[1]))
    if cgroup:
        with suppress(OSError):
            (cgroup / "cgroup.procs").write_text("0")


def remove_cgroup(cgroup: Path | None) -> None:
    if cgroup:
        with suppress(OSError):
            cgroup.rmdir()


def _is_alive(pid: int) -> bool:
    """Return whether the process may still hold a GPU. A zombie does not, once its last thread is gone."""
    with suppress(OSError):
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2].split()
        return bool(fields) and (fields[0] != b"Z" or int(fields[17]) > 1)
    return False


def kill_marked(token: str, patience: float) -> KillResult:
    """Kill the processes that carry a job's token: in their variables, their cgroup or their limit on file locks."""
    if not re.fullmatch(r"[0-9a-f]{32}", token):  # it may come from a file that any user can write
        return KillResult(set(), set())
    variable, group = (
        re.compile(rf"(?:^|\0)(?:{TRACKING}|{MARK})={token}\0".encode()),
        f"/{_cgroup_name(token)}".encode(),
    )
    limit = _limit_pattern(_limit_for(token))
    cgroups = set()

    def marked() -> set[int]:
        pids = {pid for pid, environment in _proc_files("environ") if variable.search(environment)}
        for pid, listing in _proc_files("cgroup"):
            if (own := re.search(rb"^0::/(.*)$", listing, re.M)) and (b"/" + own[1]).endswith(group):
                cgroups.add(os.fsdecode(own[1]))
                pids.add(pid)
        pids.update(pid for pid, limits in _proc_files("limits") if limit.search(limits))
        return set(filter(_is_alive, _process_trees(pids)))

    outcome = _kill_all(marked, patience)
    for cgroup in (Path(mount, name) for mount in _CGROUP_MOUNTS for name in cgroups):
        remove_cgroup(cgroup)
    return outcome


def end_limited(limit: int) -> bool:
    """Kill the processes that have this limit on file locks. Return True if none is left."""
    pattern = _limit_pattern(limit)

    def marked() -> set[int]:
        pids = [pid for pid, limits in _proc_files("limits") if pattern.search(limits)]
        return set(filter(_is_alive, _process_trees(pids)))

    return not _kill_all(marked, _BRIEF_PATIENCE).survivors


def end_marked(token: str) -> bool:
    """Kill the processes of a job whose supervisor died. Return True if none is left."""
    return not kill_marked(token, _BRIEF_PATIENCE).survivors
