"""The served repositories. Each has a clone, and one thread that does all git work on it."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from msgspec import Struct
from msgspec.structs import replace

from stoker.config.settings import Settings
from stoker.engine.request import RunRequest
from stoker.engine.threads import in_executor
from stoker.errors import StokerError, suggest
from stoker.expressions.values import Value, to_text
from stoker.git.clone import Clone, FetchError, clone_folder
from stoker.git.credentials import without_credentials
from stoker.project.workflow_set import WorkflowFile, WorkflowSet, read_workflow_set
from stoker.server.repositories.resolved_events import pull_number, resolve_event
from stoker.server.repositories.run_planner import PlannedRun, RunPlanner
from stoker.server.repositories.sources import ServedSources
from stoker.store.service.events import EventOutcome
from stoker.store.service.repositories import RepositoryState, Schedule
from stoker.store.store import Store
from stoker.workflow.triggers import TriggerEvent

Result = TypeVar("Result")

STOKER_ACTOR = "stoker[bot]"
"""The sender of events that Stoker creates. No account can have this name, so it passes no test of `github.actor`."""

log = logging.getLogger(__name__)


class DefaultBranch(Struct, frozen=True):
    """A repository's default branch as of the last fetch, with its workflow files."""

    branch: str
    sha: str
    workflow_set: WorkflowSet


class Repository:
    """One served repository. `full_name` is spelled as in the configuration, and `name` is in lower case."""

    def __init__(
        self, store: Store, settings: Settings, name: str, git_env: Callable[[str], Awaitable[dict[str, str]]]
    ) -> None:
        self.full_name = name
        self.name = name.lower()
        self.entry = settings.repos[name]
        self.clone = Clone(clone_folder(store.home, name), settings.repository_url(name), settings.git.stall_timeout)
        self.planner = RunPlanner(settings, name, self.clone, self.sources)
        self.state = RepositoryState(store.database, self.name)
        self.default_branch: DefaultBranch | None = None
        self.problem = ""
        """Why the last fetch failed."""
        self.first_fetch_tried = asyncio.Event()
        """Set once the first fetch has been tried."""
        self._home = store.home
        self._settings = settings
        self._loop = asyncio.get_running_loop()
        self._git_env = git_env
        self._thread = ThreadPoolExecutor(1, thread_name_prefix=self.name)

    async def work(self, function: Callable[[], Result]) -> Result:
        """Call `function` in the repository's git thread."""
        return await in_executor(self._thread, function)

    async def _refresh_credentials(self) -> None:
        self.clone.env = await self._git_env(self.name)

    def sources(self, request: RunRequest) -> ServedSources:
        """Return what the jobs of a run check their code out from."""

        def refresh_credentials() -> None:
            asyncio.run_coroutine_threadsafe(self._refresh_credentials(), self._loop).result()

        return ServedSources(self._home, self._settings, request, self.clone, refresh_credentials)

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    def workflows(self, event: str, workflow_set: WorkflowSet | None = None) -> list[WorkflowFile]:
        """Return the workflows that run here on `event`, from `workflow_set` or else from the default branch."""
        if workflow_set is None:
            if self.default_branch is None:
                return []
            workflow_set = self.default_branch.workflow_set
        files = workflow_set.entries.values()
        return [
            file for file in files if event in file.workflow.triggers and self.entry.runs_workflow(file.source.file)
        ]

    def _set_problem(self, problem: str) -> None:
        """Record that fetching began to fail or works again, for the log, the pages and `stoker events`."""
        if problem == self.problem:
            return
        if problem:
            log.warning("%s: %s", self.name, problem)
        else:
            log.info("%s can be fetched again", self.name)
        self.problem = problem
        self.state.set_problem(problem)

    async def update(self, since: float, pull: int = 0, default: str = "") -> None:
        """Fetch, and update the default branch and the schedules.

        The fetch is skipped if one was made after the monotonic time `since`. `pull` names a pull request to fetch too.
        Without a `default` branch, the remote is asked for it.
        """
        try:
            if pull or self.clone.updated_at < since or not self.default_branch:
                await self._refresh_credentials()
                await self.work(lambda: self.clone.update(pull))
            default_branch = await self.work(lambda: self._read_default_branch(default))
        except FetchError as error:
            self._set_problem(str(error))
            raise
        self._set_problem("")
        if default_branch is not self.default_branch:
            self.default_branch = default_branch
            self.state.set_default_branch(default_branch.branch)
            schedules = [
                Schedule(file.source.file, schedule.cron, schedule.timezone)
                for file in self.workflows("schedule")
                for schedule in file.workflow.triggers["schedule"].schedules
            ]
            self.state.set_schedules(schedules, time.time())

    def _read_default_branch(self, default: str) -> DefaultBranch:
        refs = self.clone.refs.items()
        heads = {ref.removeprefix("refs/heads/"): sha for ref, sha in refs if ref.startswith("refs/heads/")}
        if default not in heads:
            named = self.clone.fetch_default_branch()
            default = next((name for name in (named, "main", "master", *heads) if name in heads), "main")
        sha = heads.get(default, "")
        if self.default_branch and (self.default_branch.branch, self.default_branch.sha) == (default, sha):
            return self.default_branch
        try:
            return DefaultBranch(default, sha, read_workflow_set(self.clone.git, sha) if sha else WorkflowSet({}))
        except StokerError:  # the next event says what is wrong with it
            return DefaultBranch(default, sha, WorkflowSet({}))

    def _complete_payload(self, payload: dict[str, Value]) -> dict[str, Value]:
        """Add the `repository` and `sender` fields that every event from GitHub has."""
        assert self.default_branch
        owner, _, name = self.full_name.partition("/")
        description = {"name": name, "owner": {"login": owner}, "fork": False}
        description |= {"html_url": f"{self._settings.github.server_url}/{self.full_name}"}
        description |= {"clone_url": without_credentials(self.clone.url)} | self.state.description
        if isinstance(given := payload.get("repository"), dict):
            description |= given
        description |= {"default_branch": self.default_branch.branch}
        pusher = TriggerEvent("", "", payload).get("pusher", "name")
        return {"sender": {"login": pusher or STOKER_ACTOR}} | payload | {"repository": description}

    async def plan_runs(self, event: TriggerEvent, since: float) -> list[PlannedRun | EventOutcome]:
        """Fetch as `update` does, and return a planned run or a refusal for each workflow that the event concerns.

        Raises FetchError, or StokerError with the reason why the event can start nothing.
        """
        default = to_text(event.get("repository", "default_branch"))
        if f"refs/heads/{default}" not in self.clone.refs and self.default_branch:
            default = self.default_branch.branch
        await self.update(since, pull_number(event), default)
        description = event.get("repository")
        if isinstance(description, dict) and "id" in description:
            self.state.description = description
        events = [replace(event, payload=self._complete_payload(event.payload))]
        if event.name == "pull_request" and self.workflows("pull_request_target"):
            events.append(replace(events[0], name="pull_request_target"))

        def plan_all() -> list[PlannedRun | EventOutcome]:
            plans = []
            for completed in events:
                plans += self.planner.plan_runs(resolve_event(self.clone, completed))
            return plans

        return await self.work(plan_all)

    def payload(self, **fields: Value) -> dict[str, Value]:
        """Return the payload for an event that Stoker creates itself."""
        return {"repository": {"full_name": self.full_name}} | fields


def not_served_error(name: str, served_names: Collection[str]) -> StokerError:
    hint = suggest(name, served_names) or f'add [repos."{name}"] to the configuration'
    return StokerError(f"the repository '{name}' is not served here", hint)


class Repositories(Mapping[str, Repository]):
    """All served repositories, by `owner/name` in lower case."""

    def __init__(self, store: Store, settings: Settings, git_env: Callable[[str], Awaitable[dict[str, str]]]) -> None:
        self.full_names = list(settings.repos)
        """The names as the configuration spells them."""
        self._by_name = {name.lower(): Repository(store, settings, name, git_env) for name in settings.repos}

    def __getitem__(self, name: str) -> Repository:
        return self._by_name[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._by_name)

    def __len__(self) -> int:
        return len(self._by_name)

    def require(self, name: str) -> Repository:
        """Return the repository with this name, in any case. Raise StokerError if it is not served."""
        if repository := self.get(name.lower()):
            return repository
        raise not_served_error(name, self.full_names)

    def sources(self, request: RunRequest) -> ServedSources:
        return self.require(request.project).sources(request)

    async def wait_for_first_fetches(self) -> None:
        for repository in self.values():
            await repository.first_fetch_tried.wait()
