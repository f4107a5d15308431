"""Works out which job GitHub has given a runner, and whether it may run. No I/O."""

from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from typing import Literal

from stoker.config.scale_sets import ForkRule
from stoker.expressions.values import Value, to_text
from stoker.protocol.github_runner import GitHubJob
from stoker.worker.environment import github_variables
from stoker.worker.github_runner.job_message import HIDDEN, JobMessage
from stoker.workflow import triggers
from stoker.workflow.triggers import TriggerEvent

_Origin = Literal["served", "fork_event", "fork"]
_REQUIRED = ("GITHUB_REPOSITORY", "GITHUB_EVENT_NAME")
_MAX_TEXT = 1000


def _number(value: Value) -> int:
    text = to_text(value)
    return int(text) if text.isascii() and text.isdecimal() and len(text) < 19 else 0


def _time(text: str) -> float:
    with suppress(ValueError, OverflowError):
        return datetime.fromisoformat(text).timestamp()
    return 0


class OfferedJob:
    """A job that has not begun, as its hook's variables and its event's payload describe it."""

    def __init__(self, variables: Mapping[str, str], payload: Value) -> None:
        self._variables = variables
        self._is_readable = isinstance(payload, dict) and all(map(variables.get, _REQUIRED))
        given = TriggerEvent(self._github("event_name"), self._github("ref"), {})
        if isinstance(payload, dict):
            given.payload.update(payload)
        # A payload that names no repository must not make a deleted fork, which has no name either, look the same.
        repository = given.get("repository")
        named = {"full_name": self._github("repository")}
        given.payload["repository"] = repository | named if isinstance(repository, dict) else named
        self._event = given

    @classmethod
    def in_message(cls, message: JobMessage) -> "OfferedJob":
        """Return the job as the runner's log shows it, where a secret may hide any part."""
        github = message.context("github") | {"job": message.system_variable("system.github.job")}
        return cls(github_variables(github), github.get("event"))

    @property
    def is_surely_a_forks(self) -> bool:
        """Whether it is a fork's pull request to a public repository, and no secret has made it look like one."""
        event, head = self._event, self._event.get("pull_request", "head")
        is_deleted = isinstance(head, dict) and head.get("repo", HIDDEN) is None
        is_head_known = is_deleted or bool(self._text("pull_request", "head", "repo", "full_name"))
        is_base_known = self._is_readable and self._github("repository") != HIDDEN
        is_public = event.get("repository", "private") is False
        return is_head_known and is_base_known and is_public and triggers.is_from_fork(event)

    def _github(self, name: str) -> str:
        return self._variables.get(f"GITHUB_{name.upper()}", "")[:_MAX_TEXT]

    def _text(self, *path: str) -> str:
        value = self._event.get(*path)
        return value[:_MAX_TEXT] if isinstance(value, str) else ""

    @property
    def _origin(self) -> _Origin:
        event = self._event
        if triggers.is_from_fork(event):
            return "fork"
        if event.ref.startswith("refs/pull/") and not event.name.startswith("pull_request"):
            return "fork"  # nothing says whose pull request it is
        return "fork_event" if triggers.is_caused_by_fork(event) else "served"

    def refusal(self, forks: ForkRule) -> str:
        """Return why the job may not run, or an empty string if it may."""
        event, origin = self._event, self._origin
        if not self._is_readable:
            return "the job was refused, since its repository or its event cannot be read"
        if forks is True or event.get("repository", "private") is True:
            return ""
        refused = "the job was refused, since its repository is public and"
        if origin == "fork":
            return f"{refused} it comes from a fork; the scale set's 'forks = true' would allow that"
        if origin == "fork_event" and not forks:
            allowing = 'forks = "own-workflows"'
            return f"{refused} a fork caused its {event.name} event; the scale set's '{allowing}' would allow that"
        if not event.name.startswith("pull_request") and not event.ref.startswith(("refs/heads/", "refs/tags/")):
            return f"{refused} it runs on no branch or tag; the scale set's 'forks = true' would allow that"
        return ""

    def describe(self, message: JobMessage) -> GitHubJob:
        event, repository = self._event, self._github("repository")
        workflow = self._github("workflow_ref").partition("@")[0]
        base_ref = self._text("pull_request", "base", "ref") or self._text("merge_group", "base_ref")
        return GitHubJob(
            repository=repository,
            run_id=_number(self._github("run_id")),
            name=message.text("jobDisplayName")[:_MAX_TEXT] or self._github("job"),
            file=workflow.removeprefix(f"{repository}/"),
            event=event.name,
            run_number=_number(self._github("run_number")),
            run_attempt=_number(self._github("run_attempt")) or 1,
            workflow=self._github("workflow"),
            key=self._github("job"),
            matrix=message.context("matrix") or None,
            check_run_id=_number(message.context("job").get("check_run_id")),
            ref=event.ref,
            branch=triggers.qualified_branch_of(event)[:_MAX_TEXT],
            default_branch=self._text("repository", "default_branch"),
            sha=self._github("sha"),
            actor=self._github("actor"),
            author=self._text("head_commit", "author", "name") or self._text("pull_request", "user", "login"),
            commit_message=self._text("head_commit", "message"),
            commit_time=_time(self._text("head_commit", "timestamp")),
            pull_request=_number(event.get("pull_request", "number")),
            pull_title=self._text("pull_request", "title"),
            pull_head=self._text("pull_request", "head", "sha"),
            base_branch=base_ref.removeprefix("refs/heads/"),
            base_sha=self._text("pull_request", "base", "sha") or self._text("merge_group", "base_sha"),
            origin="fork" if triggers.runs_dependabots_branch(event) else self._origin,
        )
