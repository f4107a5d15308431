"""On a real terminal: live progress, Ctrl-C, and the shell after a failure."""

import os
import select
import subprocess
import termios

import pytest
from support.box import PATIENCE, STOKER, until
from support.hosts import amd_host


class Terminal:
    def __init__(self, box, *args):
        self.fd, self.theirs = os.openpty()
        termios.tcsetwinsize(self.theirs, (30, 120))
        command = ["sh", "-c", 'exec "$@" <>"$0" >&0 2>&0', os.ttyname(self.theirs), *STOKER, *args]
        self.process = subprocess.Popen(command, cwd=box.repo, env=box.env | {"TERM": "xterm"}, start_new_session=True)
        self.screen = b""

    def read(self):
        while select.select([self.fd], [], [], 0)[0]:
            self.screen += os.read(self.fd, 65536)
        return self.screen.decode(errors="replace")

    def shows(self, words):
        until(lambda: words in self.read(), repr(words))

    def type(self, keys):
        os.write(self.fd, keys.encode())

    def finish(self):
        until(lambda: self.read() and self.process.poll() is not None)
        assert "Traceback" not in self.read()
        assert termios.tcgetattr(self.theirs)[3] & termios.ECHO
        assert self.read().rfind("\x1b[?25h") >= self.read().rfind("\x1b[?25l")  # the cursor is back
        return self.process.returncode


@pytest.fixture
def terminal(box):
    opened = []
    yield lambda *args: opened.append(Terminal(box, *args)) or opened[-1]
    for session in opened:
        session.process.kill()
        session.process.wait(PATIENCE)
        os.close(session.fd)
        os.close(session.theirs)


def test_live_progress_and_ctrl_c(box, terminal):
    box.steps(r"""
        - name: '[bold]Compile[/x]'
          run: printf 'latest \033]0;title\007line\n'; sleep 300
        - {if: always(), run: mark cleanup}
    """)
    screen = terminal("run")
    screen.shows("[bold]Compile[/x]")
    screen.shows("latest line")
    screen.type("\x03")
    assert screen.finish() == 130
    assert "Run 1 cancelled" in screen.read()
    assert box.marks == ["cleanup"]


def test_shell_on_failure_holds_the_gpus(box, terminal):
    amd_host(box.host, 2)
    box.steps(
        """
        - {run: touch evidence; exit 1, env: {X: step}}
        - {if: always(), run: mark after}
        """,
        job="runs-on: gpu-1",
    )
    screen = terminal("run", "--shell-on-failure")
    screen.shows("stoker:repo")
    screen.type("sh -c 'mark sleeping; exec sleep 300'\n")
    box.marked("sleeping")
    screen.type("\x03")
    until(lambda: screen.read().count("stoker:repo") > 1)
    screen.type("mark $X $(ls) $ROCR_VISIBLE_DEVICES $(stty size)\n")
    box.marked("step evidence 0 30 120")
    assert [gpu["state"] for gpu in box.stoker("gpus", "--json").json["gpus"]] == ["leased", "free"]
    screen.type("exit\n")
    assert screen.finish() == 1
    assert (box.marks[-1], box.leftovers()) == ("after", [])


def test_shell_on_failure_without_a_terminal(box):
    box.steps("- {run: exit 1, env: {X: step}}")
    with box.write("keys", "mark $X; echo from the shell\n", box.top).open() as keys:
        assert "from the shell" in box.run("--shell-on-failure", stdin=keys, status=1).err
    box.run("--shell-on-failure", status=1)
    assert box.marks == ["step"]
