"""Whether a machine fits a job at all. No I/O."""

from msgspec import Struct
from msgspec.structs import replace

from stoker.config.runners import ResolvedRunner
from stoker.gpu.leasing.placement import GpuRequest
from stoker.gpu.model import Gpu
from stoker.protocol.machine_status import MachineStatus
from stoker.protocol.spec import Payload


class Requirements(Struct, frozen=True):
    """All that the choice of a machine depends on. Jobs with equal requirements are placed one after another."""

    request: GpuRequest
    cpu: str = ""
    machine: str = ""
    avoid_machines: tuple[str, ...] = ()
    needs_container_engine: bool = False

    @classmethod
    def from_spec(cls, spec: Payload) -> "Requirements":
        request = spec.gpu_request.kind
        return cls(request, spec.runner.cpu, spec.machine, spec.avoid_machines, spec.needs_container_engine)

    def allows_host(self, name: str) -> bool:
        return self.machine in ("", name)

    def takes_gpus_on(self, status: MachineStatus) -> bool:
        need = self.request.need
        return need.count != 0 and (not need.optional or any(gpu.fits(need) for gpu in status.gpus))


def usable_gpus(request: GpuRequest, status: MachineStatus) -> list[Gpu]:
    barred = status.barred
    return [gpu for gpu in status.gpus if request.accepts(gpu) and gpu.board not in barred]


class WrongCpu(Struct, frozen=True):
    cpu: str

    def describe(self, barred_as: str) -> str:
        return f"it has an {self.cpu} CPU"


class TooFewGpus(Struct, frozen=True):
    status: MachineStatus
    unusable: list[Gpu]
    """GPUs that would fit, but are barred, or have already failed this job."""

    def describe(self, barred_as: str) -> str:
        """`barred_as` says what it means on this machine that a GPU is barred, such as "is quarantined"."""
        causes = []
        for gpu in self.unusable[:3]:
            if gpu.board in self.status.barred:
                causes.append(f"{gpu.id} {barred_as} ({self.status.barred[gpu.board]})")
            else:
                causes.append(f"{gpu.id} has failed this job")
        exceptions = f", but {' and '.join(causes)}" if causes else ""
        return f"it has {self.status.describe()}{exceptions}"


Mismatch = WrongCpu | TooFewGpus


def describe_hardware(runner: ResolvedRunner) -> str:
    cpu = f" and an {runner.cpu} CPU" if runner.cpu else ""
    return runner.os or runner.requirements.describe() + cpu


def find_mismatch(requirements: Requirements, status: MachineStatus) -> Mismatch | None:
    """Return why a machine cannot take the job, however long that waits."""
    request = requirements.request
    if requirements.cpu not in ("", status.cpu):
        return WrongCpu(status.cpu)
    usable = usable_gpus(request, status)
    if not requirements.takes_gpus_on(status) or len(usable) >= (request.need.count or 1):
        return None
    fitting = [gpu for gpu in status.gpus if gpu.fits(request.need) and (not request.gpus or gpu.id in request.gpus)]
    return TooFewGpus(status, [gpu for gpu in fitting if gpu not in usable])


def room_for(requirements: Requirements, status: MachineStatus, slots: int) -> int:
    """Return how many such jobs a host could run at once. `slots` is its limit for jobs without GPUs."""
    request = requirements.request
    if find_mismatch(requirements, status):
        return 0
    if not requirements.takes_gpus_on(status):
        return slots
    if request.exclusive or not request.need.count:
        return 1
    return len(usable_gpus(request, status)) // request.need.count


def fits_after_release(requirements: Requirements, status: MachineStatus) -> bool:
    """Return whether the machine would fit the job if its quarantined GPUs were released."""
    request, barred = requirements.request, status.barred
    request = replace(request, avoid=tuple(board for board in request.avoid if board not in barred))
    released = replace(status, gpu_states=[replace(one, quarantine=None) for one in status.gpu_states])
    return find_mismatch(replace(requirements, request=request), released) is None
