"""Nothing is left behind, however a job or the command ends."""

import os
import signal
import subprocess

import pytest
from support.box import alive, parent_of, until

LEAKS = """
- run: |
    nohup sleep 300 >/dev/null 2>&1 & remember $!
    setsid sh -c 'trap "" INT TERM HUP; remember $$; mark session; exec sleep 300' >/dev/null 2>&1 &
    (env -i /bin/sh -c '/bin/sleep 300 & echo $!' > bare 2>&1 &)
    await session; until [ -s bare ]; do sleep 0.02; done; remember $(cat bare)
    mkdir -p locked/in; touch locked/in/file; chmod 0 locked/in locked; ln -s "$OUTSIDE" link
"""
HANGS = "- run: remember $$ $PPID; mark ready; sleep 300\n- {if: always(), run: mark cleanup}"


@pytest.fixture(autouse=True)
def bystanders(box):
    """Start a process and write a file that belong to the user, and check that both survive the test."""
    precious = box.write("outside/precious", "x", box.top)
    box.env["OUTSIDE"] = str(precious.parent)
    with subprocess.Popen(["sleep", "300"]) as process:
        yield
        survived = process.poll() is None
        process.kill()
    assert survived
    assert precious.exists()


@pytest.mark.parametrize(
    ("last", "job", "status"), [("true", "", 0), ("exit 1", "", 1), ("sleep 300", "timeout-minutes: 0.05", 1)]
)
def test_nothing_is_left_after_a_pass_a_failure_and_a_timeout(box, last, job, status):
    box.steps(f"{LEAKS}- run: '{last}'", job)
    box.run(status=status)
    assert len(box.remembered) == 3
    assert box.leftovers() == []


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_an_interrupt_is_graceful(box, number):
    box.steps(LEAKS + HANGS)
    run = box.start("run", "--json", preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL))
    box.marked("ready")
    run.process.send_signal(number)
    assert run.finish(130).jobs == {"a": "cancelled"}
    assert (box.marks[-1], box.leftovers()) == ("cleanup", [])


def test_an_interrupt_evaluates_each_jobs_condition_again(box):
    box.jobs("""
        plain:
          steps: [{run: mark ready; sleep 300}]
        stubborn:
          if: always()
          steps: [{run: mark up; await after}]
        next:
          needs: plain
          steps: [{run: mark next}]
        after:
          needs: plain
          if: cancelled()
          steps: [{run: mark after}]
    """)
    run = box.start("run", "--json")
    box.marked("ready")
    box.marked("up")
    run.process.send_signal(signal.SIGINT)
    assert run.finish(130).jobs == {
        "plain": "cancelled",
        "stubborn": "success",
        "next": "cancelled",
        "after": "success",
    }


def test_a_second_interrupt_stops_the_clean_up_steps(box):
    stubborn = "- {if: always(), run: 'trap \"\" INT TERM; remember $$; mark stuck; sleep 300'}"
    box.steps(f"{LEAKS}{HANGS}\n{stubborn}\n- {{if: always(), run: mark too-late}}")
    run = box.start("run")
    box.marked("ready")
    run.process.send_signal(signal.SIGINT)
    box.marked("stuck")
    run.process.send_signal(signal.SIGINT)
    run.finish(130)
    assert (box.marks[-1], box.leftovers()) == ("stuck", [])


@pytest.mark.parametrize("whole_group", [False, True])
def test_nothing_is_left_after_the_command_is_killed(box, whole_group):
    box.steps(LEAKS + HANGS)
    run = box.start("run", start_new_session=True)
    box.marked("ready")
    supervisor = parent_of(box.remembered[-1])
    fork_server = parent_of(supervisor)
    kill = os.killpg if whole_group else os.kill
    kill(run.process.pid, signal.SIGKILL)
    until(lambda: not box.leftovers() and not alive(supervisor) and not alive(fork_server), "the clean-up")
    assert box.stoker("runs", "--json").jobs == {"a": "cancelled"}


@pytest.mark.parametrize("victim", ["worker", "supervisor"])
def test_a_lost_job_that_holds_a_secret_is_not_retried(box, victim):
    box.steps(LEAKS + HANGS, job="env: {KEY: '${{ secrets.KEY }}'}")
    run = box.start("run", "--secret", "KEY=abcdef")
    box.marked("ready")
    worker = box.remembered[-1]
    os.kill(worker if victim == "worker" else parent_of(worker), signal.SIGKILL)
    assert "was lost" in run.finish(3).text
    assert (box.marks.count("ready"), box.leftovers()) == (1, [])


def test_a_supervisor_that_takes_further_jobs_hands_nothing_down(box):
    step = "sleep 0.1; mark $(ls /proc/$PPID/fd | wc -l) $(ls ~); touch ~/left"
    box.steps(f"- run: {step}", "strategy: {max-parallel: 1, matrix: {n: [1, 2, 3, 4]}}")
    box.run()
    assert len(box.marks) == 4 and len(set(box.marks)) == 1


def test_a_lost_job_is_retried_once(box):
    box.steps("- run: mark try; sleep 300 & remember $!; kill-from-outside KILL $PPID; wait")
    box.let_steps_kill()
    box.run(status=3)
    assert (box.marks, box.leftovers()) == (["try", "try"], [])
    assert len(box.stoker("show", "--all", "--json").json["jobs"]) == 2


def test_the_next_run_cleans_up_when_everything_was_killed(box):
    box.write("stoker.toml", '[runners."*"]\nsandbox = false')  # in one, nothing outlives the worker
    box.steps(
        "- run: setsid env -i /bin/sleep 300 >/dev/null 2>&1 & remember $!; remember $PPID; mark ready; sleep 300"
    )
    run = box.start("run")
    box.marked("ready")
    leaked, worker = box.remembered
    job_processes = [run.process.pid, parent_of(parent_of(worker)), parent_of(worker), worker]
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for pid in job_processes:
            os.kill(pid, number)
    until(lambda: not any(map(alive, job_processes)))
    assert alive(leaked)
    box.steps("- run: 'true'")
    box.run()
    assert box.leftovers() == []


def test_a_process_that_keeps_the_output_open_lives_for_later_steps(box):
    box.steps("""
        - run: (await later; echo from the server; mark served; sleep 300) & remember $!
        - run: mark later; await served
    """)
    box.run()
    assert box.leftovers() == []


def test_a_closed_output_cancels_the_run(box):
    box.steps("- run: remember $$; yes")
    run = box.start("run", stdout=subprocess.PIPE)
    until(lambda: run.process.stdout.readline() == b"[a] y\n")
    run.process.stdout.close()
    run.finish(130)
    assert box.leftovers() == []
