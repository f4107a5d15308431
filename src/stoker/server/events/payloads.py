"""Parses an event's payload, and extracts what is stored about the event."""

import json
import os
import re
from functools import partial

import msgspec

from stoker.errors import StokerError
from stoker.expressions.values import Value, to_text
from stoker.store.service.events import EventRecord
from stoker.wording import one_line
from stoker.workflow.triggers import TriggerEvent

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
    return _text(payload, "repository", "full_name").lower()[:200]


def _text(payload: dict[str, Value], *path: str) -> str:
    return to_text(TriggerEvent("", "", payload).get(*path))


def _short_ref(payload: dict[str, Value]) -> str:
    return _text(payload, "ref").removeprefix("refs/heads/").removeprefix("refs/tags/")


def _event_subject(payload: dict[str, Value]) -> str:
    """Return a few words that identify the event to people, such as `main 1a2b3c4` or `#7 1a2b3c4`."""
    text = partial(_text, payload)
    number = text("pull_request", "number") or text("issue", "number") or text("number")
    has_workflow_file = isinstance(payload.get("workflow"), str)
    workflow = os.path.basename(text("workflow")) if has_workflow_file else text("workflow_run", "name")
    words = [
        number and f"#{number}",
        workflow,
        text("schedule"),
        _short_ref(payload) or text("release", "tag_name"),
        (text("pull_request", "head", "sha") or text("after") or text("workflow_run", "head_sha"))[:7],
    ]
    return one_line(" ".join(word[:200] for word in words))[:200]


def event_target(name: str, payload: dict[str, Value]) -> str:
    """Return a push's branch or tag, a pull request's number, or a schedule's file and cron. Otherwise return ""."""
    if name == "push":
        return _short_ref(payload)[:200]
    if name == "pull_request":
        return (_text(payload, "pull_request", "number") or _text(payload, "number"))[:200]
    if name == "schedule":
        return f"{_text(payload, 'workflow')} {_text(payload, 'schedule')}"
    return ""


def updated_target(record: EventRecord) -> tuple[str, str] | None:
    """Return a key for the ref or pull request to which the event brings a new commit, if it brings one."""
    if (record.name, record.action) not in _UPDATES:
        return None
    return record.name, record.target


def make_event_record(delivery: str, name: str, payload: dict[str, Value]) -> EventRecord:
    return EventRecord(
        delivery=delivery,
        repository=repository_name(payload),
        name=name,
        action=to_text(payload.get("action"))[:64],
        subject=_event_subject(payload),
        target=event_target(name, payload),
    )
