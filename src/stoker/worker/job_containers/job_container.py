"""The container in which a job's steps run."""

import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO

from msgspec.structs import replace

from stoker.containers.engine import CALL_TIMEOUT
from stoker.errors import MachineError, StokerError
from stoker.gpu.model import Gpu
from stoker.transport import job_calls
from stoker.worker import cache_roots, process
from stoker.worker.cancellation import Interrupted
from stoker.worker.environment import kept_folders
from stoker.worker.files.runner_files import RunnerFiles
from stoker.worker.job_command import in_container
from stoker.worker.job_containers import docker_shim
from stoker.worker.job_containers.definitions import ContainerDefinition
from stoker.worker.job_containers.engine_errors import engine_error
from stoker.worker.job_containers.paths import PathMap
from stoker.worker.job_containers.runtime import ContainerRuntime
from stoker.worker.output.step_log import StepLog
from stoker.worker.process import StepCommand
from stoker.worker.runner_env import runner_variables, runner_variables_for_image
from stoker.worker.warm_caches import in_containers, job_caches

WORK, TOOLS, HOME, WORKFLOW = "/__w", "/__t", "/github/home", "/github/workflow"

_DESCRIPTION = "the job's container"
_PID_FILE_TIMEOUT = 5.0
_CHANGED_BY_SHELLS = ("BASHOPTS", "OLDPWD", "PS1", "PS4", "SHELLOPTS")
"""The shell that enters the container would not pass these variables on as they are."""
_PROBE = f"""
while read -r key _ id _; do case $key in Uid: | Gid:) echo "$id" ;; esac; done < /proc/self/status
[ -O {WORK} ] && echo owner || echo guest
[ -e {WORKFLOW}/event.json ] && echo shared || echo apart
command -v bash || command -v sh
"""
# The engine makes each exec the leader of a process group, but passes it no signal and does not say which it is.
_ENTER = f"""
echo $$ > "$1"
{docker_shim.ON_PATH}
{in_container.ON_PATH}
fail() {{ echo "::error::$2"; exit "$1"; }}
[ -d "$2" ] || fail 1 "cannot enter the working directory $2; is there a checkout step before this one?"
command -v "$3" > /dev/null || fail 127 "cannot start $3; is it installed in the job's container?"
cd "$2" && unset OLDPWD && shift 2 && exec "$@"
"""
# Each member of the group is checked, since the container's first process reaps no zombies, which would count as alive.
_SIGNAL = """
number=$1 group=$2 status=1
for process in /proc/[0-9]*; do
    read -r line < "$process/stat" || continue
    set -- ${line##*) }
    [ "$3" = "$group" ] && [ "$1" != Z ] && status=0
done
[ $status = 0 ] && kill "-$number" "-$group"
"""


def lease_options(gpus: Sequence[Gpu]) -> list[str]:
    """Return the options that pass the job's GPUs. A job that names no container names no devices either."""
    vendors = {gpu.vendor for gpu in gpus}
    options = ["--gpus=all"] if "nvidia" in vendors else []
    if "amd" in vendors:
        options += ["--device=/dev/kfd", "--device=/dev/dri"]
        for node in ["/dev/kfd", *(gpu.device for gpu in gpus)]:
            with suppress(OSError):
                options.append(f"--group-add={os.stat(node).st_gid}")
    # This is what a host has. The engines' 64 MiB is too little for NCCL and for PyTorch's data loaders.
    shared_memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE") // 2
    return [*dict.fromkeys(options), f"--shm-size={shared_memory}"]


def _kept_options(keep: Iterable[str]) -> list[str]:
    """Return the options that mount the `keep` folders at their own paths, to which links in the job's home lead."""
    return [f"--volume={path}:{path}" for path in dict.fromkeys(kept_folders(keep)) if os.path.exists(path)]


class JobContainer:
    """Creates a job's container, runs commands in it, and copies files to and from it."""

    _signal_options: tuple[str, ...] = ("--user=0",)

    def __init__(
        self,
        runtime: ContainerRuntime,
        runner_files: RunnerFiles,
        log: StepLog,
        definition: ContainerDefinition,
        implied: bool,
    ) -> None:
        """Create and start the container.

        `implied` means a runner entry's image, for a job that was written for a host.
        """
        folders = runtime.folders
        self._runtime = runtime
        self._runner_files = runner_files
        mounts = {
            folders.work: WORK,
            folders.tools: TOOLS,
            folders.home: HOME,
            runner_files.event_file.parent: WORKFLOW,
        }
        workspace = f"{WORK}/{folders.workspace.relative_to(folders.work)}"
        self.paths = PathMap({str(folder): place for folder, place in mounts.items()}, workspace)
        self.inside = self.paths.inside
        self._prepare_folders()
        self._stoker_script = in_container.write_script(folders)
        given = (runner_variables if implied else runner_variables_for_image)(runtime.spec.runner)
        self._own_variables = given | definition.env
        self.id = self._create(log, definition, implied)
        runtime.start(self.id, _DESCRIPTION)
        self.exec_prefix = runtime.engine.command("exec", "--interactive", self.id)
        self.client_env = runtime.engine.environment()
        found = runtime.inspect(self.id)
        self.variables: dict[str, str] = dict(line.partition("=")[::2] for line in found["Config"]["Env"] or ())
        """The container's variables, including those of its image."""
        self.defaults = {job_calls.VARIABLE: in_container.CALLS}
        """Variables for every step, unless the workflow overrides them."""
        self.paths.workflow_mounts = {
            mount["Destination"]: mount["Source"] if mount["Type"] == "bind" else None for mount in found["Mounts"]
        }
        self.shell = self._probe()
        """bash, or else sh. Debian's sh would drop variables such as INPUT_FETCH-DEPTH."""
        self.default_shell = os.path.basename(self.shell) if implied else "sh"

    def _prepare_folders(self) -> None:
        folders = self._runtime.folders
        os.umask(0o022)  # the container's user may be any
        cache_roots.note_container(folders)
        folders.actions.mkdir(exist_ok=True)
        self._runner_files.event_file.chmod(0o644)
        for folder in (folders.work, folders.temp, self._runner_files.event_file.parent):
            folder.chmod(0o755)
        # The checkout is made on the host, and git trusts no repository of another user's.
        if not os.path.lexists(settings := folders.home / ".gitconfig"):
            settings.write_text("[safe]\n\tdirectory = *\n")

    def _create(self, log: StepLog, definition: ContainerDefinition, implied: bool) -> str:
        runtime = self._runtime
        options = ["--name=job", f"--workdir={self.paths.workspace}"]
        if not definition.values("--network", "--net"):
            options.append(f"--network={runtime.network}")
        options += definition.engine_options()
        shim = docker_shim.DockerShim(runtime)
        standard_options = [
            *self.paths.volumes(),
            shim.volume,
            *_kept_options(runtime.spec.runner.entry.keep),
            *runtime.socket_options(),
        ]
        if not any(definition.mounts_at(str(folder)) for folder in Path(in_container.PROGRAM).parents):
            standard_options.append(f"--volume={self._stoker_script}:{in_container.PROGRAM}")
        if caches := job_caches.current():
            standard_options += caches.volumes()
        if implied:  # such a job may well put a path of the host in the middle of a variable
            standard_options += (
                f"--volume={runtime.folders.work}:{runtime.folders.work}",
                *lease_options(runtime.scope.gpus),
            )
        options += (option for option in standard_options if not definition.mounts_at(option.rpartition(":")[2]))
        variables = self._own_variables | {"HOME": HOME, "STOKER_GPUS": runtime.env.gpu["STOKER_GPUS"]}
        operands = [definition.image, "-f", "/dev/null"]
        return runtime.create(log, _DESCRIPTION, [*options, "--entrypoint=tail"], variables, operands)

    def _probe(self) -> str:
        """Check that the container sees the job's files, lend them to its user if needed, and return its shell."""
        done = self.run(["sh", "-c", _PROBE])
        if done.returncode or len(answers := done.stdout.splitlines()) != 5:
            self._check_running()
            raise engine_error(f"cannot run 'sh' in {_DESCRIPTION}", done.stderr + done.stdout, MachineError)
        user, group, role, files, shell = answers
        if files != "shared":
            hint = "use an engine on the same machine, or mount STOKER_HOME at the same path on both sides"
            raise MachineError(f"{self._runtime.engine.kind} does not see this machine's files", hint)
        self._offer_warm_caches(user)
        if user != "0" and role != "owner":
            self._runtime.ownership.lend_to(f"{user}:{group}")
        return shell

    def _offer_warm_caches(self, user: str) -> None:
        if caches := job_caches.current():
            done = self.run([*in_containers.probe_script(caches), user])
            home, given = self._runtime.folders.home, self.variables | self._runtime.env.workflow
            if done.returncode:  # perhaps the image has no mkdir
                caches.withdraw_all(home)
            self.defaults |= caches.offer(done.stdout.removesuffix("\n"), home, given)

    def _check_running(self) -> None:
        state = self._runtime.inspect(self.id).get("State")
        if not state:
            raise StokerError(f"{_DESCRIPTION} is gone", "did a step remove it?")
        if not state["Running"]:
            why = "it ran out of memory" if state["OOMKilled"] else f"its first process ended with {state['ExitCode']}"
            raise StokerError(f"{_DESCRIPTION} has stopped: {why}")

    def run(
        self, command: Sequence[str], env: Mapping[str, str] = {}, user: str = ""
    ) -> "subprocess.CompletedProcess[str]":
        """Run a command and capture its output. No path is translated."""
        with self._runtime.pass_variables(env) as (options, client_env):
            engine = replace(self._runtime.engine, variables={**self._runtime.engine.variables, **client_env})
            if user:
                options.append(f"--user={user}")
            return engine.run("exec", *options, "--workdir=/", self.id, *command)

    def copy_out(self, path: str, folder: Path) -> bool:
        """Copy a path into `folder`, under its last component. Return whether it existed."""
        if self.run(["sh", "-c", '[ -e "$0" ]', path]).returncode:
            return False
        name = os.path.basename(path.rstrip("/"))
        follow = ["--follow-link"] if self._runtime.engine.kind == "docker" else []
        self._runtime.engine.output("cp", *follow, f"{self.id}:{path}", str(folder / name))
        return True

    def copy_in(self, folder: Path, path: str) -> None:
        """Copy the folder's content to `path` as the container's user, with modes and times.

        The target keeps its own mode.
        """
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
            raise StokerError(
                f"cannot write to {path} in {_DESCRIPTION}: {done.stderr.decode(errors='replace').strip()}"
            )

    @contextmanager
    def exec_arguments(
        self, command: Sequence[str], env: Mapping[str, str], folder: str, pid_file: str, *options: str
    ) -> Iterator[tuple[list[str], dict[str, str]]]:
        """Provide the engine client's command line and environment for a command, with its paths translated.

        The process writes its id to `pid_file`.
        """
        variables = job_caches.without_overridden(self.defaults | self.paths.all_inside(env))
        if added := self._runtime.env.path:
            variables["PATH"] = ":".join(filter(None, [*map(self.inside, reversed(added)), self.variables.get("PATH")]))
        given = self.variables | variables
        if restored := [f"{name}={given[name]}" for name in _CHANGED_BY_SHELLS if name in given]:
            command = ["env", *restored, *command]
        # With -p, bash ignores BASH_ENV, which is meant for the step's own shell.
        shell_options = ["-p"] if self.shell.endswith("bash") else []
        script = [self.shell, *shell_options, "-c", _ENTER, "stoker", *map(self.inside, [pid_file, folder, *command])]
        with self._runtime.pass_variables(variables) as (passed, client_env):
            yield self._runtime.engine.command("exec", *options, *passed, "--workdir=/", self.id, *script), client_env

    def _read_pid(self, pid_file: IO[bytes]) -> bytes:
        return os.pread(pid_file.fileno(), 20, 0)

    def _signal(self, pid_file: IO[bytes], number: int) -> bool:
        """Signal a step's process group in the container. Return whether any process received the signal."""
        deadline = time.monotonic() + _PID_FILE_TIMEOUT
        while not (group := self._read_pid(pid_file).strip()) and number and time.monotonic() < deadline:
            time.sleep(0.02)  # the step is only just starting
        if not group.isdigit() or int(group) < 2:
            return False
        script = [self.shell, "-c", _SIGNAL, "stoker", str(int(number)), group.decode()]
        with suppress(MachineError):
            done = self._runtime.engine.run(
                "exec", *self._signal_options, "--workdir=/", self.id, *script, timeout=CALL_TIMEOUT
            )
            return not done.returncode
        return False

    def execute(self, command: StepCommand, readers: process.Readers) -> int:
        """Run a step's command in the container, and return its exit status."""
        runtime, pid_path = self._runtime, self._runner_files.temp_path(".pid")
        with open(pid_path, "w+b") as pid_file:
            os.fchmod(pid_file.fileno(), 0o666)
            # With --interactive, the step's standard input is a closed pipe, as on GitHub.
            arguments = self.exec_arguments(command.argv, command.variables, command.folder, pid_path, "--interactive")
            with runtime.ownership.lent(), arguments as (client, client_env):
                root, grace = str(runtime.folders.root), runtime.spec.runner.entry.cancel_grace
                relay = partial(self._signal, pid_file)
                status = process.run(client, client_env, root, readers, command.should_stop, grace, relay)
            never_started = status and not self._read_pid(pid_file)
        if status in (128 + signal.SIGKILL, 255) or never_started:
            if command.should_stop():
                raise Interrupted
            self._check_running()
        return status
