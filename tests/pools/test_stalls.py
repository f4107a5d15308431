"""Each layer of Stoker and each outside program stops or hangs in turn, while a job with a time limit runs.

That job ends within its limit and the grace period, its GPU is leased again only once its processes are gone, and the
job beside it goes on. All of that is checked before the stall ends.
"""

import ctypes
import fcntl
import os
import pty
import shutil
import signal
import socket
import subprocess
import sys
import termios
import time
from collections.abc import Callable
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import pytest
from support.box import alive, host_pid, parent_of, until
from support.engines import SMALL

from stoker.supervisor import watchdog

LIMIT = 9
GRACE = 5
SLACK = 20
"""Extra seconds for a busy machine. 0.1.0 held the GPUs forever, or for the five minutes allowed to clean-up steps."""
PTRACE_DETACH, PTRACE_SEIZE, PTRACE_INTERRUPT = 17, 0x4206, 0x4207
ALL_CHILDREN = 0x40000000

JOBS = """
victim:
  runs-on: gpu
  timeout-minutes: {minutes}
  steps:
    - run: |
        setsid sh -c 'trap "" INT TERM; exec sleep 300' >/dev/null 2>&1 & remember $!
        {setup}
        mark worker $(identify $PPID)
    - run: await stalled; seq 300000; mark printed
    - {last}
neighbour:
  runs-on: gpu
  steps:
    - run: mark neighbour; await stalled; seq 300000; mark went on
"""
SLEEPS = """run: trap "" INT TERM; remember $$; sleep 300"""
STARTS_A_CONTAINER = f"remember-on-host $(docker inspect -f '{{{{.State.Pid}}}}' $(docker run -d {SMALL} sleep 300))"
SUCCESSOR = """
for pid; do grep -qs '^State:.[^Z]' /proc/$pid/status && mark too early; done; mark successor
"""


@contextmanager
def stopped(*pids):
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        for pid in pids:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGCONT)


@contextmanager
def hung(pid):
    """Hold a process as a debugger does, so that SIGCONT does nothing."""
    ptrace = ctypes.CDLL(None).ptrace
    if ptrace(PTRACE_SEIZE, pid, None, None):
        pytest.skip("this user may not trace processes")
    ptrace(PTRACE_INTERRUPT, pid, None, None)
    os.waitpid(pid, ALL_CHILDREN)
    try:
        yield
    finally:
        if ptrace(PTRACE_DETACH, pid, None, None):
            os.waitpid(pid, ALL_CHILDREN)  # it was killed, and its parent is notified only after its debugger


def children(pid):
    return [int(child) for path in Path(f"/proc/{pid}/task").glob("*/children") for child in path.read_text().split()]


def find_by_name(name, pids):
    return next(pid for pid in pids if Path(f"/proc/{pid}/comm").read_text().strip() == name)


class Scene:
    """The two jobs, running, and the processes around the victim."""

    def __init__(self, box, request):
        self.box, self.request = box, request
        self.command = self.sysroot = self.terminal = None

    @property
    def worker(self):
        return host_pid(*next(mark for mark in self.box.marks if mark.startswith("worker")).split()[1:])

    @property
    def supervisor(self):
        return parent_of(self.worker)

    @property
    def supervisor_parent(self):
        """The fork server under `run`, and otherwise the agent."""
        return parent_of(self.supervisor)

    @property
    def engine(self):
        return self.command.process.pid

    @contextmanager
    def unread_output(self):
        yield
        self.command.process.stdout.read()

    @contextmanager
    def frozen_terminal(self):
        termios.tcflow(self.terminal[1], termios.TCOOFF)
        yield
        termios.tcflow(self.terminal[1], termios.TCOON)
        os.close(self.terminal[1])
        with suppress(OSError):
            while os.read(self.terminal[0], 65536):
                pass

    @contextmanager
    def killed_dockerd(self):
        self.box.engine.end_daemon(signal.SIGKILL)
        yield

    @contextmanager
    def silent_git_host(self):
        with socket.create_server(("127.0.0.1", self.git_port)):
            yield

    @contextmanager
    def locked_store(self):
        with subprocess.Popen(
            [sys.executable, "-c", LOCKS, self.box.store / "stoker.db"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        ) as holder:
            holder.stdout.readline()
            yield

    @property
    def slurmctld(self):
        return int((self.request.getfixturevalue("cluster").folder / "slurmctld.pid").read_text())


LOCKS = """
import sqlite3, sys
(database := sqlite3.connect(sys.argv[1], timeout=60)).execute("BEGIN IMMEDIATE")
print(flush=True)
sys.stdin.read()
"""


@dataclass
class Stall:
    """One way to stall a component, and how to run the jobs for it."""

    begin: Callable
    """Given the Scene, it returns the context in which the stall lasts."""
    under: str = "run"
    pool: str = "local"
    setup: str = ""
    last: str = SLEEPS
    is_lost: bool = False
    """The kernel kills the process that hangs, so the job ends as one that was lost."""


def in_container(begin):
    return Stall(begin, setup=STARTS_A_CONTAINER, last="run: docker exec $(docker ps -q) true; sleep 300")


STALLS = {
    "worker stopped": Stall(lambda scene: stopped(scene.worker)),
    "worker hung": Stall(lambda scene: hung(scene.worker)),
    "supervisor stopped": Stall(lambda scene: stopped(scene.supervisor)),
    "supervisor hung": Stall(lambda scene: hung(scene.supervisor), is_lost=True),
    "GPU watcher stopped": Stall(lambda scene: stopped(find_by_name("stoker-probe", children(scene.supervisor)))),
    "fork server hung": Stall(lambda scene: hung(scene.supervisor_parent)),
    "engine stopped": Stall(lambda scene: stopped(scene.engine)),
    "all stopped": Stall(lambda scene: stopped(scene.engine, scene.supervisor_parent, scene.supervisor, scene.worker)),
    "reader stopped": Stall(Scene.unread_output, under="pipe"),
    "terminal stopped": Stall(Scene.frozen_terminal, under="terminal"),
    "service stopped": Stall(lambda scene: stopped(scene.engine), under="serve"),
    "agent stopped": Stall(lambda scene: stopped(scene.supervisor_parent), under="serve"),
    "agent hung": Stall(lambda scene: hung(scene.supervisor_parent), under="serve", is_lost=True),
    "store locked": Stall(Scene.locked_store, under="serve"),
    "dockerd stopped": in_container(lambda scene: stopped(scene.box.engine.daemon)),
    "dockerd killed": Stall(Scene.killed_dockerd, setup=STARTS_A_CONTAINER),
    "git host silent": Stall(Scene.silent_git_host, last="{uses: actions/checkout@v4, with: {repository: far/away}}"),
    "ssh stopped": Stall(lambda scene: stopped(find_by_name("ssh", children(scene.engine))), pool="ssh"),
    "worker stopped over ssh": Stall(lambda scene: stopped(scene.worker), pool="ssh"),
    "slurmctld stopped": Stall(lambda scene: stopped(scene.slurmctld), pool="slurm"),
}


def start(scene, stall, stack):
    """Start the two jobs as `stall` asks. Return a function that waits for them and returns their records."""
    box, request = scene.box, scene.request
    pool = request.getfixturevalue(f"{stall.pool}_pool")
    scene.sysroot = box.host
    entry = "cancel_grace = 0.5\nretry_lost = false\n"
    if stall.pool == "ssh":
        scene.sysroot = request.getfixturevalue("lab").hosts["a"].host
    elif stall.pool == "slurm":
        scene.sysroot, entry = request.getfixturevalue("cluster").root("halo"), f'{entry}sbatch = ["--nodelist=halo"]\n'
    with socket.create_server(("127.0.0.1", 0)) as free:
        scene.git_port = free.getsockname()[1]
    tables = pool.tables(None).replace("[runners.gpu]\n", f"[runners.gpu]\n{entry}")
    if stall.under == "serve":
        server = pool.server()
        server.file.write_text(server.file.read_text().replace(pool.tables(None), tables))
        stack.enter_context(server).push()
        scene.command = server.started
        return lambda: server.wait(1)["jobs"]
    box.write("stoker.toml", f'{tables}[repos."far/away"]\nurl = "git://127.0.0.1:{scene.git_port}/x"\n')
    streams = {"stdout": subprocess.PIPE} if stall.under == "pipe" else {}
    if stall.under == "terminal":
        scene.terminal = pty.openpty()
        stack.callback(os.close, scene.terminal[0])
        streams = {"stdout": scene.terminal[1], "env": box.env | {"TERM": "xterm"}}
        streams["preexec_fn"] = lambda: fcntl.ioctl(1, termios.TIOCSCTTY, 0)
    scene.command = box.start("run", **streams)
    return lambda: scene.command.finish(None) and box.stoker("show", "--json").json["jobs"]


@pytest.mark.parametrize("name", STALLS)
def test_a_job_ends_in_time_and_others_go_on(box, request, name):
    stall, scene = STALLS[name], Scene(box, request)
    limit = LIMIT * 2 if stall.setup else LIMIT
    if stall.setup:
        request.getfixturevalue("spare_docker").attach(box)
    box.jobs(JOBS.format(minutes=limit / 60, setup=stall.setup, last=stall.last))
    with ExitStack() as stack:
        outcome = start(scene, stall, stack)
        box.marked("neighbour")
        until(lambda: any(mark.startswith("worker") for mark in box.marks), "the victim")
        deadline = time.monotonic() + limit + GRACE + SLACK + (watchdog.MARGIN if stall.is_lost else 0)
        with stall.begin(scene):
            assert all(map(alive, box.remembered))
            box.mark("stalled")
            box.marked("went on")
            elsewhere = box.env | {"STOKER_SYSROOT": str(scene.sysroot), "STOKER_HOME": str(box.top / "other-store")}
            box.stoker("exec", "--gpus", "2", "sh", "-c", SUCCESSOR, "sh", *box.remembered, env=elsewhere)
            assert time.monotonic() < deadline
            assert "successor" in box.marks and "too early" not in box.marks
            if stall.under in ("pipe", "terminal"):  # only the output waits for its reader
                until(lambda: box.stoker("show", "--json").json["status"] == "completed", "the run to end")
            if stall.is_lost and stall.under == "serve":
                until(lambda: box.stoker("show", "1", "--json").json["status"] == "completed", "the run to end")
        jobs = {job["name"]: job for job in outcome()}
    assert jobs["neighbour"]["conclusion"] == "success"
    assert (jobs["victim"]["timed_out"], jobs["victim"]["machine_fault"]) == (not stall.is_lost, stall.is_lost)


@pytest.mark.parametrize("layer", ["worker", "supervisor", "engine"])
def test_a_cancel_ends_the_job_while_a_layer_is_stopped(box, request, layer):
    scene = Scene(box, request)
    box.jobs(JOBS.format(minutes=60, setup="", last=SLEEPS))
    outcome = start(scene, Stall(None), None)
    until(lambda: any(mark.startswith("worker") for mark in box.marks), "the victim")
    with stopped(getattr(scene, layer)):
        box.stoker("cancel")
        until(lambda: not any(map(alive, box.remembered)), "the job to end")
    assert [job["conclusion"] for job in outcome()] == ["cancelled", "cancelled"]
    assert list(box.store.glob("work/cancel-*")) == []


def test_a_steps_limit_holds_when_the_worker_is_stopped(box):
    box.write("stoker.toml", '[runners."ubuntu-*"]\ncancel_grace = 0.5')
    box.steps("- {timeout-minutes: 0.02, run: 'remember $$; kill-from-outside STOP $PPID; sleep 300'}")
    box.let_steps_kill()
    (job,) = box.run(status=1).json["runs"][0]["jobs"]
    assert ("a step timed out" in job["reason"], job["machine_fault"], box.leftovers()) == (True, False, [])


def test_clean_up_steps_may_outlast_the_grace_period(box):
    box.write("stoker.toml", '[runners."ubuntu-*"]\ncancel_grace = 0.5')
    box.command("git", f'case "$*" in *checkout*) sleep {GRACE + 2};; esac; exec {shutil.which("git")} "$@"')
    box.steps(
        "- run: sleep 300\n- {if: always(), uses: actions/checkout@v4}\n- {if: always(), run: mark cleaned up}",
        "timeout-minutes: 0.02",
    )
    assert box.run(status=1).json["runs"][0]["jobs"][0]["timed_out"]
    assert box.marks == ["cleaned up"]


def test_a_command_whose_reader_has_stopped_still_ends_when_told_to(box):
    box.steps("- run: remember $$; seq 300000; mark printed; sleep 300")
    run = box.start("run", stdout=subprocess.PIPE)
    box.marked("printed")
    run.process.terminate()
    run.finish(130)
    run.process.stdout.close()
    assert box.leftovers() == []
