"""Reads this machine's status. As a program, it writes one line of JSON for each line of its input."""

import os
import sys
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec.structs import replace

from stoker.config.health import HealthConfig
from stoker.containers.engine import PROGRAMS, find_program
from stoker.errors import MachineError
from stoker.gpu.inventory import cpu_architecture, discover
from stoker.gpu.leasing.shares import machine_size
from stoker.gpu.leasing.states import GpuState
from stoker.gpu.leasing.table import read_gpu_states
from stoker.gpu.model import Gpu
from stoker.processes.reaping import name_process
from stoker.protocol.machine_status import MachineStatus


def read_status() -> MachineStatus:
    inventory = discover()
    try:
        states, queue = read_gpu_states(inventory)
    except MachineError:  # a job that is sent here reports why it cannot have a lease
        states, queue = [GpuState(gpu, "free") for gpu in inventory.gpus], []
    size = machine_size()
    return MachineStatus(
        name=os.uname().nodename,
        cpu=cpu_architecture(),
        cores=size.cores,
        memory=size.memory,
        has_container_engine=any(map(find_program, PROGRAMS)),
        gpu_states=states,
        queue=queue,
        notes=inventory.notes,
    )


def _check_gpus(gpus: list[Gpu], health: HealthConfig, folder: Path) -> dict[str, str]:
    """Run the health check, and return the fault of each physical GPU that has one."""
    from stoker.gpu.health.check import HealthCheck

    folder.mkdir(parents=True, exist_ok=True)
    faults = {}
    for checkup in HealthCheck(gpus, health, folder).wait():
        for finding in checkup.findings:
            if finding.level == "fault":
                faults[checkup.board] = finding.message
    return faults


def read_checked_status(health: HealthConfig, folder: Path) -> MachineStatus:
    status = read_status()
    return replace(status, faults=_check_gpus(status.gpus, health, folder))


if __name__ == "__main__":
    name_process("stoker-status")
    with suppress(ConnectionError):  # the engine was killed before it had read the answer
        for _ in sys.stdin:
            print(msgspec.json.encode(read_status()).decode(), flush=True)
