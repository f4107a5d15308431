"""Finds and records how long items take: through the job API inside a job, and otherwise in the local store."""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from stoker.errors import MachineError, StokerError
from stoker.items.times_file import read_times_file
from stoker.protocol import job_api
from stoker.results.item_matching import match_items
from stoker.transport import job_calls

if TYPE_CHECKING:
    from stoker.store.results.item_times import ItemTimeStore

_OTHER_CI_VARIABLES = ("GITHUB_ACTIONS", "GITLAB_CI", "BUILDKITE", "JENKINS_URL", "CIRCLECI")

log = logging.getLogger(__name__)


def _plain_name(item: str) -> str:
    """Return the item without a leading `./`, and without the workspace, which differs from job to job."""
    workspace = os.environ.get("GITHUB_WORKSPACE") or os.getcwd()
    return item.removeprefix(f"{workspace}/").removeprefix("./")


@contextmanager
def _local_times() -> Iterator["ItemTimeStore"]:
    """These imports are late because the Python that a job is given may have no SQLite."""
    from stoker.config.files import home
    from stoker.project.location import find_project
    from stoker.store.results.item_times import ItemTimeStore, TimesUser
    from stoker.store.store import Store

    with Store(home()) as store:
        yield ItemTimeStore(store.database, TimesUser(find_project().key))


def has_shared_times() -> bool:
    """Return False in a job that Stoker's engine does not run. Its siblings may be on machines with other stores."""
    folder = os.environ.get(job_calls.VARIABLE)
    return not any(map(os.environ.get, _OTHER_CI_VARIABLES)) if folder is None else bool(folder)


def _measured(names: list[str], command: str) -> dict[str, float]:
    if folder := os.environ.get(job_calls.VARIABLE):
        return job_calls.call(Path(folder), job_api.GetItemTimes(names, command), dict[str, float])
    if job_calls.VARIABLE in os.environ or not (command or has_shared_times()):
        return {}
    with _local_times() as times:
        return times.for_command(names, command) if command else times.for_split(names)


def read_times(items: Sequence[str], file: Path | None, command: str = "") -> dict[str, float]:
    """Return the seconds of those items whose time is known: from `file` alone if it is given, or else as measured.

    `command` is the template that `stoker parallel` runs. The times then only decide an order, so a fault of the store
    is a warning. Without it they are the same for all legs of a run, and any failure to get them raises StokerError.
    """
    names = {item: _plain_name(item) for item in items}
    if file:
        given = read_times_file(file)
        times = match_items(names.values(), given)
        exact = {item: given[item] for item in items if item in given}
        return {item: times[name] for item, name in names.items() if name in times} | exact
    try:
        times = _measured(list(dict.fromkeys(names.values())), command)
    except (StokerError, OSError) as error:
        if not command:
            raise MachineError(f"cannot get the times of the items: {error}", "try again, or pass --times") from None
        log.warning("warning: cannot get the times of the items: %s", error)
        return {}
    return {item: times[name] for item, name in names.items() if name in times}


def settle_shard(items: Sequence[str], shard: list[str]) -> list[str]:
    """Tell a job's engine of its shard, and return the items to run. These differ only in a bisection."""
    if not (folder := os.environ.get(job_calls.VARIABLE)):
        return shard
    computed = [_plain_name(item) for item in shard]
    try:
        request = job_api.SettleShard([_plain_name(item) for item in items], computed)
        settled = job_calls.call(Path(folder), request, list[str])
    except (StokerError, OSError) as error:
        log.warning("warning: cannot record the shard: %s", error)
        return shard
    names = set(settled)
    return shard if settled == computed else sorted(item for item in items if _plain_name(item) in names)


def record_times(times: Mapping[str, float], command: str) -> None:
    """Keep how long the template `command` took for each item. A failure to do so is only a warning."""
    if not times:
        return
    try:
        by_name = {_plain_name(item): seconds for item, seconds in times.items()}
        if folder := os.environ.get(job_calls.VARIABLE):
            job_calls.call(Path(folder), job_api.SaveItemTimes(by_name, command), type(None))
        elif job_calls.VARIABLE not in os.environ:
            with _local_times() as stored:
                stored.record(by_name, command)
    except (StokerError, OSError) as error:
        log.warning("warning: cannot record the times of the items: %s", error)
