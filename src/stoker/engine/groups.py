"""The places that one engine's tasks have in concurrency groups."""

from typing import TYPE_CHECKING

from stoker.engine.tasks import Task
from stoker.store.scheduling.concurrency_groups import Groups, Member

if TYPE_CHECKING:
    from stoker.engine.run import ActiveRun


class Memberships:
    def __init__(self, groups: Groups) -> None:
        self._groups = groups
        self._places: dict[int, tuple[ActiveRun, Task, int]] = {}
        """By member: its run, its task, and which of that task's groups it is in."""
        self._members: dict[Task, list[Member]] = {}
        self._changed: dict[tuple[str, str, str], None] = {}

    def __bool__(self) -> bool:
        return bool(self._members)

    def join(self, run: "ActiveRun", task: Task) -> bool:
        """Takes the task's next group. Says whether there was room."""
        if member := self._groups.join(run.record, task.key, task.groups[task.admitted]):
            self.take_up(run, task, member)
        return member is not None

    def take_up(self, run: "ActiveRun", task: Task, member: Member) -> None:
        own = self._members.setdefault(task, [])
        self._places[member.id] = (run, task, len(own))
        own.append(member)
        self._changed[member.group] = None

    def leave(self, task: Task) -> None:
        for member in self._members.pop(task, ()):
            self._groups.leave(member.id)
            del self._places[member.id]
            self._changed[member.group] = None

    def leave_all(self, run: "ActiveRun") -> None:
        for task in [task for one, task, _ in self._places.values() if one is run]:
            self.leave(task)

    def doubt_all(self) -> None:
        """Another process may have joined or left any of them."""
        self._changed |= {one.group: None for own in self._members.values() for one in own}

    def review(self) -> bool:
        """Tells each task in a group that has changed where it stands. Says whether there was any."""
        changed, self._changed = self._changed, {}
        for group in changed:
            members = self._groups.members(*group)
            for member in members:
                if member.id in self._places:
                    run, task, place = self._places[member.id]
                    run.stands(task, place, member, members[0])
        return bool(changed)
