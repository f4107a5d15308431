"""The choice among hosts that have all answered."""

from itertools import permutations

from stoker.fleet.placers.host_choice import Candidate, choose
from stoker.gpu.leasing.placement import GpuRequest
from stoker.gpu.leasing.states import GpuState
from stoker.gpu.model import Gpu, GpuRequirements
from stoker.pools.fit import Requirements
from stoker.protocol.machine_status import MachineStatus


def idle_host(size):
    ids = [f"GPU-{size}-{number}" for number in range(size)]
    status = MachineStatus(gpu_states=[GpuState(Gpu(one, "nvidia", "sm90", "H100", one, one), "free") for one in ids])
    return Candidate(f"has {size}", status, 2, set(), [], [], [])


def test_a_job_takes_the_smallest_host_that_has_room():
    requirements = Requirements(GpuRequest(GpuRequirements(2)))
    for hosts in permutations(map(idle_host, (1, 2, 8))):
        assert choose(requirements, hosts, all_answered=True, has_other_pools=False, warnings=()).machine == "has 2"
