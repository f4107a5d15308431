"""Parses an event's payload, and extracts what is stored about the event."""

import json
import os
import re

import msgspec

from stoker.errors import StokerError
from stoker.expressions.values import Value, to_text
from stoker.store.service.events import EventRecord
from stoker.wording import one_line
from stoker.workflow.triggers import Event

_UPDATES = {("push", ""), *(("pull_request", action) for action in ("opened", "reopened", "synchronize", "closed"))}
"""The event names and actions that change the commit of a ref or a pull request."""

_LONG_NUMBER = re.compile(rb"[-:,\[\s]\d{19}")


def _parse_integer(digits: str) -> float:
    """Parse an integer. As in expressions, one that may not fit in 64 bits becomes a float."""
    return int(digits) if len(digits) < 19 else float(digits)


def parse_payload(body: bytes) -> dict[str, Value]:
    try:
        payload = msgspec.json.decode(body, type=dict)
        return json.loads(body, parse_int=_parse_integer) if _LONG_NUMBER.search(body) else payload
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise StokerError(f"the body is not a JSON object: {error}") from None


def repository_name(payload: dict[str, Value]) -> str:
    """Return the payload's `owner/name` in lower case, or "" if it names no repository."""
    return to_text(Event("", "", payload).get("repository", "full_name")).lower()[:200]


def event_subject(payload: dict[str, Value]) -> str:
    """Return a few words that identify the event, such as `main 1a2b3c4` or `#7 1a2b3c4`.

    For a push the first word is the ref, and for a pull request it is the number: see `updated_target`.
    """

    def text(*path: str) -> str:
        return to_text(Event("", "", payload).get(*path))

    number = text("pull_request", "number") or text("issue", "number") or text("number")
    has_workflow_file = isinstance(payload.get("workflow"), str)
    workflow = os.path.basename(text("workflow")) if has_workflow_file else text("workflow_run", "name")
    words = [
        number and f"#{number}",
        workflow,
        text("schedule"),
        text("ref").removeprefix("refs/heads/").removeprefix("refs/tags/") or text("release", "tag_name"),
        (text("pull_request", "head", "sha") or text("after") or text("workflow_run", "head_sha"))[:7],
    ]
    return one_line(" ".join(word[:200] for word in words))[:200]


def updated_target(record: EventRecord) -> tuple[str, str] | None:
    """Return a key for the ref or pull request to which the event brings a new commit, if it brings one."""
    if (record.name, record.action) not in _UPDATES:
        return None
    return record.name, record.subject.partition(" ")[0]


def make_event_record(delivery: str, name: str, payload: dict[str, Value]) -> EventRecord:
    action, subject = to_text(payload.get("action"))[:64], event_subject(payload)
    return EventRecord(
        delivery=delivery, repository=repository_name(payload), name=name, action=action, subject=subject
    )
