"""Runs Docker actions: `uses: docker://image`, and `runs.using: docker`."""

import signal
from contextlib import suppress
from functools import partial
from pathlib import Path

from stoker.config.warm_cache_paths import is_warm
from stoker.containers.engine import CALL_TIMEOUT
from stoker.errors import MachineError, StokerError
from stoker.expressions.evaluator import ExpressionScope
from stoker.expressions.values import to_text
from stoker.worker import process
from stoker.worker.actions.toolkit_env import toolkit_variables
from stoker.worker.command_line import split_command_line
from stoker.worker.job_containers.images import ImageProvider
from stoker.worker.job_containers.job_container import HOME, WORKFLOW
from stoker.worker.job_containers.paths import PathMap
from stoker.worker.job_containers.runtime import ContainerRuntime
from stoker.worker.output import commands
from stoker.worker.runner_env import runner_variables_for_image
from stoker.worker.steps.running_step import RunningStep
from stoker.worker.untrusted_jobs import fork_error
from stoker.worker.warm_caches import in_containers, job_caches
from stoker.workflow.evaluation import EvaluationError, evaluate_node, evaluate_text_mapping
from stoker.workflow.model import ActionDefinition, UsesReference
from stoker.workflow.nodes import Node, text

WORKSPACE = "/github/workspace"

_DESCRIPTION = "the action's container"


def _is_dockerfile(image: str) -> bool:
    name = image.rpartition("/")[2].lower()
    return not image.lower().startswith("docker://") and (name.startswith("dockerfile.") or name.endswith("dockerfile"))


def _get_image(
    running: RunningStep, runtime: ContainerRuntime, reference: UsesReference, written: str, folder: Path | None
) -> str:
    """Pull or build the action's image, and return its name."""
    images = ImageProvider(runtime, running.log, running.interruption)
    if folder is None or written.lower().startswith("docker://"):
        return images.get(written[len("docker://") :])
    if not _is_dockerfile(written):
        if reference.kind == "workspace":  # GitHub asks only other actions for the prefix
            return images.get(written)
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


def _create_mounts(running: RunningStep) -> PathMap:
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


def _offer_warm_caches(
    running: RunningStep, runtime: ContainerRuntime, image: str, given: dict[str, str]
) -> tuple[list[str], dict[str, str]]:
    """Return the options and variables that give an action the warm caches. GitHub has actions run as root."""
    if not (caches := job_caches.current()):
        return [], {}
    settings = runtime.inspect(image, "image").get("Config") or {}
    is_root = (settings.get("User") or "0").partition(":")[0] in ("0", "root")
    if not is_root or not (folder := in_containers.folder_for_root(caches, runtime.engine)):
        return [], {}
    given = dict(line.partition("=")[::2] for line in settings.get("Env") or ()) | given
    return caches.volumes(), caches.offer(folder, None, given)


def _signal(runtime: ContainerRuntime, container: str, number: int) -> bool:
    """Signal every process in the container, since the first is often a shell that passes nothing on.

    Return whether the container is still running.
    """
    with suppress(MachineError):
        if number and number != signal.SIGKILL:
            runtime.engine.run("exec", "--user=0", container, "sh", "-c", f"kill -{number:d} -1", timeout=CALL_TIMEOUT)
        if number:
            runtime.engine.run("kill", f"--signal={number:d}", container, timeout=CALL_TIMEOUT)
        return bool(runtime.inspect(container).get("State", {}).get("Running"))
    return False


def _run(running: RunningStep, runtime: ContainerRuntime, container: str, readers: process.Readers) -> int:
    """Run the action's container to its end, remove it, and return its exit status."""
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
            runtime.start(container, _DESCRIPTION)  # once more, to get the reason apart from any output
            raise MachineError(f"{engine.kind} failed to start {_DESCRIPTION} on the first try")
        return status
    finally:
        runtime.remove(container)


def _evaluate_args_and_env(
    reference: UsesReference, runs: dict[str, Node], scope: ExpressionScope
) -> tuple[list[str] | None, dict[str, str]]:
    """Evaluate the action's own `args`, which may be absent, and its `env`."""
    try:
        args = evaluate_node(runs.get("args"), scope)
        return None if args is None else list(map(to_text, args)), evaluate_text_mapping(runs.get("env"), scope)
    except EvaluationError as error:
        raise StokerError(error.format_with_location(f"{reference.text.rstrip('/')}/action.yml")) from None


def run_docker_action(
    running: RunningStep,
    stage: str,
    reference: UsesReference,
    action: ActionDefinition | None,
    folder: Path | None,
    inputs: dict[str, str],
    env: dict[str, str],
) -> None:
    """Run one stage of a Docker action.

    `inputs` include the defaults, and `env` holds the INPUT_ and STATE_ variables.
    """
    job, runs = running.job, action.runs if action else {}
    if job.spec.untrusted:
        raise fork_error("a Docker action")
    runtime = job.containers.get()
    image = _get_image(
        running, runtime, reference, text(runs.get("image")) or ("Dockerfile" if folder else reference.text), folder
    )
    paths = _create_mounts(running)

    def inside(value: str) -> str:
        """Translate a value for the action's container.

        One from an earlier step may hold a path of the job's container.
        """
        on_host = running.executor.files.outside(value) if value.startswith("/__w/") else None
        return paths.inside(on_host) if on_host and paths.inside(on_host) != str(on_host) else paths.inside(value)

    given = {name.lower(): value for name, value in inputs.items()}
    args, defaults = _evaluate_args_and_env(reference, runs, running.scope().with_contexts(inputs=inputs))
    if args is None:
        args = split_command_line(given.get("args", "").rstrip())
    if stage == "main":
        entrypoint = text(runs.get("entrypoint")) or given.get("entrypoint", "")
    else:
        entrypoint = text(runs.get(f"{stage}-entrypoint"))
    options = [f"--workdir={WORKSPACE}", *paths.volumes(), *runtime.socket_options()]

    def own_variables() -> dict[str, str]:
        """Return the variables without any warm cache that a step has exported, which may be another user's."""
        variables = runner_variables_for_image(job.spec.runner) | defaults | running.variables(env)
        return {name: value for name, value in variables.items() if not is_warm(value)}

    cache_volumes, cache_variables = _offer_warm_caches(running, runtime, image, own_variables())
    options += cache_volumes
    if runtime.network:
        options.append(f"--network={runtime.network}")
    if entrypoint:
        options.append(f"--entrypoint={entrypoint}")
    if gateway := runtime.gateway():
        env = env | toolkit_variables(running, lambda listener: listener.listen(gateway))

    def launch(readers: process.Readers, command_files: list[str]) -> int:
        commands.open_to_all_users(command_files)
        variables = {name: inside(value) for name, value in (cache_variables | own_variables()).items()}
        container = runtime.create(running.log, _DESCRIPTION, options, variables | {"HOME": HOME}, [image, *args])
        return _run(running, runtime, container, readers)

    running.run_with_commands(launch, paths.outside)
