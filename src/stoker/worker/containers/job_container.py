"""The container in which a job's steps run."""

import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from msgspec.structs import replace

from stoker.containers.engine import PATIENCE
from stoker.errors import MachineError, StokerError
from stoker.expressions.values import Value
from stoker.worker import process
from stoker.worker.containers import inner_docker
from stoker.worker.containers.definitions import Definition
from stoker.worker.containers.faults import refusal
from stoker.worker.containers.paths import Paths
from stoker.worker.containers.runtime import Runtime
from stoker.worker.output import StepLog
from stoker.worker.running import RunningStep
from stoker.worker.state import JobState

WORK, TOOLS, HOME, WORKFLOW = "/__w", "/__t", "/github/home", "/github/workflow"

_WHAT = "the job's container"
_SIGNAL_PATIENCE = 5.0
_PROBE = f"""
while read -r key _ id _; do case $key in Uid: | Gid:) echo "$id" ;; esac; done < /proc/self/status
[ -O {WORK} ] && echo owner || echo guest
[ -e {WORKFLOW}/event.json ] && echo shared || echo apart
command -v bash || command -v sh
"""
# The engine makes each exec the leader of a process group, but passes it no signal and does not say which it is.
_ENTER = f"""
echo $$ > "$1"
{inner_docker.ON_PATH}
fail() {{ echo "::error::$2"; exit "$1"; }}
[ -d "$2" ] || fail 1 "cannot enter the working directory $2; is there a checkout step before this one?"
command -v "$3" > /dev/null || fail 127 "cannot start $3; is it installed in the job's container?"
cd "$2" && unset OLDPWD && shift 2 && exec "$@"
"""
# Member by member, since the container's first process collects no zombies, and they would count as alive.
_SIGNAL = """
number=$1 group=$2 status=1
for process in /proc/[0-9]*; do
    read -r line < "$process/stat" || continue
    set -- ${line##*) }
    [ "$3" = "$group" ] && [ "$1" != Z ] && status=0
done
[ $status = 0 ] && kill "-$number" "-$group"
"""


def lease_options(job: JobState) -> list[str]:
    """A job that names no container names no devices either, and expects its runner's GPUs."""
    vendors = {gpu.vendor for gpu in job.gpus}
    options = ["--gpus=all"] * ("nvidia" in vendors) + ["--device=/dev/kfd", "--device=/dev/dri"] * ("amd" in vendors)
    for node in ["/dev/kfd", *(gpu.device for gpu in job.gpus)] if "amd" in vendors else ():
        with suppress(OSError):
            options.append(f"--group-add={os.stat(node).st_gid}")
    # What a host has. The engines' 64 MiB is too little for NCCL and for PyTorch's data loaders.
    shared_memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE") // 2
    return [*dict.fromkeys(options), f"--shm-size={shared_memory}"]


def _kept_options(job: JobState) -> list[str]:
    """At their own paths, to which the links in the job's home lead."""
    folders = {os.path.normpath(Path.home() / os.path.expanduser(name)) for name in job.spec.runner.entry.keep}
    return [f"--volume={folder}:{folder}" for folder in sorted(folders) if os.path.exists(folder)]


class JobContainer:
    _signaller: tuple[str, ...] = ("--user=0",)

    def __init__(self, runtime: Runtime, log: StepLog, definition: Definition, implied: bool) -> None:
        """`implied` is for a runner entry's image, under a job that was written for a host."""
        job, layout = runtime.job, runtime.job.layout
        self._runtime = runtime
        self._job = job
        folders = {layout.work: WORK, layout.tools: TOOLS, layout.home: HOME, job.event_file.parent: WORKFLOW}
        workspace = f"{WORK}/{layout.workspace.relative_to(layout.work)}"
        self.paths = Paths({str(folder): place for folder, place in folders.items()}, workspace)
        self.inside, self.outside = self.paths.inside, self.paths.outside
        self._prepare_folders()
        self.id = self._create(log, definition, implied)
        runtime.start(self.id, _WHAT)
        self.exec_prefix = runtime.engine.command("exec", "--interactive", self.id)
        self.client_env = runtime.engine.environment()
        found = runtime.inspect(self.id)
        self.variables: dict[str, str] = dict(line.partition("=")[::2] for line in found["Config"]["Env"] or ())
        """The container's own, with those of its image."""
        self.defaults: dict[str, str] = {}
        """Weaker than anything that the workflow sets."""
        self.paths.others = {
            mount["Destination"]: mount["Source"] if mount["Type"] == "bind" else None for mount in found["Mounts"]
        }
        self.shell = self._probe()
        """bash, or else sh. Debian's sh would drop variables such as INPUT_FETCH-DEPTH."""
        self.default_shell = os.path.basename(self.shell) if implied else "sh"

    def _prepare_folders(self) -> None:
        layout = self._job.layout
        os.umask(0o022)  # the container's user may be any
        layout.actions.mkdir(exist_ok=True)
        self._job.event_file.chmod(0o644)
        for folder in (layout.work, layout.temp, self._job.event_file.parent):
            folder.chmod(0o755)
        # The checkout is made on the host, and git trusts no repository of another user's.
        if not os.path.lexists(settings := layout.home / ".gitconfig"):
            settings.write_text("[safe]\n\tdirectory = *\n")

    def _create(self, log: StepLog, definition: Definition, implied: bool) -> str:
        runtime, job = self._runtime, self._job
        options = ["--name=job", f"--workdir={self.paths.workspace}"]
        if not definition.values("--network", "--net"):
            options.append(f"--network={runtime.network}")
        options += definition.engine_options()
        guard = inner_docker.InnerDocker(runtime)
        ours = [*self.paths.volumes(), guard.volume, *_kept_options(job), *runtime.socket_options()]
        if implied:  # such a job may well put a path of the host in the middle of a variable
            ours += (f"--volume={job.layout.work}:{job.layout.work}", *lease_options(job))
        options += (option for option in ours if not definition.mounts_at(option.rpartition(":")[2]))
        variables = definition.env | {"HOME": HOME, "STOKER_GPUS": job.gpu_variables["STOKER_GPUS"]}
        operands = [definition.image, "-f", "/dev/null"]
        return runtime.create(log, _WHAT, [*options, "--entrypoint=tail"], variables, operands)

    def _probe(self) -> str:
        done = self.run(["sh", "-c", _PROBE])
        if done.returncode or len(answers := done.stdout.splitlines()) != 5:
            self._check_running()
            raise refusal(f"cannot run 'sh' in {_WHAT}", done.stderr + done.stdout, MachineError)
        user, group, role, files, shell = answers
        if files != "shared":
            hint = "use an engine on the same machine, or mount STOKER_HOME at the same path on both sides"
            raise MachineError(f"{self._runtime.engine.kind} does not see this machine's files", hint)
        if user != "0" and role != "owner":
            self._runtime.ownership.lend_to(f"{user}:{group}")
        return shell

    def _check_running(self) -> None:
        state = self._runtime.inspect(self.id).get("State")
        if not state:
            raise StokerError(f"{_WHAT} is gone", "did a step remove it?")
        if not state["Running"]:
            why = "it ran out of memory" if state["OOMKilled"] else f"its first process ended with {state['ExitCode']}"
            raise StokerError(f"{_WHAT} has stopped: {why}")

    def context_inside(self, context: Mapping[str, Value]) -> dict[str, Value]:
        return {name: self.inside(value) if isinstance(value, str) else value for name, value in context.items()}

    def run(
        self, command: Sequence[str], env: Mapping[str, str] = {}, user: str = ""
    ) -> "subprocess.CompletedProcess[str]":
        """Quietly, and with nothing translated."""
        with self._runtime.passing(env) as (options, client_env):
            engine = replace(self._runtime.engine, variables={**self._runtime.engine.variables, **client_env})
            return engine.run("exec", *options, *[f"--user={user}"] * bool(user), "--workdir=/", self.id, *command)

    def copy_out(self, path: str, folder: Path) -> bool:
        """Into the folder, under the last part of the path. Says whether there was anything to copy."""
        if self.run(["sh", "-c", '[ -e "$0" ]', path]).returncode:
            return False
        name = os.path.basename(path.rstrip("/"))
        follow = ["--follow-link"] * (self._runtime.engine.kind == "docker")
        self._runtime.engine.output("cp", *follow, f"{self.id}:{path}", str(folder / name))
        return True

    def copy_in(self, folder: Path, path: str) -> None:
        """What the folder holds, with modes and times, as the container's user. The target keeps its own mode."""
        pack = ["tar", "-C", str(folder), "--null", "--files-from=-", "-cf", "-"]
        unpack = [*self.exec_prefix, "sh", "-c", 'mkdir -p "$0" && tar -xpof - -C "$0"', path]
        with tempfile.TemporaryFile() as names:
            names.write(b"".join(os.fsencode(f"./{name}\0") for name in os.listdir(folder)))
            names.seek(0)
            with subprocess.Popen(pack, stdin=names, stdout=subprocess.PIPE) as packer:
                done = subprocess.run(
                    unpack, stdin=packer.stdout, env=self.client_env, capture_output=True, check=False
                )
        if done.returncode or packer.returncode:
            raise StokerError(f"cannot write to {path} in {_WHAT}: {done.stderr.decode(errors='replace').strip()}")

    @contextmanager
    def entering(
        self, command: Sequence[str], env: Mapping[str, str], folder: str, note: str, *options: str
    ) -> Iterator[tuple[list[str], dict[str, str]]]:
        """The client's command and environment, with paths translated. The process writes its id to the file `note`."""
        variables = self.defaults | self.paths.all_inside(env)
        if added := self._job.path:
            variables["PATH"] = ":".join(filter(None, [*map(self.inside, reversed(added)), self.variables.get("PATH")]))
        unaffected = ["-p"] * self.shell.endswith("bash")  # by BASH_ENV, which is meant for the step's own shell
        script = [self.shell, *unaffected, "-c", _ENTER, "stoker", *map(self.inside, [note, folder, *command])]
        with self._runtime.passing(variables) as (passed, client_env):
            yield self._runtime.engine.command("exec", *options, *passed, "--workdir=/", self.id, *script), client_env

    def _noted(self, note: IO[bytes]) -> bytes:
        return os.pread(note.fileno(), 20, 0)

    def _signal(self, note: IO[bytes], number: int) -> bool:
        deadline = time.monotonic() + _SIGNAL_PATIENCE
        while not (group := self._noted(note).strip()) and number and time.monotonic() < deadline:
            time.sleep(0.02)  # the step is only just starting
        if not group.isdigit() or int(group) < 2:
            return False
        script = [self.shell, "-c", _SIGNAL, "stoker", str(int(number)), group.decode()]
        with suppress(MachineError):
            done = self._runtime.engine.run("exec", *self._signaller, "--workdir=/", self.id, *script, timeout=PATIENCE)
            return not done.returncode
        return False

    def execute(
        self, running: RunningStep, command: Sequence[str], env: dict[str, str], readers: process.Readers
    ) -> int:
        with open(path := running.temp_path(".pid"), "w+b") as note:
            os.fchmod(note.fileno(), 0o666)
            with (
                self._runtime.ownership.lent(),
                self.entering(command, env, running.folder, path) as (client, client_env),
            ):
                root, grace = str(self._job.layout.root), self._job.spec.runner.entry.cancel_grace
                status = process.run(
                    client, client_env, root, readers, running.interruption, grace, lambda n: self._signal(note, n)
                )
            never_started = status and not self._noted(note)
        if status in (128 + signal.SIGKILL, 255) or never_started:
            running.check()
            self._check_running()
        return status
