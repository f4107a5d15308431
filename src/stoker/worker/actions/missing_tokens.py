"""Explains an action's failure by a token that GitHub would have given it. Actions rarely say this themselves."""

from collections.abc import Iterator
from contextlib import contextmanager

from stoker.errors import StokerError
from stoker.worker.actions.inputs import ActionInputs
from stoker.worker.steps.running_step import RunningStep
from stoker.workflow.model import ActionDefinition
from stoker.workflow.nodes import text


@contextmanager
def explaining_missing_tokens(running: RunningStep, action: ActionDefinition, inputs: dict[str, str]) -> Iterator[None]:
    """If the block fails, name the tokens that the action did not have. `inputs` include the defaults."""
    try:
        yield
    except StokerError:
        for name, default in action.defaults.items():
            if "github.token" in text(default) and not ActionInputs(inputs).text(name):
                running.log.say(f"The input '{name}' was empty. If the action needs it, pass --secret GITHUB_TOKEN.")
        if running.job.spec.expects_id_token:
            running.log.say(
                "The job has 'id-token: write', but only GitHub can issue an OIDC token. If the action needs one, "
                "give it credentials from a secret, or run this job on GitHub."
            )
        raise
