"""Concurrency groups, which all processes of one home share. The oldest member of a group holds it."""

from msgspec import Struct

from stoker.store.database import Database, RecordTable
from stoker.store.history.records import RunRecord
from stoker.store.history.runs import RunStore
from stoker.workflow.legs import ConcurrencyGroup

MAX_GROUP_QUEUE = 100


class GroupMember(Struct):
    """A run or job that holds a concurrency group, or waits for it."""

    id: int
    project: str
    scope: str
    """Groups of one name in different scopes are independent."""
    name: str
    run: int
    task: str
    evicted_by: int | None = None
    """The run that superseded it. An evicted holder keeps the group until it has stopped."""

    @property
    def group(self) -> tuple[str, str, str]:
        return self.project, self.scope, self.name


def _scope(run: RunRecord, group: ConcurrencyGroup) -> str:
    """Give manual runs, and each branch of a fork, groups of their own, so that they never block a trusted run.

    Manual runs of different legs take turns in a group, unless the group's purpose is to cancel outdated runs.
    The same holds for the tries of a bisection.
    """
    if run.bisection and group.cancel_in_progress:
        return f"try:{run.id}"
    if run.origin == "hand":
        return f"hand:{run.selection}" if group.cancel_in_progress else "hand:"
    return f"fork:{run.branch}" if run.origin == "fork" else ""


def _superseded(members: list[GroupMember], group: ConcurrencyGroup) -> list[GroupMember]:
    """Return the members that a new one replaces: those that wait, and with `cancel-in-progress` the holder too."""
    if group.queue:
        return []
    return members if group.cancel_in_progress else members[1:]


class ConcurrencyGroupStore:
    """The members of every concurrency group."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._table = RecordTable(database, "members", GroupMember)
        self._runs = RunStore(database)

    def join(self, run: RunRecord, task: str, group: ConcurrencyGroup) -> GroupMember | None:
        """Add a member to a group, and evict those that it supersedes. Return None if the group's queue is full.

        A try of a bisection evicts nobody, and makes way for every other run.
        """
        member = GroupMember(0, run.project, _scope(run, group), group.name.lower(), run.id, task)
        with self._database.transaction():
            members = self.members(*member.group)
            if group.queue and len(members) > MAX_GROUP_QUEUE:
                return None
            superseded = _superseded(members, group)
            for other in members:
                other_run = self._runs.get(other.run)
                if (other in superseded or other_run.bisection) and run.may_cancel(other_run):
                    statement = "UPDATE members SET evicted_by = coalesce(evicted_by, ?) WHERE id = ?"
                    self._database.execute(statement, (run.id, other.id))
            member.id = self._table.insert(member)
        return member

    def leave(self, member_id: int) -> None:
        self._database.execute("DELETE FROM members WHERE id = ?", (member_id,))

    def members(self, project: str, scope: str, name: str) -> list[GroupMember]:
        return self._table.select("project = ? AND scope = ? AND name = ? ORDER BY id", project, scope, name)

    def members_of_run(self, run_id: int) -> list[GroupMember]:
        return self._table.select("run = ? ORDER BY id", run_id)
