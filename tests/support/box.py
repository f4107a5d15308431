"""A scratch repository, store and machine in which the real command runs.

Steps have three extra commands: `mark WORDS` records a line, `remember PID` names a process that must be gone later,
and `await WORDS` waits until that line has been recorded, by a step or by the test.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from textwrap import dedent, indent
from unittest.mock import patch

from stoker.config import trust
from stoker.errors import StokerError
from stoker.files import read_text
from stoker.sandbox.view import current_view
from stoker.store.store import Store

PATIENCE = int(os.environ.get("STOKER_TESTS_PATIENCE", 90))
STOKER = [sys.executable, "-m", "stoker"]
IN_SANDBOX = current_view() is not None
"""The tests themselves run in a job's sandbox, as under `stoker run`, so their own jobs have other paths."""
_NO_PROCESS = 2**22 + 1
_TRUST_PATCH_LOCK = threading.Lock()
_FOLDER_VARIABLES = ("XDG_CONFIG_HOME", "XDG_STATE_HOME")
_AWAIT = """
for try in $(seq 800); do
    while IFS= read -r line; do [ "$line" != "$*" ] || exit 0; done < {marks}
    if [ $try -lt 10 ]; then sleep 0.02; else sleep 0.1; fi
done
exit 9
"""


def until(condition, what="a condition"):
    """Poll `condition` until it returns a true value, and return that value. Fail after PATIENCE seconds.

    The longer the wait, the rarer the polls, since they take the processor from what is being waited for.
    """
    began = time.monotonic()
    while not (found := condition()):
        waited = time.monotonic() - began
        assert waited < PATIENCE, f"timed out waiting for {what}"
        time.sleep(min(0.02 + waited / 10, 0.15))
    return found


def alive(pid):
    """Return whether a process exists and is not a zombie."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def parent_of(pid):
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split()[1])


def host_pid(pid, namespace, started=""):
    """Return the host's id for a process of a PID namespace. One that has ended gets an id that no process has."""
    if namespace == os.readlink("/proc/self/ns/pid"):
        return int(pid)
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if (folder / "stat").read_text(errors="replace").rpartition(") ")[2].split()[19] == started:
                ids = (folder / "status").read_text(errors="replace").partition("NSpid:")[2].partition("\n")[0].split()
                if ids[-1] == pid and os.readlink(folder / "ns/pid") == namespace:
                    return int(folder.name)
    return _NO_PROCESS


def block(text, depth):
    """Return `text` as a block of YAML, indented by `depth` spaces."""
    return indent(dedent(text).strip("\n").rstrip(), " " * depth) + "\n"


@dataclass
class Result:
    """The exit status and output of a finished command."""

    status: int
    out: str
    err: str

    @property
    def text(self):
        return self.out + self.err

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def jobs(self):
        """The conclusion of each job in the command's JSON output, by the job's name."""
        return {job["name"]: job["conclusion"] for run in self.json["runs"] for job in run["jobs"]}


class Started:
    """A `stoker` command that runs in the background, with its output going to files."""

    def __init__(self, box, args, cwd=None, env=None, **options):
        self.paths = [box.top / f"{kind}-{len(box.started)}" for kind in ("out", "err")]
        args, is_plain = list(map(str, args)), box.preloaded and not options
        with self.paths[0].open("wb") as out, self.paths[1].open("wb") as err:
            options = {"cwd": cwd or box.repo, "env": env or box.env, "stdout": out, "stderr": err} | options
            if is_plain and box.preloaded.can_start([*box.launcher, *STOKER], options["env"]):
                box.provide_store(args, options["env"])
                self.process = box.preloaded.start(args, **options)
            else:
                # In a shared process group, one test's command could make the kernel hang up on another's stopped one.
                options = {"stdin": subprocess.DEVNULL, "start_new_session": True} | options
                self.process = subprocess.Popen([*box.launcher, *STOKER, *args], **options)

    def text(self):
        return "".join(path.read_text(errors="replace") for path in self.paths)

    def close(self):
        self.process.kill()
        self.process.wait()

    def wait_for_output(self, words):
        """Wait until the command has printed `words`."""
        until(lambda: words in self.text(), repr(words))

    def finish(self, status=0, meets_a_bug=False):
        """Wait for the command, check its exit status, and return its Result.

        With `status=None`, any status is accepted. A traceback always fails the test, and so does a report of a bug in
        Stoker, unless `meets_a_bug` is set.
        """
        self.process.wait(PATIENCE)
        result = Result(self.process.returncode, *(path.read_text(errors="replace") for path in self.paths))
        assert "Traceback" not in result.text, result.text[-4000:]
        assert meets_a_bug or "Stoker has a bug" not in result.text, result.text[-4000:]
        assert status is None or result.status == status, result.text[-4000:]
        return result


class Box:
    """The temporary folders and the environment of one test.

    `repo` is the git repository, `store` is STOKER_HOME, `home` is HOME, and `host` is STOKER_SYSROOT, where a test
    puts stand-ins for /dev and /sys. All of them are under `top`.
    """

    def __init__(self, top, preloaded=None):
        self.top = top
        self.preloaded = preloaded
        """Forks the commands that it can (`support/preloaded.py`). With None, each gets a new interpreter."""
        self.repo, self.store, self.home, self.host = (top / name for name in ("repo", "store", "home", "host"))
        self.started = []
        self.empty_store = None
        """A store without runs, of which the first forked command gets a copy. With None, Stoker creates its own."""
        self.trusts = True
        """Whether the repository's stoker.toml is trusted automatically, whatever a test writes there."""
        self.launcher = []
        """A prefix for every `stoker` command, for example to run it in another namespace or as another user."""
        for folder in (self.repo, self.home, self.host, top / "bin"):
            folder.mkdir()
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("GIT_", *_FOLDER_VARIABLES, "STOKER_"))}
        self.env = inherited | {
            "PATH": f"{top / 'bin'}:{os.environ['PATH']}",
            "HOME": str(self.home),
            "PYENV_ROOT": os.environ.get("PYENV_ROOT") or str(Path.home() / ".pyenv"),
            "STOKER_HOME": str(self.store),
            "STOKER_SYSROOT": str(self.host),
            "GIT_CONFIG_NOSYSTEM": "1",
        }
        settings = "[user]\nname = Test\nemail = test@localhost\n[init]\ndefaultBranch = main\n"
        (self.home / ".gitconfig").write_text(f'{settings}[protocol "file"]\nallow = always\n')
        (self.home / ".config/stoker").mkdir(parents=True)
        (self.home / ".config/stoker/stoker.toml").write_text(f'[git]\nhost = "{top / "remotes"}"\n')
        for name in ("mark", "remember"):
            (top / name).touch()
        self.command("mark", f'printf "%s\\n" "$*" >> {top}/mark')
        # A job has process ids of its own, so a process is known by its id there, its namespace and its start time.
        identity = """$pid $(readlink /proc/self/ns/pid) $(sed 's/.*) //' /proc/$pid/stat 2>&- | cut -d' ' -f20)"""
        self.command("remember", f'for pid; do echo "{identity}" >> {top}/remember; done')
        self.command("remember-on-host", f'echo "$1 {os.readlink("/proc/self/ns/pid")}" >> {top}/remember')
        self.command("identify", f'pid=$1; echo "{identity}"')
        self._killer = None
        self._host_pids = {}
        self.command("await", _AWAIT.format(marks=top / "mark"))
        self.git("init", "-q")

    def command(self, name, script):
        """Put a shell script on the box's PATH."""
        (self.top / "bin" / name).write_text(f"#!/bin/sh\n{script}\n")
        (self.top / "bin" / name).chmod(0o755)

    def let_steps_kill(self):
        """Give steps `kill-from-outside SIGNAL PID`. It reaches even their worker, which they cannot signal."""
        os.mkfifo(requests := self.top / "kills")
        self.command("kill-from-outside", f'echo "$1 $(identify $2)" > {requests}')
        self._killer = os.open(requests, os.O_RDWR)

        def serve():
            with open(self._killer) as lines:
                while words := lines.readline().split():
                    os.kill(host_pid(*words[1:]), signal.Signals[f"SIG{words[0]}"])

        threading.Thread(target=serve, daemon=True).start()

    def git(self, *args, folder=None):
        command = ["git", *map(str, args)]
        return subprocess.check_output(command, cwd=folder or self.repo, env=self.env, text=True).strip()

    def write(self, name, text="", folder=None):
        """Write a file in the repository, or in `folder`, and return its path. Text is dedented."""
        path = (folder or self.repo) / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else dedent(text).lstrip("\n").encode())
        if path == self.repo / "stoker.toml":
            self._trust()
        return path

    def _trust(self):
        if self.trusts and (path := self.repo / "stoker.toml").is_file():
            records = self.home / ".local/state/stoker/trusted"
            with (
                _TRUST_PATCH_LOCK,
                patch.object(trust, "_records_folder", lambda: records),
                suppress(StokerError),  # a file that is not text
            ):
                trust.accept(path, read_text(path))

    def commit(self, message="change", folder=None):
        """Commit everything in the working tree, and return the commit's SHA."""
        self.git("add", "-A", folder=folder)
        self.git("commit", "-q", "--allow-empty", "-m", message, folder=folder)
        return self.git("rev-parse", "HEAD", folder=folder)

    def remote(self, name, files):
        """Create the repository OWNER/NAME on the configured git host, and return its folder."""
        folder = self.top / "remotes" / name
        for path, text in files.items():
            self.write(path, text, folder)
        self.git("init", "-q", folder=folder)
        self.commit(folder=folder)
        return folder

    def workflow(self, text, name="w.yml"):
        """Write a whole workflow file."""
        return self.write(f".github/workflows/{name}", text)

    def jobs(self, text, head="on: push", name="w.yml"):
        """Write a workflow with these jobs. A job that names no runner and calls no workflow gets `ubuntu-latest`."""
        entries = []
        for line in block(text, 2).splitlines(keepends=True):
            if line[2:3].strip():
                entries.append([])
            entries[-1].append(line)
        for entry in entries:
            if not any(line.startswith(("    runs-on:", "    uses:")) for line in entry):
                entry.insert(1, "    runs-on: ubuntu-latest\n")
        return self.workflow(f"{block(head, 0)}jobs:\n{''.join(map(''.join, entries))}", name)

    def steps(self, text, job="", **rest):
        """Write a workflow with one job, `a`, that has these steps. `job` holds the job's other keys, as YAML."""
        return self.jobs(f"a:\n{block(job, 2) if job else ''}  steps:\n{block(text, 4)}", **rest)

    def provide_store(self, args, env):
        """Copy `empty_store`, if the box's first command is about to create the same."""
        is_first_use = not self.started and not self.store.exists() and env.get("STOKER_HOME") == str(self.store)
        if self.empty_store and is_first_use and args[:1] in (["run"], ["serve"]):
            shutil.copytree(self.empty_store, self.store)

    def start(self, *args, **options):
        """Start a `stoker` command in the background."""
        self._trust()
        self.started.append(Started(self, args, **options))
        return self.started[-1]

    def stoker(self, *args, status=0, **options):
        """Run a `stoker` command, check its exit status, and return its Result."""
        return self.start(*args, **options).finish(status)

    def run(self, *args, **options):
        """Run `stoker run --json`, check its exit status, and return its Result."""
        return self.stoker("run", "--json", *args, **options)

    @property
    def marks(self):
        """The lines that `mark` has recorded so far, in order."""
        return (self.top / "mark").read_text().splitlines()

    def mark(self, words):
        """Record a line, which releases any step that awaits it."""
        with (self.top / "mark").open("a") as file:
            file.write(f"{words}\n")

    def backdate_jobs(self):
        """Make the store say that its first job took an hour, and every other one a minute."""
        seconds = "iif(id = (SELECT min(id) FROM jobs), 3600, 60)"
        with Store(self.store) as store:
            store.database.execute(f"UPDATE jobs SET started_at = finished_at - {seconds}")

    def clear_marks(self):
        """Erase the recorded lines."""
        (self.top / "mark").write_text("")

    def marked(self, words):
        """Wait until a line has been recorded."""
        until(lambda: words in self.marks, f"the mark {words!r}")

    @property
    def remembered(self):
        """The processes that steps have passed to `remember`, by their ids on the host."""
        lines = (self.top / "remember").read_text().splitlines()
        self._host_pids |= {line: host_pid(*line.split()) for line in lines if line not in self._host_pids}
        return [self._host_pids[line] for line in lines]

    def leftovers(self):
        """Return the remembered processes that are still alive, and the job folders that still exist."""
        return [*filter(alive, self.remembered), *(path for path in self.store.glob("work/*") if path.is_dir())]

    def close(self):
        """Kill every command that the box started."""
        for started in self.started:
            started.close()
        if self._killer:
            os.write(self._killer, b"\n")
            self._killer = None
