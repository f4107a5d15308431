"""Carries out one `stoker fleet` command, in the service if that runs, and otherwise in the command's own process."""

from msgspec import Struct

from stoker.fleet.changes import FleetChange, apply_change
from stoker.fleet.documents import FleetDocument, fleet_document
from stoker.fleet.fleet import Fleet


class FleetAnswer(Struct, frozen=True):
    messages: list[str]
    document: FleetDocument | None


async def act_and_look(fleet: Fleet, change: FleetChange | None, actor: str, looks: bool) -> FleetAnswer:
    """Looking can take as long as the slowest machine takes to answer, so a change does without unless it `looks`."""
    messages = (await apply_change(fleet, change, actor)).messages if change else []
    return FleetAnswer(messages, fleet_document(fleet.store, await fleet.look(max_age=0)) if looks else None)
