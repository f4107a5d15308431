"""Who shares a machine's leases: every user, and every container."""

import os
import shutil
import uuid

import pytest
from support.hosts import amd_host
from support.nvidia_hosts import NvidiaHost
from support.users import USER

HOLD = ("sh", "-c", "mark up; await go")


def waits_for_the_holder(box, cause, **options):
    second = box.start("exec", "mark", "second", **options)
    second.wait_for_output(cause)
    box.mark("go")
    second.finish()
    assert box.marks == ["up", "go", "second"]


@pytest.mark.skipif(os.geteuid() != 0, reason="acting as two users needs root")
@pytest.mark.parametrize("root_is_first", [True, False])
def test_root_and_other_users_share_leases_where_run_lock_is_roots(box, root_is_first):
    amd_host(box.host, 1)
    for folder, mode in {"run/lock": 0o755, "dev/shm": 0o1777, "../users-store": 0o777}.items():
        (box.host / folder).mkdir(parents=True)
        (box.host / folder).chmod(mode)
    for path in (box.host / "dev/kfd", box.host / "dev/dri/renderD128", box.top / "mark"):
        path.chmod(0o666)
    reading = ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search", "--securebits=+no_setuid_fixup"]
    user = ["setpriv", f"--reuid={USER}", f"--regid={USER}", "--clear-groups", *reading]
    user += ["env", f"STOKER_HOME={box.top}/users-store/store"]
    box.launcher = [] if root_is_first else user
    first = box.start("exec", "--name", "first", *HOLD)
    box.marked("up")
    box.launcher = user if root_is_first else []
    waits_for_the_holder(box, "leased by 'first'")
    first.finish()


@pytest.mark.skipif(os.geteuid() != 0, reason="making namespaces needs root")
def test_runners_in_separate_containers_do_not_lease_one_gpu_twice(box):
    """Each has its own namespaces and its own files, with the GPU's device file among them."""
    NvidiaHost(box, 1).set(0, uuid=f"GPU-{uuid.uuid4()}")
    other = shutil.copytree(box.host, box.top / "other", symlinks=True)
    for root, device in ((box.host, "/dev/null"), (other, "/dev/zero")):
        (root / "dev/nvidia0").unlink()
        (root / "dev/nvidia0").symlink_to(device)
    box.launcher = "unshare --mount --net --ipc --uts --pid --fork --kill-child --mount-proc".split()
    first = box.start("exec", *HOLD)
    box.marked("up")
    env = box.env | {"STOKER_SYSROOT": str(other), "STOKER_HOME": str(box.top / "other-store")}
    assert box.stoker("gpus", "--json", env=env).json["gpus"][0]["state"] == "leased"
    waits_for_the_holder(box, "another container", env=env)
    first.finish()


def test_a_lease_holds_when_a_job_removes_the_lock_files(box):
    amd_host(box.host, 1)
    first = box.start("exec", *HOLD)
    box.marked("up")
    shutil.rmtree(box.host / "run/lock/stoker")
    waits_for_the_holder(box, "leased")
    first.finish()


def test_mig_instances_do_not_count_as_several_gpus(box):
    host = NvidiaHost(box, 3)
    instances = host.partition(0, 2)

    def leased(*flags):
        return box.stoker("exec", *flags, "printenv", "STOKER_GPUS").out.strip().split(",")

    assert leased("--gpus", 2, "--model", "h100") == leased("--gpus", "all") == host.ids[1:]
    assert leased("--gpus", 2, "--model", "1g.10gb") == instances
    assert [gpu["id"] for gpu in box.stoker("doctor", "--json").json["gpus"] if gpu["seconds"]] == [
        *instances,
        *host.ids[1:],
    ]
    box.steps("- run: mark ran", "runs-on: 3xh100")
    assert "one MIG instance" in box.run(status=3).text
