"""Runs JavaScript actions."""

from stoker.errors import StokerError
from stoker.worker.actions.node import node_for
from stoker.worker.actions.resolver import ResolvedAction
from stoker.worker.actions.toolkit_env import toolkit_variables
from stoker.worker.steps.running_step import RunningStep
from stoker.worker.warm_caches import job_caches
from stoker.worker.warm_caches.tools import RESTORES_CACHE
from stoker.workflow.nodes import text


def _protect_warm_cache(running: RunningStep, resolved: ResolvedAction, variables: dict[str, str]) -> None:
    """Take a warm cache from the job if the action would restore into it, since other jobs are using it."""
    job, caches = running.job, job_caches.current()
    if caches and (rule := RESTORES_CACHE.get(resolved.origin.repository.lower())):
        name, value, tool = rule
        if variables.get(f"INPUT_{name.upper()}", "").strip() == value:
            caches.withdraw(tool, job.folders.home, running.executor.default_env, job.env.workflow)


def run_javascript(running: RunningStep, resolved: ResolvedAction, stage: str, variables: dict[str, str]) -> None:
    script = resolved.folder / text(resolved.action.runs[stage])
    if not running.executor.files.readable(script).is_file():
        hint = "use a release of the action, or build and commit the file"
        raise StokerError(
            f"{resolved.file} names {text(resolved.action.runs[stage])} as '{stage}', which is missing", hint
        )
    _protect_warm_cache(running, resolved, variables)
    forced = (running.job.env.host | running.variables()).get("FORCE_JAVASCRIPT_ACTIONS_TO_NODE24", "")
    node = node_for(running, 24 if forced.lower() in ("true", "1") or resolved.action.using == "node24" else 20)
    services = toolkit_variables(running, lambda listener: running.executor.expose_services(listener, node))
    # A workflow's ICU data is for its own version of Node, and can crash this one.
    running.execute([node, str(script)], variables | services, without="NODE_ICU_DATA")
