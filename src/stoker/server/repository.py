"""One served repository: its clone, and the one thread that works on it."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from msgspec import Struct
from msgspec.structs import replace

from stoker.config.settings import Settings
from stoker.engine.request import RunRequest
from stoker.engine.threads import in_executor
from stoker.errors import StokerError
from stoker.expressions.values import Value, to_text
from stoker.git.clone import Clone, FetchError, folder_of
from stoker.git.credentials import without_credentials
from stoker.server.occasions import occasion_of, pull_number
from stoker.server.shelf import Entry, Shelf, shelf_at
from stoker.server.sources import ServedSources
from stoker.server.starts import Start, Starter
from stoker.store.service.events import Outcome
from stoker.store.service.repositories import Cron, Watched
from stoker.store.store import Store
from stoker.workflow.triggers import Event

Result = TypeVar("Result")

OWN_ACTOR = "stoker[bot]"
"""The sender of what Stoker finds by itself. No account can have that name, so it passes no test of `github.actor`."""

log = logging.getLogger(__name__)


class Survey(Struct, frozen=True):
    """The default branch."""

    branch: str
    sha: str
    shelf: Shelf


class Repository:
    def __init__(
        self, store: Store, settings: Settings, name: str, git_env: Callable[[str], Awaitable[dict[str, str]]]
    ) -> None:
        self.full_name = name
        self.name = name.lower()
        self.entry = settings.repos[name]
        self.clone = Clone(folder_of(store.home, name), settings.url_of(name), settings.git.stall_timeout)
        self.starter = Starter(settings, name, self.clone, self.sources)
        self.watched = Watched(store.database, self.name)
        self.survey: Survey | None = None
        self.problem = ""
        """Why the last fetch failed."""
        self.looked = asyncio.Event()
        """Set once the first fetch has been tried."""
        self._home = store.home
        self._settings = settings
        self._loop = asyncio.get_running_loop()
        self._git_env = git_env
        self._thread = ThreadPoolExecutor(1, thread_name_prefix=self.name)

    async def work(self, function: Callable[[], Result]) -> Result:
        return await in_executor(self._thread, function)

    async def _sign_in(self) -> None:
        self.clone.env = await self._git_env(self.name)

    def sources(self, request: RunRequest) -> ServedSources:
        def sign_in() -> None:
            asyncio.run_coroutine_threadsafe(self._sign_in(), self._loop).result()

        return ServedSources(self._home, self._settings, request, self.clone, sign_in)

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    def workflows(self, event: str, shelf: Shelf | None = None) -> list[Entry]:
        """Those that run here on that event: of one commit, or else of the default branch."""
        shelf = shelf or (self.survey.shelf if self.survey else None)
        entries = shelf.entries.values() if shelf else ()
        return [one for one in entries if event in one.workflow.triggers and self.entry.selects(one.source.file)]

    def _note_problem(self, problem: str) -> None:
        """Tells the log, and through the store the pages and `stoker events`, when the state of fetching changes."""
        if problem == self.problem:
            return
        if problem:
            log.warning("%s: %s", self.name, problem)
        else:
            log.info("%s can be fetched again", self.name)
        self.problem = problem
        self.watched.set_problem(problem)

    async def update(self, since: float, pull: int = 0, default: str = "") -> None:
        """Fetches, unless that was done after `since`, a reading of the monotonic clock.

        With no `default` branch given, the remote is asked for it.
        """
        try:
            if pull or self.clone.updated_at < since or not self.survey:
                await self._sign_in()
                await self.work(lambda: self.clone.update(pull))
            survey = await self.work(lambda: self._survey(default))
        except FetchError as error:
            self._note_problem(str(error))
            raise
        self._note_problem("")
        if survey is not self.survey:
            self.survey = survey
            self.watched.set_default_branch(survey.branch)
            crons = [
                Cron(one.source.file, schedule.cron, schedule.timezone)
                for one in self.workflows("schedule")
                for schedule in one.workflow.triggers["schedule"].schedules
            ]
            self.watched.set_schedules(crons, time.time())

    def _survey(self, default: str) -> Survey:
        refs = ((ref.partition("refs/heads/"), sha) for ref, sha in self.clone.refs.items())
        heads = {name: sha for (other, _, name), sha in refs if not other}
        if default not in heads:
            named = self.clone.remote_default()
            default = next((name for name in (named, "main", "master", *heads) if name in heads), "main")
        sha = heads.get(default, "")
        if self.survey and (self.survey.branch, self.survey.sha) == (default, sha):
            return self.survey
        try:
            return Survey(default, sha, shelf_at(self.clone.git, sha) if sha else Shelf({}))
        except StokerError:  # the next event says what is wrong with it
            return Survey(default, sha, Shelf({}))

    def _filled(self, payload: dict[str, Value]) -> dict[str, Value]:
        """With what every event of GitHub's has."""
        assert self.survey
        owner, _, name = self.full_name.partition("/")
        about = {"name": name, "owner": {"login": owner}, "fork": False}
        about |= {"html_url": f"{self._settings.github.server_url}/{self.full_name}"}
        about |= {"clone_url": without_credentials(self.clone.url)} | self.watched.about
        about |= given if isinstance(given := payload.get("repository"), dict) else {}
        about |= {"default_branch": self.survey.branch}
        pusher = Event("", "", payload).get("pusher", "name")
        return {"sender": {"login": pusher or OWN_ACTOR}} | payload | {"repository": about}

    async def decide(self, event: Event, since: float) -> list[Start | Outcome]:
        """`since` is as for `update`. Raises FetchError, or StokerError with the reason why nothing starts."""
        default = to_text(event.get("repository", "default_branch"))
        if f"refs/heads/{default}" not in self.clone.refs and self.survey:
            default = self.survey.branch
        await self.update(since, pull_number(event), default)
        if isinstance(about := event.get("repository"), dict) and "id" in about:
            self.watched.about = about
        event = replace(event, payload=self._filled(event.payload))
        events = [event, *([replace(event, name="pull_request_target")] if event.name == "pull_request" else [])]
        if not self.workflows("pull_request_target"):
            del events[1:]
        return await self.work(
            lambda: [one for each in events for one in self.starter.decide(occasion_of(self.clone, each))]
        )

    def payload(self, **particular: Value) -> dict[str, Value]:
        """For an event that Stoker makes itself."""
        return {"repository": {"full_name": self.full_name}} | particular
