"""Brings a check run up to date."""

import posixpath
from datetime import UTC, datetime

from msgspec import Struct

from stoker.github.access import Access
from stoker.github.calls import read
from stoker.github.client import RefusedError
from stoker.protocol.events import Annotation
from stoker.server.github.content import Content
from stoker.server.github.markdown import clip
from stoker.store.service.outbox import Entry, Outbox
from stoker.wording import one_line, plain

APPROVE = "approve"
_BATCH = 50
_BUTTON = {"label": "Approve", "description": "Run this commit on your machines", "identifier": APPROVE}
_JOB_BUTTON = _BUTTON | {"description": "Let this job use its environment"}


class _Output(Struct):
    annotations_count: int


class _CheckRun(Struct):
    id: int
    external_id: str | None
    output: _Output


class _Listed(Struct):
    check_runs: list[_CheckRun]


def _stamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def annotation(one: Annotation) -> dict[str, object]:
    """GitHub wants a place for each. Those of its own runners that have none are at the first line of `.github`."""
    line = one.line or 1
    end_line = max(one.end_line or line, line)
    body: dict[str, object] = {
        "path": clip(posixpath.normpath(one_line(one.file) or ".github"), 1000),
        "start_line": line,
        "end_line": end_line,
        "annotation_level": "failure" if one.level == "error" else one.level,
        "message": clip(plain(one.message).strip() or one.level, 64_000),
    }
    if one.column and end_line == line:
        body |= {"start_column": one.column, "end_column": max(one.end_column or one.column, one.column)}
    if title := one_line(one.title):
        body["title"] = clip(title, 255)
    return body


def _body(entry: Entry, content: Content, batch: list[Annotation], is_last: bool) -> dict[str, object]:
    """The conclusion comes with the last annotations, so that whoever waits for it finds them all."""
    output: dict[str, object] = {"title": clip(content.title, 255), "summary": content.summary}
    body: dict[str, object] = {"name": entry.name, "external_id": entry.mark, "details_url": content.url}
    if content.started_at:
        body["started_at"] = _stamp(content.started_at)
    if batch:
        output["annotations"] = list(map(annotation, batch))
    if content.text and is_last:
        output["text"] = content.text
    if content.is_over and is_last:
        body |= {"status": "completed", "conclusion": content.state}
        body |= {"completed_at": _stamp(content.finished_at)} if content.finished_at else {}
    else:
        body["status"] = "queued" if content.state == "queued" else "in_progress"
    if entry.kind == "approval":
        body["actions"] = [_JOB_BUTTON if entry.job else _BUTTON]
    return body | {"output": output}


async def _look_up(access: Access, entry: Entry) -> _CheckRun | None:
    if entry.remote:
        try:
            return read(await access.send(entry.repository, "GET", f"check-runs/{entry.remote}"), _CheckRun)
        except RefusedError as error:
            if error.code != 404:  # it was deleted, or was a commit status before the App was set up
                raise
    query = {"check_name": entry.name, "filter": "all"}
    async for page in access.pages(entry.repository, f"commits/{entry.sha}/check-runs", query):
        for found in read(page, _Listed).check_runs:
            if found.external_id == entry.mark:
                return found
    return None


async def send_check(access: Access, outbox: Outbox, entry: Entry, content: Content) -> None:
    """GitHub would make a second check run, or add annotations twice; so after a doubt it is asked what it has."""
    if entry.in_doubt:
        found = await _look_up(access, entry)
        remote, sent = (found.id, found.output.annotations_count) if found else (0, 0)
        outbox.change(entry, remote=remote, annotations=sent, in_doubt=False)
    while True:
        left = content.annotations[entry.annotations :]
        batch, is_last = left[:_BATCH], len(left) <= _BATCH
        body = _body(entry, content, batch, is_last)
        outbox.change(entry, in_doubt=True)
        if entry.remote:
            reply = await access.send(entry.repository, "PATCH", f"check-runs/{entry.remote}", body)
        else:
            reply = await access.send(entry.repository, "POST", "check-runs", body | {"head_sha": entry.sha})
        sent = entry.annotations + len(batch)
        outbox.change(entry, remote=read(reply, _CheckRun).id, annotations=sent, in_doubt=False)
        if is_last:
            return
