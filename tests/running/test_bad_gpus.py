"""No job lands on a bad GPU, and none is blamed for one. The machine is a stand-in."""

import pytest
from support import hosts
from support.box import until

STEPS = "- run: mark on $STOKER_GPUS\n- {name: Work, run: 'await go $STOKER_GPUS; exit ${STATUS:-0}'}"


@pytest.fixture(autouse=True)
def host(box):
    hosts.amd_host(box.host, 4)
    box.write("stoker.toml", "[health]\nsample_interval = 0.05")


def states(box):
    return {gpu["id"]: gpu["state"] for gpu in box.stoker("gpus", "--json").json["gpus"]}


def start(box, *flags, job="runs-on: gpu-1"):
    box.steps(STEPS, job)
    run = box.start("run", "--json", *flags)
    box.marked("on renderD128")
    return run


def test_a_fault_in_a_jobs_last_moment_is_not_blamed_on_the_code(box):
    box.write("stoker.toml", "[health]\nsample_interval = 3600")
    hosts.ras(box.host, 0)
    count = hosts.device_file(box.host, 0, "ras/umc_err_count")
    box.steps(f"- run: if [ $STOKER_GPUS = renderD128 ]; then echo 'ue:' 1 > {count}; exit 1; fi", "runs-on: gpu-1")
    assert box.run().jobs == {"a": "success"}


def test_a_job_that_may_have_had_side_effects_is_not_retried(box):
    hosts.ras(box.host, 0)
    run = start(box, "--env", "STATUS=1", job="runs-on: gpu-1\nenvironment: production")
    hosts.ras(box.host, 0, uncorrectable=1)
    run.wait_for_output("is quarantined")
    box.mark("go renderD128")
    assert "the machine's fault" in run.finish(3).text
    assert "on renderD129" not in box.marks


def test_a_job_is_moved_only_once(box):
    run = start(box, "--env", "STATUS=1")
    hosts.vanish(box.host, 0)
    box.marked("on renderD129")
    hosts.vanish(box.host, 1)
    box.mark("go renderD129")
    run.finish(3)
    assert "on renderD130" not in box.marks


def test_a_page_fault_is_attributed_to_the_job(box):
    (box.host / "dev/kmsg").touch()
    run = start(box, "--env", "STATUS=1")
    hosts.kernel_says(box.host, 0, "[gfxhub0] no-retry page fault (src_id:0 ring:0 vmid:3 pasid:32770)")
    run.wait_for_output("page fault")
    box.mark("go renderD128")
    assert run.finish(1).json["runs"][0]["retried"] == []
    assert set(states(box).values()) == {"free"}


def test_a_full_disk_quarantines_no_gpu(box):
    box.write("stoker.toml", "[health]\nmin_free_disk_gib = 1000000")
    box.steps("- run: mark ran", "runs-on: gpu-1")
    assert "this machine failed its check" in box.run(status=3).text
    assert (box.marks, set(states(box).values())) == ([], {"free"})
    identity = box.stoker("show", "--json").json["jobs"][0]["identity"]
    assert identity["kernel"]
    assert [(gpu["board"], gpu["arch"]) for gpu in identity["cards"]] == [("GPU-000000000000a000", "gfx90a")]


def test_gpu_usage_is_summarised_for_each_step(box):
    def steps():
        return box.stoker("show", "--json").json["jobs"][0]["steps"]

    hosts.telemetry(box.host, 0)
    run = start(box)
    until(lambda: len(steps()) == 2)
    hosts.telemetry(box.host, 0, used=3 << 30, busy=100)
    until(lambda: (steps()[1]["gpu_usage"] or {}).get("peak_memory"))
    hosts.telemetry(box.host, 0)
    box.mark("go renderD128")
    summary = run.finish().err.partition("Run 1 passed")[2]
    assert "1 GPU, not fully checked" in summary
    assert "Work peak 3.0 GiB" in " ".join(summary.split())
    assert 0 <= steps()[1]["gpu_usage"]["idle"] < 1
