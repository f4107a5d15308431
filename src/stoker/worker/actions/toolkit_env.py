"""The variables through which an action's toolkit finds the job's cache and artifact services."""

from collections.abc import Callable

from stoker.worker.actions_toolkit.listener import ToolkitListener
from stoker.worker.steps.running_step import RunningStep


def toolkit_variables(running: RunningStep, expose: Callable[[ToolkitListener], str | None]) -> dict[str, str]:
    """Return the variables. `expose` returns the address at which the action reaches the services, if it can."""
    job, tools = running.job, running.job.action_tools
    with tools.lock:
        if tools.listener is None:
            tools.listener = ToolkitListener(job.connection, job.folders, job.contexts.github["run_id"])
            job.log.masker.add(tools.listener.token)
    address = expose(tools.listener)
    return tools.listener.variables(address, job.env.host | running.variables()) if address else {}
