"""A job's limits on CPUs and memory hold in its containers, and a kill there is named."""

from support.engines import SMALL, container

from stoker.containers.job_scope import ContainerScope
from stoker.containers.resource_limits import ContainerLimits, limit_service

HOG = "dd if=/dev/zero of=/dev/null bs=300M count=1"


def test_containers_have_the_jobs_limits_and_a_kill_in_one_is_named(engine_box):
    box, run = engine_box, f"{engine_box.engine.name} run --rm --network none"
    sandbox = "sandbox = false" if box.engine.name == "podman" else ""  # a sandbox cannot read the kernel's log
    box.write(
        "stoker.toml", f"[runners.ubuntu-latest]\n{sandbox}\n[runners.small]\n{sandbox}\ncpus = 1\nmemory_gib = 0.2"
    )
    box.jobs(
        f"""
        inside:
          runs-on: small
          {container(box, options="--memory 8g").strip()}
          steps: [{{run: mark $(nproc); {HOG}}}]
        started:
          runs-on: small
          steps: [{{run: {run} --name big {SMALL} {HOG}}}]
        unlimited:
          steps: [{{run: {run} --name own -m 50m --memory-swap 50m {SMALL} {HOG}}}]
        killed:
          steps: [{{run: "{run} {SMALL} sh -c 'sleep 9 & kill -9 $!; wait $!'"}}]
        """
    )
    reasons = {job["name"]: job["reason"] for job in box.run(status=1).json["runs"][0]["jobs"]}
    assert box.marks == ["1"]
    for job, name in {"inside": "job", "started": "big", "unlimited": "own"}.items():
        assert f"The container {name} ran out of memory" in reasons[job], reasons
    assert reasons["killed"].endswith("exit code 137.")


def test_a_kill_in_a_running_container_is_named_in_a_sandbox_and_only_to_its_own_step(engine_box):
    box, engine = engine_box, engine_box.engine.name
    run = f"{engine} run --network none -m 50m --memory-swap 50m"
    box.jobs(
        f"""
        a:
          steps:
            - run: {run} --detach --name big {SMALL} sleep 600
            - run: {engine} exec big {HOG} || {engine} exec big {HOG} || true
            - run: {engine} stop -t 0 big; mark stopped; await over; exit 3
        neighbour:
          steps: [{{run: await stopped; {run} --rm {SMALL} {HOG} || mark over}}]
        """
    )
    result = box.run(status=1)
    assert "The container big ran out of memory" in result.text
    assert result.json["runs"][0]["jobs"][0]["reason"].endswith("exit code 3.")


def test_a_compose_service_keeps_only_a_lower_limit(tmp_path):
    scope = ContainerScope.new("0" * 32, (), tmp_path)
    ContainerLimits("2-3", 1000).save(tmp_path)
    lower, higher = {"mem_limit": "900"}, {"deploy": {"resources": {"limits": {"memory": "2000"}}}, "cpuset": "0"}
    for service in (lower, higher):
        limit_service(service, scope)
    assert lower == {"mem_limit": "900", "cpuset": "2-3"}
    limits = {"cpuset": "2-3", "mem_limit": "1000", "memswap_limit": "1000"}
    assert higher == limits | {"deploy": {"resources": {"limits": {"memory": "1000"}}}}
