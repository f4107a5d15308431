"""A remote that stops responding fails the checkout that needs it, and nothing else."""

import os
import random
import shutil
import signal
from contextlib import ExitStack

import pytest
from support.box import until
from support.git_hosts import Network, git_daemon, git_http
from support.sshd import Sshd, needs_sshd

from stoker.git.command import Git
from stoker.git.remote import Remote

CHECKOUT = "- {uses: actions/checkout@v4, with: {repository: acme/lib}}\n"
PROTOCOLS = ["http", "git", pytest.param("ssh", marks=needs_sshd)]


def configure(box, host, stall_timeout=2, more=""):
    box.write(
        ".config/stoker/stoker.toml", f'[git]\nhost = "{host}"\nstall_timeout = {stall_timeout}\n{more}', box.home
    )


@pytest.fixture
def hosted(box):
    """Serve acme/lib, which is 200 kB, over a protocol. Return the network in front of it."""

    def serve(protocol, stall_timeout=2):
        root, path = box.top / "remotes", ""
        box.remote("acme/lib", {"weights": random.Random(1).randbytes(200_000), "name": "lib"})
        if protocol == "ssh":
            sshd = Sshd(box.top / "sshd")
            stack.callback(sshd.stop)
            options = "-F none -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null -o LogLevel=error"
            box.env["GIT_SSH_COMMAND"] = f"ssh {options} -i {sshd.key}"
            port, path = sshd.port, root
        else:
            port = stack.enter_context((git_http if protocol == "http" else git_daemon)(root))
        network = stack.enter_context(Network(port).running())
        configure(box, f"{protocol}://127.0.0.1:{network.port}{path}", stall_timeout)
        return network

    with ExitStack() as stack:
        yield serve


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize("silent_after", [0, 100_000])
def test_silent_remote_fails_the_step_and_is_disconnected(box, hosted, protocol, silent_after):
    network = hosted(protocol)
    network.silent_after = silent_after
    box.steps(CHECKOUT)
    assert "sent nothing for 2 seconds" in box.run(status=1).text
    until(lambda: not network.connections, "git to hang up")


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_slow_fetch_that_makes_progress_is_not_aborted(box, hosted, protocol):
    hosted(protocol, stall_timeout=3).pause = 0.12  # at least 6 seconds in all
    box.steps(f"{CHECKOUT}- run: mark $(cat name)")
    box.run()
    assert box.marks == ["lib"]


def test_slow_ref_listing_is_not_aborted(box, hosted):
    """In the older protocol, git keeps the list in memory until it has all of it."""
    network = hosted("http")
    network.pause = 0.12  # at least 4 seconds for the list
    folder = box.top / "remotes/acme/lib"
    commit = box.git("rev-parse", "HEAD", folder=folder)
    box.write(".git/packed-refs", "".join(f"{commit} refs/pull/{number}/head\n" for number in range(2200)), folder)
    box.git("config", "--global", "protocol.version", "0")
    remote = Remote(Git(box.repo, box.env), f"http://127.0.0.1:{network.port}/acme/lib", stall_timeout=2)
    assert commit in remote.list_refs("HEAD")


def test_aborted_fetch_leaves_no_partial_commit(box, hosted):
    network = hosted("git")
    commit = box.git("rev-parse", "HEAD", folder=box.top / "remotes/acme/lib")
    box.steps(CHECKOUT.replace("acme/lib", f"acme/lib, ref: '{commit}'") + "- run: mark $(cat name)")
    network.silent_after = 150_000
    box.run(status=1)
    network.silent_after = float("inf")
    box.run()
    assert box.marks == ["lib"]


@needs_sshd
def test_the_keep_alives_of_ssh_do_not_count_as_progress(box, hosted):
    hosted("ssh", stall_timeout=3)
    os.mkfifo(box.top / "sshd/home/.gitconfig")  # The host's git hangs as it reads this.
    box.env["GIT_SSH_COMMAND"] += " -o ServerAliveInterval=1"
    box.steps(CHECKOUT)
    assert "sent nothing for 3 seconds" in box.run(status=1).text


@pytest.mark.skipif(not shutil.which("git-lfs"), reason="needs git-lfs")
def test_a_silent_lfs_server_fails_the_step(box, hosted):
    network, folder = hosted("http"), box.top / "remotes/acme/lib"
    box.git("lfs", "install", "--local", folder=folder)
    box.git("lfs", "track", "*.bin", folder=folder)
    box.write("big.bin", bytes(2_000_000), folder)
    box.commit(folder=folder)
    network.silent_after = 1_000_000
    box.steps(CHECKOUT.replace("acme/lib", "acme/lib, lfs: true"))
    assert "sent nothing for 2 seconds" in box.run(status=1).text
    until(lambda: not network.connections, "git to hang up")


def test_an_action_from_a_silent_remote_fails_too(box, hosted):
    hosted("http").silent_after = 0
    box.steps("- uses: acme/lib@main")
    assert "sent nothing for 2 seconds" in box.run(status=1).text


@pytest.mark.parametrize("ending", ["timeout", "interrupt"])
def test_the_fetch_ends_with_its_job(box, hosted, ending):
    network = hosted("http", stall_timeout=3600)
    network.silent_after = 0
    box.steps(CHECKOUT, job="timeout-minutes: 0.05" if ending == "timeout" else "")
    started = box.start("run")
    if ending == "interrupt":
        until(lambda: network.connections, "the fetch")
        started.process.send_signal(signal.SIGINT)
    started.finish(1 if ending == "timeout" else 130)
    until(lambda: not network.connections, "git to hang up")


def test_a_stopped_command_does_not_keep_the_mirror_for_ever(box, hosted):
    network = hosted("git", stall_timeout=3600)
    network.silent_after = 0
    box.steps(CHECKOUT)
    first = box.start("run")
    until(lambda: network.connections, "the fetch")
    os.kill(first.process.pid, signal.SIGSTOP)
    configure(box, f"git://127.0.0.1:{network.port}")
    try:
        assert "another fetch of it has not moved for" in box.run(status=1).text
    finally:
        os.kill(first.process.pid, signal.SIGCONT)
        first.process.send_signal(signal.SIGINT)
        first.finish(130)
