"""The choice among hosts that have all answered."""

from itertools import permutations

from stoker.fleet.placers.host_choice import Candidate, choose
from stoker.gpu.leasing.placement import GpuRequest
from stoker.gpu.leasing.states import GpuState, MachineState
from stoker.gpu.model import Gpu, GpuRequirements
from stoker.pools.fit import Requirements
from stoker.protocol.machine_status import MachineStatus


def idle_host(size):
    ids = [f"GPU-{size}-{number}" for number in range(size)]
    status = MachineStatus(gpu_states=[GpuState(Gpu(one, "nvidia", "sm90", "H100", one, one), "free") for one in ids])
    return Candidate(f"has {size}", status, 2, MachineState(status.gpus))


def test_a_job_takes_the_smallest_host_that_has_room():
    requirements = Requirements(GpuRequest(GpuRequirements(2)))
    for hosts in permutations(map(idle_host, (1, 2, 8))):
        assert choose(requirements, requirements.request, hosts, now=0).machine == "has 2"


def test_a_large_job_stays_with_the_host_that_was_backfilled_around_it():
    request = GpuRequest(GpuRequirements(8))
    for was_promised in (False, True):
        fuller, emptier = hosts = idle_host(8), idle_host(8)
        for host, leased in ((fuller, 7), (emptier, 2)):
            host.machine = MachineState(host.status.gpus, {gpu.id: None for gpu in host.status.gpus[:leased]})
        fuller.promised = [request] if was_promised else []
        choose(Requirements(request), request, hosts, now=0)
        assert (fuller.reserved, emptier.reserved) == (([request], []) if was_promised else ([], [request]))
