"""Tracks which concurrency groups the tasks of one engine have joined."""

from typing import NamedTuple, Protocol

from stoker.engine.tasks import Task
from stoker.store.history.records import RunRecord
from stoker.store.scheduling.concurrency_groups import ConcurrencyGroupStore, GroupMember


class GroupedRun(Protocol):
    """A run whose tasks join concurrency groups."""

    record: RunRecord

    def on_group_changed(self, task: Task, group_index: int, member: GroupMember, holder: GroupMember) -> None:
        """Called when `task.groups[group_index]` has changed. `member` is the task, and `holder` has the group."""


class _Membership(NamedTuple):
    run: GroupedRun
    task: Task
    group_index: int


class GroupMemberships:
    def __init__(self, groups: ConcurrencyGroupStore) -> None:
        self._groups = groups
        self._by_member_id: dict[int, _Membership] = {}
        self._members: dict[Task, list[GroupMember]] = {}
        self._changed_groups: dict[tuple[str, str, str], None] = {}

    def __bool__(self) -> bool:
        return bool(self._members)

    def join(self, run: GroupedRun, task: Task) -> bool:
        """Join the task's next group. Return False if the group's queue is full."""
        member = self._groups.join(run.record, task.key, task.groups[task.admitted])
        if member:
            self.track(run, task, member)
        return member is not None

    def track(self, run: GroupedRun, task: Task, member: GroupMember) -> None:
        """Follow a membership that is already in the store."""
        members = self._members.setdefault(task, [])
        self._by_member_id[member.id] = _Membership(run, task, len(members))
        members.append(member)
        self._changed_groups[member.group] = None

    def leave(self, task: Task) -> None:
        for member in self._members.pop(task, ()):
            self._groups.leave(member.id)
            del self._by_member_id[member.id]
            self._changed_groups[member.group] = None

    def leave_all(self, run: GroupedRun) -> None:
        for membership in list(self._by_member_id.values()):
            if membership.run is run:
                self.leave(membership.task)

    def invalidate(self) -> None:
        """Treat every group as changed, since another process may have joined or left it."""
        for members in self._members.values():
            for member in members:
                self._changed_groups[member.group] = None

    def notify_changed(self) -> bool:
        """Notify the runs that have a task in a group that has changed. Return True if any group had changed."""
        changed, self._changed_groups = self._changed_groups, {}
        for group in changed:
            members = self._groups.members(*group)
            for member in members:
                if membership := self._by_member_id.get(member.id):
                    membership.run.on_group_changed(membership.task, membership.group_index, member, members[0])
        return bool(changed)
