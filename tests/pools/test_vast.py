"""Rented machines. The service is a stand-in; the sshds, the watchdog and Stoker's installation are real."""

import json
import signal
import subprocess
from pathlib import Path

import pytest
from support.box import until
from support.hosts import vanish
from support.pools import PoolUnderTest
from support.vast import KEY, Instance

SDK = next(iter(sorted((Path(__file__).parents[2] / ".tools").glob("vastai-*/bin/python"))), None)
NVIDIA = {"gpu_arch": "nvidia", "gpu_name": "RTX 4090", "compute_cap": 890, "cuda_max_good": 12.8}
WITH_THE_SDK = """
import json, sys
from vastai import VastAI
from vastai.api.query import offers_fields

vast = VastAI(api_key=sys.argv[2], server_url=sys.argv[1], retry=1)
offer = vast.search_offers("gpu_name=RTX_4090 num_gpus=1 reliability>0.9", order="dph_total")[0]
made = vast.create_instance(offer["id"], image="ubuntu", label="sdk", ssh=True, direct=True)["new_contract"]
assert vast.attach_ssh(made, "ssh-ed25519 AAAA")["success"]
listed, shown = vast.show_instances(), vast.show_instance(made)
assert vast.destroy_instance(made)["success"]
print(json.dumps([offer["id"], len(listed), shown, vast.show_instance(made), list(offers_fields)]))
"""


def rentals(box, *flags, **options):
    return box.stoker("rentals", "--json", *flags, **options).json


def strangers(vast, count):
    """Other people's instances on the same account, of which one has a label like ours."""
    for number in range(count):
        label = "stoker-" + "0" * 24 if number == 0 else None
        vast.instances.append(Instance(number + 1, {"dph_total": 0}, {"label": label}, vast.now()))


def test_a_job_runs_in_its_image_on_the_cheapest_machine_that_suits_and_its_cost_is_reported(box, vast):
    vast.offer(0.1, reliability=0.5)
    vast.offer(0.1, **NVIDIA)
    vast.offer(0.1, inet_down_cost=1)
    for _ in range(70):
        vast.offer(0.2, gpu_name="RX 7900 XTX")
    vast.offer(0.3, taken=True)
    vast.offer(0.5)
    chosen = vast.offer(0.36, proxy_only=True)
    strangers(vast, 30)
    vast.configure(setup="echo prepared > ~/note")
    box.steps(
        f"""
        - run: mark $IMAGE $FLAVOUR $RUNNER_NAME $STOKER_GPUS [$CONTAINER_API_KEY] $(cat $STOKER_SYSROOT/../home/note)
        - run: echo "${{{{ secrets.RENTING }}}}" > {box.top}/secret; env > {box.top}/variables
        """,
        """
        runs-on: mi210
        strategy: {matrix: {rocm: [6]}}
        container: {image: 'rocm/dev:${{ matrix.rocm }}', env: {FLAVOUR: plain}, options: --ipc=host}
        """,
    )
    result = box.run("--on", "lab", "--secret", f"RENTING={KEY}")
    assert box.marks == [f"rocm/dev:6 plain vast-{chosen['machine_id']} renderD128 [] prepared"]
    (ours,) = vast.instances[30:]
    assert (ours.destroyed_by, len(vast.live)) == ("account", 30)
    assert KEY not in (box.top / "secret").read_text() + (box.top / "variables").read_text() + str(vast.bodies)
    assert "Cost of a (6): $0.000" in result.err.partition("Run 1 passed")[2]
    assert "these do not apply: options" in result.err
    (rental,) = rentals(box)["rentals"]
    assert (rental["state"], rental["price"], rental["job"]) == ("destroyed", 0.36, "a (6)")
    assert vast.bill <= rental["cost"] + 1e-6 < vast.bill + 0.36 * 5 / 3600
    assert "lab: $0.000" in box.stoker("rentals").out
    assert list(box.store.glob("rentals/stoker-*")) == []


def test_bad_machines_are_given_back_before_the_job_sees_them_and_are_remembered(box, vast):
    vast.offer(0.1, ends_as="exited")
    vast.offer(0.2, gpus=0)
    vast.offer(0.3, env={"BROKEN": "1"})
    vast.offer(0.4, charges=0.9)
    vast.offer(0.5)
    vast.configure("""[health]\ncommand = '[ -z "$BROKEN" ]'""", tries=5)
    box.steps("- run: mark $RUNNER_NAME", "runs-on: gpu")
    assert "and 4 rentals before it" in box.run().err
    reasons = [entry["reason"] for entry in rentals(box)["avoided"]]
    for reason, words in zip(reasons, ["exited", "no GPU", "renderD128 failed its check", "price rose"], strict=True):
        assert words in reason
    box.run()
    assert (box.marks, len(vast.instances), vast.most_at_once, vast.live) == (["vast-5"] * 2, 6, 1, [])
    assert len(rentals(box, "--forgive", "vast-1")["avoided"]) == 3


def test_no_job_goes_to_a_rental_without_its_watchdog(box, vast):
    vast.offer(skips_onstart=True)
    vast.offer(0.5)
    vast.configure(boot_timeout=2, tries=1, interval=0.1)
    box.steps("- run: mark ran", "runs-on: gpu")
    assert "1 rental failed; of the last, vast-1: it was not ready" in box.run(status=3).err
    assert (box.marks, len(vast.instances), vast.live) == ([], 1, [])


def test_an_image_gets_python_if_it_can_and_is_not_tried_on_other_machines_if_not(box, vast):
    vast.offer()
    vast.offer()
    vast.configure(python="~/python")
    box.steps("- run: mark ran", "runs-on: gpu")
    box.command("apt-get", "exit 100")
    assert "cannot set up rocm/dev-ubuntu" in box.run(status=3).err
    assert (len(vast.instances), rentals(box)["avoided"]) == (1, [])
    box.command("apt-get", 'case "$*" in *python3) ln -s "$(command -v python3)" ~/python; esac')
    box.run()
    assert (box.marks, vast.live) == (["ran"], [])


def test_what_cannot_be_rented_says_why(box, vast):
    vast.offer(1.5)
    vast.offer(**NVIDIA)
    box.jobs("""
        dear:
          runs-on: mi210
          steps: [{run: mark ran}]
        old-driver:
          runs-on: rtx4090
          container: nvidia/cuda:13.0.0-devel-ubuntu24.04
          steps: [{run: mark ran}]
        services:
          services: {db: {image: postgres}}
          steps: [{run: mark ran}]
        script:
          steps: [{run: 'make && docker run --gpus all x'}]
    """)
    reasons = {job["name"]: job["reason"] for job in box.run("--on", "lab", status=3).json["runs"][0]["jobs"]}
    assert "no offer of 1 AMD gfx90a GPU with at most $1.00 an hour" in reasons["dear"]
    assert "CUDA 13" in reasons["old-driver"]
    assert "needs Docker for its services" in reasons["services"]
    assert "needs Docker for 'docker run' in line" in reasons["script"]
    assert "check the key in VAST_API_KEY" in box.run("--on", "lab", status=3, env=box.env | {"VAST_API_KEY": "x"}).err
    assert "VAST_API_KEY is not set" in box.run("--on", "lab", status=3, env=box.env | {"VAST_API_KEY": ""}).err
    box.write("stoker.toml", '[pools.lab]\nkind = "vast"')
    refusal = box.run("--on", "lab", status=2).err
    assert "lacks 'max_price'" in refusal
    assert "lacks 'budget'" in refusal
    assert vast.instances == []


def test_a_job_that_needs_docker_gets_a_vm(box, vast):
    vast.offer(0.1)
    vast.offer(0.2, vms_enabled=True)
    vast.configure(vms=True)
    box.steps("- run: mark $RUNNER_NAME $IMAGE || docker run x", "runs-on: gpu")
    box.run()
    assert box.marks == ["vast-2 docker.io/vastai/kvm:ubuntu_terminal"]


def test_the_budget_is_shared_between_processes_shortens_a_job_and_at_last_refuses(box, vast):
    vast.offer(1)
    vast.offer(1)
    vast.configure(budget=1)
    box.steps("- run: mark began; await go", "runs-on: gpu")
    first = box.start("run")
    box.marked("began")
    second = box.start("run")
    second.wait_for_output("that other rentals have set aside")
    (budget,) = rentals(box, "--sweep")["budgets"]
    assert budget["spent"] + budget["reserved"] == pytest.approx(1, abs=1e-5)
    box.mark("go")
    assert "The budget allows this job 39m00s at most" in first.finish().out
    second.finish()
    assert (len(vast.instances), vast.most_at_once) == (2, 1)
    vast.configure(budget=0.5)
    assert "is left of the budget of $0.50" in box.run(status=3).err
    assert len(vast.instances) == 2


def test_a_matrix_keeps_to_the_number_of_rentals_and_an_interrupt_ends_them_all(box, vast):
    for _ in range(4):
        vast.offer(ends_as="loading")
    vast.configure(max_rentals=2)
    box.steps("- run: mark ran", "runs-on: gpu\nstrategy: {matrix: {n: [1, 2, 3, 4]}}")
    run = box.start("run")
    run.wait_for_output("one of the pool's 2 rentals to end")
    run.process.send_signal(signal.SIGINT)
    run.finish(130)
    assert ([instance.offer["id"] for instance in vast.instances], vast.live) == ([101, 102], [])


def test_a_job_whose_rental_vanishes_starts_over_elsewhere(box, vast):
    vast.offer(0.1)
    vast.offer(0.2)
    box.steps("- run: mark $RUNNER_NAME; [ $RUNNER_NAME = vast-2 ] || await never", "runs-on: gpu")
    run = box.start("run")
    box.marked("vast-1")
    vast.destroy({}, vast.live[0].id)
    assert "its rental of vast-1 ended while it was running" in run.finish().out
    assert (box.marks, vast.live) == (["vast-1", "vast-2"], [])


def orphan_one_of_two_rentals(box, vast):
    """Start two runs whose machines never boot, on an account that has two other instances, and kill the first."""
    vast.offer(ends_as="loading")
    vast.offer(ends_as="loading")
    strangers(vast, 2)
    box.steps("- run: mark ran", "runs-on: gpu")
    runs = []
    for _ in range(2):
        runs.append(box.start("run"))
        runs[-1].wait_for_output("to start: 1 x")
    runs[0].process.kill()
    runs[0].process.wait()


def test_the_clean_up_destroys_our_orphans_and_nothing_else(box, vast):
    vast.configure(interval=1)  # the surviving run then leaves the orphan alone for a minute
    orphan_one_of_two_rentals(box, vast)
    assert "no Stoker process manages 1 rental" in box.stoker("rentals").err
    assert [entry["state"] for entry in rentals(box, "--sweep")["rentals"]] == ["destroyed", "starting"]
    assert [instance.id for instance in vast.live] == [1, 2, 9003]


def test_a_live_run_destroys_the_orphan_of_another_without_being_asked(box, vast):
    orphan_one_of_two_rentals(box, vast)
    until(lambda: rentals(box)["rentals"][0]["state"] == "destroyed", "the end of the orphan")
    assert [instance.id for instance in vast.live] == [1, 2, 9003]


@pytest.mark.parametrize("has_backup", [False, True])
def test_a_live_rental_is_not_forgotten_when_the_database_is_lost(box, vast, has_backup):
    vast.offer(ends_as="loading")
    box.steps("- run: mark ran", "runs-on: gpu")
    box.stoker("runs")
    box.stoker("backup", box.top / "copy.zip")
    run = box.start("run")
    run.wait_for_output("to start: 1 x")
    run.process.kill()
    run.process.wait()
    (box.store / "stoker.db").unlink()
    if has_backup:
        box.stoker("restore", box.top / "copy.zip")
    assert [entry["state"] for entry in rentals(box, "--sweep")["rentals"]] == ["destroyed"]
    assert vast.live == []


def test_a_gpu_that_fails_under_a_served_job_gets_its_machine_avoided(box, vast):
    vast.offer(0.1)
    vast.offer(0.2)
    box.steps("- run: mark $RUNNER_NAME; [ $RUNNER_NAME = vast-2 ] || await never", "runs-on: gpu")
    with PoolUnderTest(box, vast.table + "[health]\nsample_interval = 0.05", list).server() as server:
        (run,) = server.push()
        box.marked("vast-1")
        vanish(vast.live[0].sshd.host, 0)
        assert server.wait(run)["conclusion"] == "success"
    assert [entry["machine"] for entry in rentals(box)["avoided"]] == ["vast-1"]


@pytest.mark.skipif(not SDK, reason="Vast.ai's SDK is missing: run .ci/setup/vast.sh")
def test_the_official_sdk_accepts_the_stand_in_and_says_what_we_say(box, vast):
    vast.offer(0.5, **NVIDIA)
    vast.offer(0.4, **NVIDIA)
    vast.offer(0.1)
    strangers(vast, 30)
    done = subprocess.run([SDK, "-I", "-c", WITH_THE_SDK, vast.url, KEY], env=box.env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    offer, listed, shown, afterwards, known_fields = json.loads(done.stdout)
    assert (offer, listed, shown["label"], shown["actual_status"], afterwards) == (102, 31, "sdk", "running", None)

    def said():
        bodies = {kind: json.loads(raw) for (kind, _), raw in zip(vast.calls, vast.bodies, strict=True) if raw}
        vast.calls.clear()
        vast.bodies.clear()
        return bodies

    theirs = said()
    vast.configure(vendor="nvidia", min_gpu_memory_gb=16)
    box.steps("- run: mark ran")
    box.run()
    ours = said()
    assert ours["search"].keys() <= {*theirs["search"], *known_fields, "limit"}
    for kind in ("create", "attach", "destroy"):
        assert ours[kind].keys() <= theirs[kind].keys()
    for kind, key in [("search", "type"), ("search", "order"), ("create", "runtype"), ("create", "client_id")]:
        assert ours[kind][key] == theirs[kind][key]
