"""The environment variables of a served job's agent and supervisor, which the job can read in /proc."""

import os

from stoker.config.files import KEY_VARIABLE
from stoker.config.inherited_env import FOR_WORKERS, filter_variables
from stoker.config.settings import Settings


def credential_variables(settings: Settings) -> set[str]:
    """Return the variables that hold the service's credentials. Each setting that ends in `_env` names one."""
    tables = (settings.server, settings.github, *settings.repos.values(), *settings.pools.values(), *settings.alerts)
    named = (getattr(table, key) for table in tables for key in table.__struct_fields__ if key.endswith("_env"))
    return {KEY_VARIABLE, "CREDENTIALS_DIRECTORY", *filter(None, named)}


def agent_environment(settings: Settings) -> dict[str, str]:
    """Return the variables that agents inherit. Not even `inherit = ["*"]` lets the service's credentials through."""
    withheld = credential_variables(settings)
    found = filter_variables(os.environ, (*FOR_WORKERS, "STOKER_LOG", *settings.server.inherit))
    return {name: value for name, value in found.items() if name not in withheld}
