"""Gives the warm caches to the containers that GitHub's runner starts for a job.

The runner passes the job's variables to each command as `-e NAME`. Those that name a warm cache hold the host's path.
"""

from collections.abc import Mapping
from contextlib import suppress

from stoker.config.warm_cache_paths import is_warm
from stoker.containers.arguments import CommandLine, CommandOption
from stoker.containers.engine import CALL_TIMEOUT, ContainerEngine
from stoker.containers.job_scope import ContainerScope, RunnerCaches
from stoker.errors import MachineError

_RUNNERS_HOME = ":/github/home"
"""The runner mounts this in the job's container and in that of a Docker action, and no step does."""


def _cache_variables(line: CommandLine, env: Mapping[str, str]) -> list[CommandOption]:
    return [option for option in line.named("-e", "--env") if is_warm(env.get(option.value or "", ""))]


def adapt_creation(line: CommandLine, caches: RunnerCaches, env: Mapping[str, str]) -> None:
    """Mount the caches in the job's container. A Docker action, whose user is unknown, does without them."""
    if not any(volume.endswith(_RUNNERS_HOME) for volume in line.values("-v", "--volume")):
        return
    if any(volume.endswith(":/__w") for volume in line.values("-v", "--volume")):
        line.options += (CommandOption(*option.split("=", 1)) for option in caches.volumes)
    else:
        unusable = _cache_variables(line, env)
        line.options = [option for option in line.options if option not in unusable]


def _users_folder(scope: ContainerScope, caches: RunnerCaches, engine: ContainerEngine, container: str) -> str:
    """Return the folder that holds the caches of the container's user, or an empty string if it has none."""
    answer = scope.path(f"caches-{container.encode(errors='replace').hex()[:200]}")
    if not answer.exists():
        folder = ""
        with suppress(MachineError):
            done = engine.run("exec", container, *caches.probe, timeout=CALL_TIMEOUT)
            folder = "" if done.returncode else done.stdout.strip()
        answer.write_text(folder)
    return answer.read_text()


def adapt_exec(line: CommandLine, scope: ContainerScope, engine: ContainerEngine, env: Mapping[str, str]) -> None:
    """Lead a command in a container to the caches of the user as whom it runs."""
    if not scope.runner_caches or not (variables := _cache_variables(line, env)):
        return
    line.options = [option for option in line.options if option not in variables]
    if folder := _users_folder(scope, scope.runner_caches, engine, line.operands[0]):
        for name in (option.value or "" for option in variables):
            line.options.append(CommandOption("--env", f"{name}={folder}/{env[name].rpartition('/')[2]}"))
