"""Runs Slurm's commands, and turns their output and errors into types. All of this blocks. None needs accounting."""

import os
import re
import subprocess
import threading
import time
from math import inf

from msgspec import Struct

from stoker.config.inherited_env import filter_variables
from stoker.errors import MachineError

_PASSED_VARIABLES = (
    *"PATH HOME USER LOGNAME SHELL LANG LC_* TZ LD_LIBRARY_PATH CUDA_HOME CUDA_PATH ROCM_PATH HIP_PATH".split(),
    *"SLURM_CONF SLURM_CONF_SERVER SBATCH_ACCOUNT SBATCH_PARTITION SBATCH_QOS SBATCH_RESERVATION".split(),
    "STOKER_SYSROOT",
)
"""The only variables that are passed on, since Slurm stores a job's environment and its administrators can read it."""
_TRANSIENT_ERROR = re.compile(
    "unable to contact|socket timed out|temporarily unavailable|try again|zero bytes were transmitted|standby mode",
    re.I,
)
_SUBMIT_LIMIT_ERROR = re.compile(r"MaxSubmit|GrpSubmit", re.I)
_TIMEOUT = 120
_ENDED = "BOOT_FAIL CANCELLED COMPLETED DEADLINE FAILED NODE_FAIL OUT_OF_MEMORY PREEMPTED REVOKED TIMEOUT".split()
_UNUSABLE_STATE = re.compile(r"down|drain|fail|maint|inval|unk|future|\*")

_query_lock = threading.Lock()
_last_query_at = -inf


class ControllerUnavailableError(MachineError):
    """The controller does not answer. What was asked for may have been done."""


class SubmitLimitError(MachineError):
    """The user has as many jobs in the queue as is allowed."""


class SlurmJob(Struct, frozen=True):
    id: str
    state: str
    node: str
    status: int
    """In the encoding of the `wait` system call."""
    reason: str
    key: str
    """The key of the launch, from the job's comment."""

    @property
    def has_ended(self) -> bool:
        return self.state in _ENDED


class SlurmNode(Struct, frozen=True):
    name: str
    gpu_types: tuple[str, ...]
    features: tuple[str, ...]
    is_usable: bool
    max_minutes: float
    """The time limit of its partition."""
    reason: str
    memory_mib: int = 0
    """Slurm takes this for 1 unless its configuration states the node's memory."""
    state: str = "idle"
    gpus: tuple[str, ...] = ()
    """The gres type of each of its GPUs, which may be empty."""
    allocated_gpus: int = 0


def call(*command: str, script: str = "") -> str:
    try:
        result = subprocess.run(
            command,
            input=script,
            env=filter_variables(os.environ, _PASSED_VARIABLES),
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=_TIMEOUT,
            start_new_session=True,
        )
    except FileNotFoundError:
        hint = "run Stoker on a machine from which jobs can be submitted"
        raise MachineError(f"there is no '{command[0]}' on PATH", hint) from None
    except subprocess.TimeoutExpired:
        raise ControllerUnavailableError(f"{command[0]} gave no answer within {_TIMEOUT} s") from None
    if result.returncode:
        lines = [re.sub(r"^\w+: (error|fatal): ", "", line) for line in result.stderr.splitlines() if line.strip()]
        errors = "; ".join(dict.fromkeys(lines))[:400]
        message = f"{command[0]} failed: {errors}"
        if _SUBMIT_LIMIT_ERROR.search(errors):
            raise SubmitLimitError(message)
        if _TRANSIENT_ERROR.search(errors):
            raise ControllerUnavailableError(message)
        raise MachineError(message)
    return result.stdout


def _query(*command: str) -> list[list[str]]:
    """Return the rows that a command prints. However many pools and jobs there are, at most one runs each second."""
    global _last_query_at
    with _query_lock:
        time.sleep(max(0, _last_query_at + 1 - time.monotonic()))
        try:
            return [line.split("|") for line in call(*command, "--noheader").splitlines()]
        finally:
            _last_query_at = time.monotonic()


def _wait_status(printed: str) -> int:
    """Slurm 23.02 and later print an exit code as STATUS:SIGNAL, and earlier versions as `wait` gives it."""
    if match := re.fullmatch(r"(\d+):(\d+)", printed):
        return int(match[1]) << 8 | int(match[2])
    return int(printed) if printed.isdecimal() else 0


def list_jobs() -> list[SlurmJob]:
    """Return the user's jobs. One that has ended is listed for as long as Slurm's MinJobAge says."""
    columns = "--Format=JobID:|,State:|,NodeList:|,exit_code:|,Reason:|,Comment:"
    rows = (row for row in _query("squeue", "--me", "--all", "--states=all", columns) if len(row) > 5)
    return [
        SlurmJob(number, state, node, _wait_status(status), reason, comment.partition(" ")[0])
        for number, state, node, status, reason, comment, *_ in rows
    ]


def _parse_minutes(limit: str) -> float:
    """Parse a time limit of the form `[DAYS-][HOURS:]MINUTES:SECONDS`."""
    if not (match := re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):\d+", limit)):
        return inf
    days, hours, minutes = (int(part or 0) for part in match.groups())
    return (days * 24 + hours) * 60 + minutes


def _gpus_in(resources: str, gres: str) -> tuple[str, ...]:
    """Return the type of each GPU in a list such as `gpu:h100:2(S:0-1),gpu:1`, where `(null)` stands for no type."""
    found = re.findall(rf"(?:^|,){re.escape(gres)}:(?:([\w.-]+):|\(null\):)?(\d+)", resources)
    return tuple(gpu_type for gpu_type, count in found for _ in range(int(count)))


def list_nodes(partition: str, gres: str) -> list[SlurmNode]:
    """Return the nodes of these comma-separated partitions, or of the default one."""
    nodes = []
    columns = "--Format=NodeList:|,Partition:|,Gres:|,GresUsed:|,Features:|,StateLong:|,Time:|,Memory:|,Reason:"
    for row in _query("sinfo", "--all", "--Node", columns):
        if len(row) <= 8:
            continue
        name, its_partition, resources, used, features, state, limit, memory, *reason = row
        is_wanted = its_partition.rstrip("*") in partition.split(",") if partition else its_partition.endswith("*")
        if is_wanted:
            node = SlurmNode(
                name,
                tuple(dict.fromkeys(filter(None, _gpus_in(resources, gres)))),
                tuple(feature for feature in features.split(",") if feature != "(null)"),
                not _UNUSABLE_STATE.search(state),
                _parse_minutes(limit),
                "|".join(reason),
                int(memory) if memory.isdecimal() else 0,
                state,
                _gpus_in(resources, gres),
                len(_gpus_in(used, gres)),
            )
            nodes.append(node)
    return nodes
