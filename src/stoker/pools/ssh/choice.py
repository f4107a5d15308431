"""Which host a job goes to. Pure. It is only a forecast: the host's own leases have the last word."""

from collections.abc import Sequence

from msgspec import Struct

from stoker.config.runners import Runner
from stoker.gpu.model import Gpu
from stoker.gpu.placement import GpuRequest, place
from stoker.protocol.machine_status import MachineStatus
from stoker.protocol.spec import Payload


class Wish(Struct, frozen=True):
    """All that the choice depends on. Jobs with equal wishes take their turns one after another."""

    request: GpuRequest
    cpu: str = ""
    machine: str = ""
    avoid_machines: tuple[str, ...] = ()
    needs_engine: bool = False

    @classmethod
    def of(cls, spec: Payload) -> "Wish":
        need, entry = spec.runner.need, spec.runner.entry
        request = GpuRequest(need, entry.exclusive, spec.options.share, spec.gpus, spec.avoid, priority=spec.priority)
        needs_engine = spec.needs_container_engine
        return cls(request, spec.runner.cpu, spec.machine, spec.avoid_machines, needs_engine)

    def takes_gpus(self, survey: MachineStatus) -> bool:
        need = self.request.need
        return need.count != 0 and (not need.optional or any(gpu.fits(need) for gpu in survey.gpus))


class Prospect(Struct):
    """A host, with what this engine has sent there and its survey may not show yet."""

    name: str
    survey: MachineStatus
    free_slots: int
    taken: set[str]
    queued: list[GpuRequest]
    reserved: list[GpuRequest] = []
    """By earlier jobs that wait on this side, so that small jobs cannot starve a large one."""

    def usable(self, request: GpuRequest) -> list[Gpu]:
        return [gpu for gpu in self.survey.gpus if request.accepts(gpu) and gpu.board not in self.survey.barred]

    def gpus_now(self, request: GpuRequest) -> list[Gpu] | None:
        survey = self.survey
        earlier = [one for one in (*survey.queue, *self.queued, *self.reserved) if one.priority >= request.priority]
        return place(request, earlier, survey.gpus, self.taken | survey.leased.keys(), survey.busy, set(survey.barred))

    def obstacle(self, request: GpuRequest) -> str:
        gpus = {gpu.id for gpu in self.usable(request)}
        holders = list(dict.fromkeys(holder for gpu, holder in self.survey.leased.items() if gpu in gpus))
        if holders:
            return f"{self.name} runs {holders[0]}" + f" and {len(holders) - 1} more" * (len(holders) > 1)
        return f"{self.name} is {'used outside Stoker' if gpus & self.survey.busy else 'taken by earlier jobs'}"


class Seat(Struct, frozen=True):
    host: str
    gpus: tuple[str, ...] | None
    """Those that it is expected to get. With None, it joins the host's queue."""


def asked_for(runner: Runner) -> str:
    return runner.os or runner.need.describe() + f" and an {runner.cpu} CPU" * bool(runner.cpu)


def misfit(wish: Wish, host: Prospect) -> str:
    """Why the host cannot take the job, however long that waits."""
    survey, request = host.survey, wish.request
    if wish.cpu not in ("", survey.cpu):
        return f"it has an {survey.cpu} CPU"
    if not wish.takes_gpus(survey) or len(usable := host.usable(request)) >= (request.need.count or 1):
        return ""
    out = [
        f"{gpu.id} is quarantined ({survey.barred[gpu.board]})"
        if gpu.board in survey.barred
        else f"{gpu.id} has failed this job"
        for gpu in survey.gpus
        if gpu not in usable and gpu.fits(request.need) and gpu.id in (request.gpus or [gpu.id])
    ]
    return f"it has {survey.describe()}" + f", but {' and '.join(out[:3])}" * bool(out)


def drawbacks(wish: Wish, host: Prospect) -> tuple[bool, bool, bool]:
    """A job would rather wait for a host without these."""
    lacks_gpus = wish.request.need.optional and not wish.takes_gpus(host.survey)
    return wish.needs_engine and not host.survey.has_engine, host.name in wish.avoid_machines, lacks_gpus


def choose(wish: Wish, hosts: Sequence[Prospect], are_all: bool) -> Seat | str:
    """Among hosts that fit, which `are_all` that may. Or what the job waits for.

    A job that is in one host's queue cannot take another host that comes free. So it waits on this side, unless there
    is no other host, or it would lose its turn to other people's jobs on every one.
    """
    least = min(drawbacks(wish, one) for one in hosts)
    hosts, request = [one for one in hosts if drawbacks(wish, one) == least], wish.request
    if not wish.takes_gpus(hosts[0].survey):
        best = max(hosts, key=lambda one: (one.free_slots, -len(one.survey.gpus)))
        return Seat(best.name, ()) if best.free_slots > 0 else "a slot for jobs without GPUs"
    if ready := [(one, gpus) for one in hosts if (gpus := one.gpus_now(request))]:
        best, gpus = min(ready, key=lambda pair: (-len(pair[1]), len(pair[0].usable(request))))
        return Seat(best.name, tuple(gpu.id for gpu in gpus))
    is_contested = all(len(one.survey.queue) > len(one.queued) for one in hosts)
    if are_all and (len(hosts) == 1 or is_contested) and not any(request in one.queued for one in hosts):
        return Seat(min(hosts, key=lambda one: len(one.survey.queue)).name, None)
    min(hosts, key=lambda one: len(one.taken | one.survey.leased.keys() | one.survey.busy)).reserved.append(request)
    return f"{request.need.describe()}: {'; '.join(one.obstacle(request) for one in hosts[:4])}"
