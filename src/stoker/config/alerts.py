"""The `[[alerts]]` tables of `stoker.toml`."""

from typing import Annotated, Literal, get_args

from msgspec import Meta

from stoker.config.table import ConfigTable

AlertEvent = Literal["quarantine", "default-branch-failure", "regression", "queue", "unreachable"]


class AlertConfig(ConfigTable, frozen=True):
    """One webhook, and what it is told of."""

    url_env: Annotated[str, Meta(pattern=r"^[A-Za-z_][A-Za-z0-9_]*\Z")]
    """The environment variable that holds the webhook's URL, which is a secret."""
    on: Annotated[tuple[AlertEvent, ...], Meta(min_length=1)] = get_args(AlertEvent)
    queue_minutes: Annotated[float, Meta(gt=0, le=100_000)] = 30
    """How long a job must have waited for the event `queue`."""
