"""Keeps what can be known of a job's environment only while its steps run."""

import time
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from stoker.installed.search import VARIABLES
from stoker.results.environment import Kind
from stoker.worker.environment import JobEnvironment

_CLOCK_TICK = 0.004
"""Linux stamps files by a clock that lags by up to so many seconds."""


class _StepStart(NamedTuple):
    number: int
    time: float
    choices: str
    """The values of the variables that choose a Python or a toolkit."""


class JobRecorder:
    """Is told of a job's steps, actions and checkouts as they happen."""

    def __init__(self, env: JobEnvironment, own_repository: str) -> None:
        self.commits: dict[Kind, dict[str, str]] = {"action": {}, "checkout": {}, "workflow": {}}
        self.checkout_folders: set[str] = set()
        self.stopped_in_step: int | None = None
        """The first step that failed or was cancelled."""
        self.is_reported = False
        self._env = env
        self._own_repository = own_repository
        self._starts: list[_StepStart] = []

    def _choices(self) -> str:
        return ":".join([*self._env.path, *(self._env.workflow.get(name, "") for name in VARIABLES)])

    def step_started(self, number: int) -> None:
        self._starts.append(_StepStart(number, time.time(), self._choices()))

    def step_stopped_job(self, number: int) -> None:
        self.stopped_in_step = self.stopped_in_step or number

    def note_commit(self, kind: Kind, repository: str, ref: str, commit: str) -> None:
        """Note the commit of another repository. A second commit of the same one is named by its ref."""
        if not f"/{repository}".lower().endswith(f"/{self._own_repository}".lower()):
            commits = self.commits[kind]
            commits[repository if commits.get(repository, commit) == commit else f"{repository}@{ref}"] = commit

    def note_checkout(self, folder: Path, repository: str, ref: str, commit: str) -> None:
        self.checkout_folders.add(str(folder))
        self.note_commit("checkout", repository, ref, commit)

    def step_at(self, moment: float) -> int:
        """Return the last step that had started when a file was written, or 0."""
        for start in reversed(self._starts):
            if start.time <= moment + _CLOCK_TICK:
                return start.number
        return 0

    def step_that_chose(self, spellings: Collection[str]) -> int:
        """Return the step that put a folder on PATH or in another variable, or 0 if the job began with it."""
        if not any(folder in self._choices() for folder in spellings):
            return 0
        without = (start for start in reversed(self._starts) if not any(name in start.choices for name in spellings))
        return next((start.number for start in without), 0)
