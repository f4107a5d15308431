"""What is read of an event before it is stored."""

import json
import os
import re

import msgspec

from stoker.errors import StokerError
from stoker.expressions.values import Value, to_text
from stoker.store.service.events import EventRecord
from stoker.wording import one_line
from stoker.workflow.triggers import Event

_LONG_NUMBER = re.compile(rb"[-:,\[\s]\d{19}")


def _number(digits: str) -> float:
    """As in an expression, one that 64 bits cannot hold is a float."""
    return int(digits) if len(digits) < 19 else float(digits)


def read_payload(body: bytes) -> dict[str, Value]:
    try:
        payload = msgspec.json.decode(body, type=dict)
        return json.loads(body, parse_int=_number) if _LONG_NUMBER.search(body) else payload
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise StokerError(f"the body is not a JSON object: {error}") from None


def repository_of(payload: dict[str, Value]) -> str:
    return to_text(Event("", "", payload).get("repository", "full_name")).lower()[:200]


def subject_of(payload: dict[str, Value]) -> str:
    """A few words by which people know the event."""

    def text(*path: str) -> str:
        return to_text(Event("", "", payload).get(*path))

    number = text("pull_request", "number") or text("issue", "number") or text("number")
    words = [
        number and f"#{number}",
        os.path.basename(text("workflow"))
        if isinstance(payload.get("workflow"), str)
        else text("workflow_run", "name"),
        text("schedule"),
        text("ref").removeprefix("refs/heads/").removeprefix("refs/tags/") or text("release", "tag_name"),
        (text("pull_request", "head", "sha") or text("after") or text("workflow_run", "head_sha"))[:7],
    ]
    return one_line(" ".join(word[:200] for word in words))[:200]


def record_of(delivery: str, name: str, payload: dict[str, Value]) -> EventRecord:
    action, subject = to_text(payload.get("action"))[:64], subject_of(payload)
    return EventRecord(delivery=delivery, repository=repository_of(payload), name=name, action=action, subject=subject)
