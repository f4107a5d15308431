"""Creates and updates check runs on GitHub."""

import posixpath

from msgspec import Struct

from stoker.github.access import GitHubAccess
from stoker.github.errors import GitHubRefusedError
from stoker.protocol.events import Annotation
from stoker.server.github.content import ReportContent
from stoker.server.github.markdown import clip
from stoker.store.service.outbox import Outbox, OutboxEntry
from stoker.wording import format_utc_time, one_line, strip_escapes

APPROVE = "approve"
_ANNOTATIONS_PER_REQUEST = 50
_BUTTON = {"label": "Approve", "description": "Run this commit on your machines", "identifier": APPROVE}
_JOB_BUTTON = _BUTTON | {"description": "Let this job use its environment"}


class _Output(Struct):
    annotations_count: int


class _CheckRun(Struct):
    id: int
    external_id: str | None
    output: _Output


class _CheckRunList(Struct):
    check_runs: list[_CheckRun]


def _annotation_body(annotation: Annotation) -> dict[str, object]:
    """Convert an annotation for GitHub, which needs a location. Its own runners default to line 1 of `.github` too."""
    line = annotation.line or 1
    end_line = max(annotation.end_line or line, line)
    body: dict[str, object] = {
        "path": clip(posixpath.normpath(one_line(annotation.file) or ".github"), 1000),
        "start_line": line,
        "end_line": end_line,
        "annotation_level": "failure" if annotation.level == "error" else annotation.level,
        "message": clip(strip_escapes(annotation.message).strip() or annotation.level, 64_000),
    }
    if annotation.column and end_line == line:
        body |= {
            "start_column": annotation.column,
            "end_column": max(annotation.end_column or annotation.column, annotation.column),
        }
    if title := one_line(annotation.title):
        body["title"] = clip(title, 255)
    return body


def _check_run_body(
    entry: OutboxEntry, content: ReportContent, batch: list[Annotation], is_last: bool
) -> dict[str, object]:
    """Build one request. The conclusion goes with the last annotations, so whoever waits for it finds them all."""
    output: dict[str, object] = {"title": clip(content.title, 255), "summary": content.summary}
    body: dict[str, object] = {"name": entry.name, "external_id": entry.mark, "details_url": content.url}
    if content.started_at:
        body["started_at"] = format_utc_time(content.started_at)
    if batch:
        output["annotations"] = list(map(_annotation_body, batch))
    if content.text and is_last:
        output["text"] = content.text
    if content.is_over and is_last:
        body |= {"status": "completed", "conclusion": content.state}
        if content.finished_at:
            body["completed_at"] = format_utc_time(content.finished_at)
    else:
        body["status"] = "queued" if content.state == "queued" else "in_progress"
    if entry.kind == "approval":
        body["actions"] = [_JOB_BUTTON if entry.job else _BUTTON]
    return body | {"output": output}


async def _find_check_run(access: GitHubAccess, entry: OutboxEntry) -> _CheckRun | None:
    if entry.remote:
        try:
            reply = await access.send(entry.repository, "GET", f"check-runs/{entry.remote}")
            return reply.decode(_CheckRun)
        except GitHubRefusedError as error:
            if error.code != 404:  # it was deleted, or was a commit status before the App was set up
                raise
    query = {"check_name": entry.name, "filter": "all"}
    async for page in access.pages(entry.repository, f"commits/{entry.sha}/check-runs", query):
        for found in page.decode(_CheckRunList).check_runs:
            if found.external_id == entry.mark:
                return found
    return None


async def send_check(access: GitHubAccess, outbox: Outbox, entry: OutboxEntry, content: ReportContent) -> None:
    """Bring an entry's check run up to date.

    If an earlier request is in doubt, GitHub is first asked what it has. Repeating the request blindly could create a
    second check run, or add annotations twice.
    """
    if entry.in_doubt:
        found = await _find_check_run(access, entry)
        remote, sent = (found.id, found.output.annotations_count) if found else (0, 0)
        outbox.change(entry, remote=remote, annotations=sent, in_doubt=False)
    while True:
        unsent = content.annotations[entry.annotations :]
        batch, is_last = unsent[:_ANNOTATIONS_PER_REQUEST], len(unsent) <= _ANNOTATIONS_PER_REQUEST
        body = _check_run_body(entry, content, batch, is_last)
        outbox.change(entry, in_doubt=True)
        if entry.remote:
            reply = await access.send(entry.repository, "PATCH", f"check-runs/{entry.remote}", body)
        else:
            reply = await access.send(entry.repository, "POST", "check-runs", body | {"head_sha": entry.sha})
        sent = entry.annotations + len(batch)
        outbox.change(entry, remote=reply.decode(_CheckRun).id, annotations=sent, in_doubt=False)
        if is_last:
            return
