"""Concurrency groups, across every process of one home. The oldest member of a group holds it."""

from msgspec import Struct

from stoker.store.database import Database, Table
from stoker.store.history.records import RunRecord
from stoker.store.history.runs import Runs
from stoker.workflow.legs import Group

MAX_QUEUE = 100


class Member(Struct):
    id: int
    project: str
    scope: str
    """Groups of one name in different scopes have nothing to do with each other."""
    name: str
    run: int
    task: str
    evicted_by: int | None = None
    """The run that superseded it. An evicted holder keeps the group until it has stopped."""

    @property
    def group(self) -> tuple[str, str, str]:
        return self.project, self.scope, self.name


def _scope(run: RunRecord, group: Group) -> str:
    """Runs by hand, and each branch of a fork, have groups of their own, so they never hold up a trusted served run.

    Runs by hand of different legs take turns in a group, unless it is only there to cancel what has become outdated.
    """
    if run.origin == "hand":
        return f"hand:{run.selection if group.cancel_in_progress else ''}"
    return f"fork:{run.branch}" if run.origin == "fork" else ""


class Groups:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._table = Table(database, "members", Member)
        self._runs = Runs(database)

    def join(self, run: RunRecord, task: str, group: Group) -> Member | None:
        """None if the queue is full."""
        member = Member(0, run.project, _scope(run, group), group.name.lower(), run.id, task)
        with self._database.transaction():
            members = self.members(*member.group)
            if group.queue and len(members) > MAX_QUEUE:
                return None
            for other in () if group.queue else members if group.cancel_in_progress else members[1:]:
                if run.may_cancel(self._runs.get(other.run)):
                    statement = "UPDATE members SET evicted_by = coalesce(evicted_by, ?) WHERE id = ?"
                    self._database.execute(statement, (run.id, other.id))
            member.id = self._table.insert(member)
        return member

    def leave(self, member: int) -> None:
        self._database.execute("DELETE FROM members WHERE id = ?", (member,))

    def members(self, project: str, scope: str, name: str) -> list[Member]:
        return self._table.select("project = ? AND scope = ? AND name = ? ORDER BY id", project, scope, name)

    def of_run(self, run_id: int) -> list[Member]:
        return self._table.select("run = ? ORDER BY id", run_id)
