"""The environment of the processes above a served job, which the job can read in /proc."""

import os

from stoker.config.inheritance import FOR_WORKERS, allowed
from stoker.config.settings import Settings
from stoker.store.service.secret_key import VARIABLE as KEY_VARIABLE


def _credentials(settings: Settings) -> set[str]:
    """Each key of the configuration that ends in `_env` names a variable that holds one."""
    tables = (settings.server, settings.github, *settings.repos.values(), *settings.pools.values())
    named = (getattr(table, key) for table in tables for key in table.__struct_fields__ if key.endswith("_env"))
    return {KEY_VARIABLE, "CREDENTIALS_DIRECTORY", *filter(None, named)}


def agent_environment(settings: Settings) -> dict[str, str]:
    """Not even `inherit = ["*"]` lets the service's own credentials through."""
    withheld = _credentials(settings)
    found = allowed(os.environ, (*FOR_WORKERS, *settings.server.inherit))
    return {name: value for name, value in found.items() if name not in withheld}
