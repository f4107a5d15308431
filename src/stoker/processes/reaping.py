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
_CGROUP_ROOT = "/sys/fs/cgroup"
_CONTROLLERS = ("", "memory")
"""The hierarchies in which a job can have a cgroup. The first is that of version 2."""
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


def read_proc_file(pid: int | str, name: str) -> bytes:
    """Return nothing if the process is gone, or the file is closed to this user."""
    try:
        with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
            return file.read()
    except OSError:
        return b""


def read_stat(pid: int) -> list[bytes]:
    """Return the fields of /proc/PID/stat from the state on, or none if the process is gone."""
    return read_proc_file(pid, "stat").rpartition(b") ")[2].split()


def _pids() -> list[int]:
    return [int(entry) for entry in os.listdir("/proc") if entry.isdecimal()]


def _proc_files(name: str) -> Iterator[tuple[int, bytes]]:
    return ((pid, read_proc_file(pid, name)) for pid in _pids())


def _process_trees(roots: Collection[int], spare: Collection[int] = ()) -> set[int]:
    """Return `roots` and their descendants, without this process and without the trees under `spare`."""
    children: dict[int, list[int]] = {}
    for pid in _pids():
        if fields := read_stat(pid):
            children.setdefault(int(fields[1]), []).append(pid)
    found = list(roots)
    for pid in found:
        found += (child for child in children.pop(pid, ()) if child not in spare)
    return set(found) - {os.getpid()}


def descendants(pid: int | None = None) -> set[int]:
    """Return the descendants of a process, by default of this one."""
    return _process_trees([pid or os.getpid()]) - {pid}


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
        return set(filter(is_alive, _process_trees([os.getpid()], spare))) if has_children else set()

    return _kill_all(living, PATIENCE, sudo)


def _cgroup_name(token: str) -> str:
    return f"stoker-{token}"


def _cgroup_in(listing: bytes, controller: str) -> Path | None:
    """Return the folder of the cgroup that a /proc/PID/cgroup names: version 1's for a controller, or version 2's."""
    rows = (line.split(":", 2) for line in os.fsdecode(listing).splitlines())
    paths = {row[1]: row[2] for row in rows if len(row) == 3}
    if controller and controller in paths:
        mounts, path = [f"{_CGROUP_ROOT}/{controller}"], paths[controller]
    else:
        mounts, path = [f"{_CGROUP_ROOT}/unified", _CGROUP_ROOT], paths.get("", "")
    if path and "/.." not in path:  # it would be outside this cgroup namespace
        for mount in mounts:
            if os.path.exists(f"{mount}/cgroup.procs"):
                return Path(mount + path)
    return None


def find_cgroup(controller: str = "", pid: int | str = "self") -> Path | None:
    """Return the folder of a process's cgroup, in the hierarchy that would have this controller."""
    return _cgroup_in(read_proc_file(pid, "cgroup"), controller)


def is_in_jobs_cgroup(controller: str, token: str) -> bool:
    """Return whether this process is in a cgroup of the job's own that has this controller."""
    cgroup = find_cgroup(controller)
    return cgroup is not None and cgroup.name == _cgroup_name(token) and any(cgroup.glob(f"{controller}.stat"))


def make_cgroup(token: str, controller: str = "") -> Path | None:
    """Create a cgroup inside this process's own. Most users cannot create one.

    It marks even a process whose limits sudo has reset.
    """
    if own := find_cgroup(controller):
        with suppress(OSError):
            (cgroup := own / _cgroup_name(token)).mkdir(exist_ok=True)
            return cgroup
    return None


def limit_for(token: str) -> int:
    """Return the limit on file locks that marks a job's processes on the host."""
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
        resource.setrlimit(_RLIMIT_LOCKS, (limit_for(token), resource.getrlimit(_RLIMIT_LOCKS)[1]))
    if cgroup:
        with suppress(OSError):
            (cgroup / "cgroup.procs").write_text("0")


def remove_cgroup(cgroup: Path | None) -> None:
    """Remove a cgroup, with any that the job has made inside it."""
    if cgroup:
        for folder, _, _ in os.walk(cgroup, topdown=False):
            with suppress(OSError):
                os.rmdir(folder)


def is_alive(pid: int) -> bool:
    """Return whether the process may still hold a GPU. A zombie does not, once its last thread is gone."""
    fields = read_stat(pid)
    return bool(fields) and (fields[0] != b"Z" or int(fields[17]) > 1)


class ProcessMarks(NamedTuple):
    """The files of /proc in which a process can carry a job's token."""

    pid: int
    environ: bytes
    cgroup: bytes
    limits: bytes

    @classmethod
    def read(cls, pid: int) -> "ProcessMarks":
        return cls(pid, *(read_proc_file(pid, name) for name in ("environ", "cgroup", "limits")))

    def has_limit(self, limit: int) -> bool:
        """Return whether the process has this limit on file locks."""
        return bool(_limit_pattern(limit).search(self.limits))

    @property
    def may_be_a_jobs(self) -> bool:
        """Whether the process has any limit on file locks, which hardly anything but a job's mark sets."""
        return bool(re.search(rb"^Max file locks +\d", self.limits, re.M))

    def carry(self, token: str) -> bool:
        """Return whether the token is in the process's variables, its cgroup or its limit on file locks."""
        return (
            any(f"\0{name}={token}\0".encode() in b"\0" + self.environ for name in (TRACKING, MARK))
            or f"/{_cgroup_name(token)}\n".encode() in self.cgroup
            or self.has_limit(limit_for(token))
        )


def read_lineage(pid: int) -> list[ProcessMarks]:
    """Return the marks of a process and then of each ancestor, or none if the process is gone or hidden."""
    lineage: list[ProcessMarks] = []
    while pid and (fields := read_stat(pid)):
        lineage.append(ProcessMarks.read(pid))
        pid = int(fields[1])
    return lineage


def kill_marked(token: str, patience: float) -> KillResult:
    """Kill the processes that carry a job's token, and remove the job's cgroups."""
    if not re.fullmatch(r"[0-9a-f]{32}", token):  # it may come from a file that any user can write
        return KillResult(set(), set())
    name = _cgroup_name(token)
    cgroups = {own / name for own in map(find_cgroup, _CONTROLLERS) if own}

    def marked() -> set[int]:
        found = [marks for marks in map(ProcessMarks.read, _pids()) if marks.carry(token)]
        theirs = (_cgroup_in(marks.cgroup, controller) for marks in found for controller in _CONTROLLERS)
        cgroups.update(cgroup for cgroup in theirs if cgroup and cgroup.name == name)
        return set(filter(is_alive, _process_trees([marks.pid for marks in found])))

    outcome = _kill_all(marked, patience)
    for cgroup in cgroups:
        remove_cgroup(cgroup)
    return outcome


def find_limited(*wanted: int) -> list[int]:
    """Return the processes that have one of these limits on file locks."""
    patterns = [_limit_pattern(limit) for limit in wanted]
    return [pid for pid, limits in _proc_files("limits") if any(pattern.search(limits) for pattern in patterns)]


def end_limited(limit: int) -> bool:
    """Kill the processes that have this limit on file locks. Return True if none is left."""

    def marked() -> set[int]:
        return set(filter(is_alive, _process_trees(find_limited(limit))))

    return not _kill_all(marked, _BRIEF_PATIENCE).survivors


def end_marked(token: str) -> bool:
    """Kill the processes of a job whose supervisor died. Return True if none is left."""
    return not kill_marked(token, _BRIEF_PATIENCE).survivors
