"""What a hook gives GitHub's runner: messages for the job's log, and variables for its steps."""

from collections.abc import Mapping

from stoker.gpu import visibility
from stoker.protocol.events import MessageLevel
from stoker.worker.github_runner.job_message import JobMessage


def _escape(text: str) -> str:
    return text.replace("%", "%25").replace("\r", "%0D").replace("\n", "%0A")


def workflow_command(level: MessageLevel, message: str) -> str:
    """Format a message so that the runner shows it on the job's page. Text from outside cannot start a command."""
    message = message.replace("##[", "## [")
    if level == "plain":
        return f"Stoker: {' '.join(message.split())}\n"
    return f"::{level} title=Stoker::{_escape(message)}\n"


def has_error(commands: str) -> bool:
    return any(line.startswith("::error ") for line in commands.split("\n"))


def mask_command(secret: str) -> str:
    return f"::add-mask::{_escape(secret)}\n"


def gpu_variables_for(
    job: JobMessage, leased: dict[str, str], inherited: Mapping[str, str]
) -> tuple[dict[str, str], list[str]]:
    """Return the variables that keep a job's own choice of GPUs within those that `leased` selects, and warnings."""
    variables, warnings = dict(leased), []
    for name, value in job.variables(visibility.VARIABLES).items():
        if value is None:
            warnings.append(f"The job's {name} is hidden as a secret, so the job gets all of its leased GPUs.")
        else:
            variables[name] = value
    warnings += visibility.restrict_to_lease(variables, leased)
    return variables | visibility.override_inherited(inherited, variables), warnings


def add_variables(github_env: str, variables: Mapping[str, str]) -> None:
    """Give variables to all of the job's steps. `github_env` is the file that the hook's GITHUB_ENV names."""
    with open(github_env, "a", encoding="utf-8") as file:
        file.writelines(f"{name}={value}\n" for name, value in variables.items() if "\n" not in value)
