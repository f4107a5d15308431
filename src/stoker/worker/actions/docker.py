"""Docker actions: `uses: docker://image`, and `runs.using: docker`."""

import signal
from contextlib import suppress
from functools import partial
from pathlib import Path

from stoker.containers.engine import PATIENCE
from stoker.errors import MachineError, StokerError
from stoker.expressions.evaluator import Scope
from stoker.expressions.values import to_text
from stoker.worker import process
from stoker.worker.actions.toolkit_env import toolkit_variables
from stoker.worker.command_line import split_command_line
from stoker.worker.fork_limits import fork_error
from stoker.worker.job_containers.images import ImageProvider
from stoker.worker.job_containers.job_container import HOME, WORKFLOW
from stoker.worker.job_containers.paths import PathMap
from stoker.worker.job_containers.runtime import ContainerRuntime
from stoker.worker.output import commands
from stoker.worker.steps.running_step import RunningStep
from stoker.workflow.evaluation import EvaluationError, texts_of, value_of
from stoker.workflow.model import Action, Reference
from stoker.workflow.nodes import Node, text

WORKSPACE = "/github/workspace"

_WHAT = "the action's container"


def _is_dockerfile(image: str) -> bool:
    name = image.rpartition("/")[2].lower()
    return not image.lower().startswith("docker://") and (name.startswith("dockerfile.") or name.endswith("dockerfile"))


def _image(
    running: RunningStep, runtime: ContainerRuntime, reference: Reference, written: str, folder: Path | None
) -> str:
    images = ImageProvider(runtime, running.log, running.interruption)
    if folder is None or written.lower().startswith("docker://"):
        return images.get(written[len("docker://") :])
    if not _is_dockerfile(written):
        hint = "write docker://IMAGE, or the path of a Dockerfile"
        raise StokerError(f"{reference.text} has '{written}' as its 'runs.image'", hint)
    dockerfile = folder / written
    if not dockerfile.is_file():
        raise StokerError(f"{reference.text} has no {written}", "check 'runs.image' in its action.yml")
    if reference.kind == "workspace":  # steps may have changed it since its last use
        return images.build(dockerfile, f"{running.job.contexts.github['repository']}/{reference.text}")
    if str(dockerfile) not in runtime.images:
        runtime.images[str(dockerfile)] = images.build(dockerfile, reference.text)
    return runtime.images[str(dockerfile)]


def _paths(running: RunningStep) -> PathMap:
    """Create the folders that the action's container mounts.

    It shares the home of a job that runs in a container. On the host it gets another, to keep root's files out of the
    job's.
    """
    folders, temp = running.job.folders, running.job.folders.temp
    home = temp / "_github_home" if running.executor.has_host_programs else folders.home
    mounts = {
        temp: "/github/runner_temp",
        home: HOME,
        running.job.runner_files.event_file.parent: WORKFLOW,
        temp / commands.FOLDER: "/github/file_commands",
        folders.workspace: WORKSPACE,
    }
    for folder in mounts:
        folder.mkdir(parents=True, exist_ok=True)
    return PathMap({str(folder): place for folder, place in mounts.items()}, WORKSPACE)


def _signal(runtime: ContainerRuntime, container: str, number: int) -> bool:
    """To every process, since the first of them is often a shell that passes nothing on."""
    with suppress(MachineError):
        if number and number != signal.SIGKILL:
            runtime.engine.run("exec", "--user=0", container, "sh", "-c", f"kill -{number:d} -1", timeout=PATIENCE)
        if number:
            runtime.engine.run("kill", f"--signal={number:d}", container, timeout=PATIENCE)
        return bool(runtime.inspect(container).get("State", {}).get("Running"))
    return False


def _run(running: RunningStep, runtime: ContainerRuntime, container: str, readers: process.Readers) -> int:
    job, engine = running.job, runtime.engine
    try:
        status = process.run(
            engine.command("start", "--attach", container),
            engine.environment(),
            str(job.folders.root),
            readers,
            running.interruption,
            job.spec.runner.entry.cancel_grace,
            partial(_signal, runtime, container),
        )
        running.check()
        if status and runtime.inspect(container).get("State", {}).get("Status") in ("created", "configured"):
            runtime.start(container, _WHAT)  # once more, to get the reason apart from any output
            raise MachineError(f"{engine.kind} failed to start {_WHAT} at the first attempt")
        return status
    finally:
        runtime.remove(container)


def _declared(reference: Reference, runs: dict[str, Node], scope: Scope) -> tuple[list[str] | None, dict[str, str]]:
    """The action's own `args`, if it has any, and `env`."""
    try:
        args = value_of(runs.get("args"), scope)
        return None if args is None else list(map(to_text, args)), texts_of(runs.get("env"), scope)
    except EvaluationError as error:
        raise StokerError(error.located(f"{reference.text.rstrip('/')}/action.yml")) from None


def run_docker_action(
    running: RunningStep,
    stage: str,
    reference: Reference,
    action: Action | None,
    folder: Path | None,
    inputs: dict[str, str],
    env: dict[str, str],
) -> None:
    """`inputs` are the step's over the action's defaults, and `env` holds the INPUT_ and STATE_ variables."""
    job, runs = running.job, action.runs if action else {}
    if job.spec.untrusted:
        raise fork_error("a Docker action")
    runtime = job.containers.get()
    image = _image(
        running, runtime, reference, text(runs.get("image")) or ("Dockerfile" if folder else reference.text), folder
    )
    paths = _paths(running)

    def inside(value: str) -> str:
        """A value that an earlier step made holds a path of the job's container."""
        on_host = running.executor.files.outside(value) if value.startswith("/__w/") else None
        return paths.inside(on_host) if on_host and paths.inside(on_host) != str(on_host) else paths.inside(value)

    given = {name.lower(): value for name, value in inputs.items()}
    args, defaults = _declared(reference, runs, running.scope().adding(inputs=inputs))
    if args is None:
        args = split_command_line(given.get("args", ""), "'args'")
    if stage == "main":
        entrypoint = text(runs.get("entrypoint")) or given.get("entrypoint", "")
    else:
        entrypoint = text(runs.get(f"{stage}-entrypoint"))
    options = [f"--workdir={WORKSPACE}", *paths.volumes(), *runtime.socket_options()]
    options += [f"--network={runtime.network}"] * bool(runtime.network)
    options += [f"--entrypoint={entrypoint}"] * bool(entrypoint)
    if gateway := runtime.gateway():
        env = env | toolkit_variables(running, lambda listener: listener.listen(gateway))

    def launch(readers: process.Readers, command_files: list[str]) -> int:
        commands.open_to_all_users(command_files)
        variables = {name: inside(value) for name, value in (defaults | running.variables(env)).items()}
        container = runtime.create(running.log, _WHAT, options, variables | {"HOME": HOME}, [image, *args])
        return _run(running, runtime, container, readers)

    running.run_with_commands(launch, paths.outside)
