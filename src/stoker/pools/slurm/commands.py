"""Slurm's commands. They block, and need no accounting."""

import os
import re
import subprocess
import threading
import time
from math import inf

from msgspec import Struct

from stoker.config.inheritance import allowed
from stoker.errors import MachineError

_SUBMITTED = (
    *"PATH HOME USER LOGNAME SHELL LANG LC_* TZ LD_LIBRARY_PATH CUDA_HOME CUDA_PATH ROCM_PATH HIP_PATH".split(),
    *"SLURM_CONF SLURM_CONF_SERVER SBATCH_ACCOUNT SBATCH_PARTITION SBATCH_QOS SBATCH_RESERVATION".split(),
    "STOKER_SYSROOT",
)
"""Slurm stores a job's environment, and its administrators can read it."""
_PASSING = re.compile(
    "unable to contact|socket timed out|temporarily unavailable|try again|zero bytes were transmitted|standby mode",
    re.I,
)
_FULL = re.compile(r"MaxSubmit|GrpSubmit", re.I)
_LIMIT = 120
_ENDED = "BOOT_FAIL CANCELLED COMPLETED DEADLINE FAILED NODE_FAIL OUT_OF_MEMORY PREEMPTED REVOKED TIMEOUT".split()
_UNUSABLE = re.compile(r"down|drain|fail|maint|inval|unk|future|\*")

_asking = threading.Lock()
_asked = -inf


class AwayError(MachineError):
    """The controller does not answer. What was asked for may have been done."""


class FullError(MachineError):
    """The user has as many jobs in the queue as is allowed."""


class Job(Struct, frozen=True):
    id: str
    state: str
    node: str
    status: int
    """As `wait` gives it."""
    reason: str
    key: str

    @property
    def has_ended(self) -> bool:
        return self.state in _ENDED


class Node(Struct, frozen=True):
    name: str
    types: tuple[str, ...]
    """Of its GPUs."""
    features: tuple[str, ...]
    is_usable: bool
    minutes: float
    """Its partition's limit."""
    reason: str


def call(*command: str, script: str = "") -> str:
    try:
        done = subprocess.run(
            command,
            input=script,
            env=allowed(os.environ, _SUBMITTED),
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=_LIMIT,
            start_new_session=True,
        )
    except FileNotFoundError:
        hint = "run Stoker on a machine from which jobs can be submitted"
        raise MachineError(f"there is no '{command[0]}' on PATH", hint) from None
    except subprocess.TimeoutExpired:
        raise AwayError(f"{command[0]} gave no answer within {_LIMIT} s") from None
    if done.returncode:
        lines = [re.sub(r"^\w+: (error|fatal): ", "", line) for line in done.stderr.splitlines() if line.strip()]
        said = "; ".join(dict.fromkeys(lines))[:400]
        kind = FullError if _FULL.search(said) else AwayError if _PASSING.search(said) else MachineError
        raise kind(f"{command[0]} failed: {said}")
    return done.stdout


def _query(*command: str) -> list[list[str]]:
    """However many pools and jobs there are, the controller is asked at most once a second."""
    global _asked
    with _asking:
        time.sleep(max(0, _asked + 1 - time.monotonic()))
        try:
            return [line.split("|") for line in call(*command, "--noheader").splitlines()]
        finally:
            _asked = time.monotonic()


def _wait_status(printed: str) -> int:
    """Slurm 23.02 and later print an exit code as STATUS:SIGNAL, and earlier versions as `wait` gives it."""
    if match := re.fullmatch(r"(\d+):(\d+)", printed):
        return int(match[1]) << 8 | int(match[2])
    return int(printed) if printed.isdecimal() else 0


def jobs() -> list[Job]:
    """The user's. One that has ended is listed for as long as MinJobAge says."""
    columns = "--Format=JobID:|,State:|,NodeList:|,exit_code:|,Reason:|,Comment:"
    rows = (row for row in _query("squeue", "--me", "--all", "--states=all", columns) if len(row) > 5)
    return [
        Job(number, state, node, _wait_status(status), reason, comment.partition(" ")[0])
        for number, state, node, status, reason, comment, *_ in rows
    ]


def _minutes(limit: str) -> float:
    """Of `[DAYS-][HOURS:]MINUTES:SECONDS`."""
    if not (match := re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):\d+", limit)):
        return inf
    days, hours, minutes = (int(part or 0) for part in match.groups())
    return (days * 24 + hours) * 60 + minutes


def nodes(partition: str, gres: str) -> list[Node]:
    """Those of these partitions, or of the default one."""
    wanted = partition.split(",")
    return [
        Node(
            name,
            tuple(re.findall(rf"(?:^|,){re.escape(gres)}:([\w.-]+):\d", resources)),
            tuple(one for one in features.split(",") if one != "(null)"),
            not _UNUSABLE.search(state),
            _minutes(limit),
            "|".join(reason),
        )
        for name, within, resources, features, state, limit, *reason in (
            row for row in _query("sinfo", "--all", "--Node", "--format=%N|%P|%G|%f|%T|%l|%E") if len(row) > 6
        )
        if (within.rstrip("*") in wanted if partition else within.endswith("*"))
    ]
