"""Connections that break. Each host is a real sshd in a network namespace, and this side is in another."""

import os
import signal
import time
from contextlib import closing

import pytest
from support.box import alive, until
from support.namespaces import Network, needs_namespaces
from support.pools import numbers

pytestmark = needs_namespaces
FULL = bool(os.environ.get("STOKER_TESTS_FULL"))


@pytest.fixture
def network(lab):
    def host(name, **options):
        address, launcher = network.add(name)
        return lab.add(name, address=address, port=2222, launcher=launcher, **options)

    with closing(Network()) as network:
        lab.box.launcher, network.host = network.hub.launcher, host
        yield network


# In each case but the first, the cut outlasts the connection, and the job is found again over a new one.
@pytest.mark.parametrize(("patience", "seconds"), [(300, 15), (300, 30), (300, 50)] if FULL else [(14, 8)])
def test_a_job_survives_a_cut_with_its_log_whole(lab, network, patience, seconds):
    box, host = lab.box, network.host("a")
    lab.configure(f"patience = {patience}")
    box.steps(f"""
        - run: |
            n=0
            until grep -qx restored {box.top}/mark; do
              seq -f 'line %.0f' $((n + 1)) $((n += 100)); sleep 0.05
              [ $n != 500 ] || mark began
            done
            mark $n; head -c 2000000 /dev/urandom > blob
        - {{uses: actions/upload-artifact@v4, with: {{path: blob}}}}
    """)
    run = lab.start()
    box.marked("began")
    network.cut("a")
    time.sleep(seconds)
    network.restore("a")
    box.mark("restored")
    result = run.finish()
    expected = list(range(1, int(box.marks[-1]) + 1))
    assert box.marks.count("began") == 1
    assert numbers(result.err) == numbers(box.stoker("logs").out) == expected
    assert len(box.stoker("artifacts", "--json").json["artifacts"]) == 1
    assert host.logins >= (1 if seconds == 15 else 2)


def test_a_silent_host_loses_its_job_to_another_and_its_late_result_is_refused(lab, network):
    box, first = lab.box, network.host("first", gpus=1)
    network.host("second", gpus=2)
    lab.configure("patience = 4")
    box.jobs("""
        a:
          runs-on: gpu-1
          outputs: {by: '${{ steps.work.outputs.by }}'}
          steps:
            - {id: work, run: 'mark on $RUNNER_NAME; await end $RUNNER_NAME; echo by=$RUNNER_NAME >> $GITHUB_OUTPUT'}
            - run: mark done $RUNNER_NAME
        b:
          needs: a
          steps: [{run: 'mark by ${{ needs.a.outputs.by }}'}]
    """)
    run = lab.start()
    box.marked("on first")
    network.cut("first")
    box.mark("end first")
    box.marked("done first")
    box.marked("on second")
    network.restore("first")
    box.mark("end second")
    assert "was silent for 4 seconds" in run.finish().text
    assert box.marks[-1] == "by second"
    until(lambda: not first.named("stoker-agent") and not lab.remains(), "the first host to clean up")


def test_a_job_whose_engine_stays_away_is_ended_by_its_host(lab, network):
    box = lab.box
    network.host("a", gpus=1)
    lab.configure("patience = 3")
    box.steps("- run: remember $$; mark began; await never", "runs-on: gpu-1\nenvironment: production")
    run = lab.start()
    box.marked("began")
    network.cut("a")
    assert "it was lost" in run.finish(3).text
    until(lambda: not alive(box.remembered[0]) and not lab.remains(), "the host to clean up")


def test_logins_that_keep_dying_lose_and_double_nothing(lab, network):
    box, host = lab.box, network.host("a")
    lab.configure("patience = 8")
    steps = [
        f"- run: seq -f 'line %.0f' {n * 20000 + 1} {n * 20000 + 20000}; head -c 2M /dev/urandom > blob; mark {n}\n"
        f"- {{uses: actions/upload-artifact@v4, with: {{name: blob-{n}, path: blob}}}}"
        for n in range(4)
    ]
    box.steps("\n".join(steps))
    run = lab.start()
    for n in range(4):
        box.marked(str(n))
        for pid in host.named("stoker-gateway"):
            os.kill(pid, signal.SIGKILL)
    assert numbers(run.finish().err) == list(range(1, 80001))
    assert len(box.stoker("artifacts", "--json").json["artifacts"]) == 4
    assert host.logins > 2


def test_a_sweep_over_three_hosts_names_the_bad_one(lab, network):
    box = lab.box
    for name in ("ash", "birch", "cedar"):
        network.host(name, gpus=1)
    lab.configure("[verdicts]\nquarantine = true")
    # Every other try fails there.
    box.command("kernel-test", "[ $RUNNER_NAME != birch ] || { echo >> n; [ $(($(wc -l < n) % 2)) = 0 ]; }")
    box.steps("- {id: test, run: kernel-test}", "runs-on: gpu-1")
    result = box.stoker("sweep", "--on", "lab", "--job", "a", "--step", "test", "--json", status=1)
    found = result.json
    assert [(place["machine"], place["failures"], place["tries"]) for place in found["places"]] == [
        ("ash", 0, 30),
        ("birch", 15, 30),
        ("cedar", 0, 30),
    ]
    assert [place["machine"] for place in found["bad"]] == ["birch"]
    assert "birch:renderD128 15 of 30" in " ".join(result.err.split())
    states = [box.stoker("host", name, "gpus", "--json").json["gpus"][0]["state"] for name in ("ash", "birch")]
    assert states == ["free", "quarantined"]
