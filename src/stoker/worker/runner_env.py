"""The variables that a runner's entry gives to its jobs and commands."""

from stoker.config.runners import ResolvedRunner
from stoker.gpu import visibility


def runner_variables(runner: ResolvedRunner) -> dict[str, str]:
    """Return the entry's `env`, without the variables that select GPUs, which only the lease sets."""
    reserved = (*visibility.VARIABLES, "STOKER_GPUS")
    return {name: value for name, value in runner.entry.env.items() if name not in reserved}


def runner_variables_for_image(runner: ResolvedRunner) -> dict[str, str]:
    """Return the variables for an image that the workflow has chosen, which needs its own PATH."""
    return {name: value for name, value in runner_variables(runner).items() if name != "PATH"}
