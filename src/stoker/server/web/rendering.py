"""Renders the templates, and defines the filters and labels that they use."""

import hashlib
import secrets
import time
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

import jinja2
from starlette.requests import Request

from stoker import __version__, wording
from stoker.expressions.values import to_text
from stoker.server.web.auth.access import SIGN_IN_ENDED
from stoker.server.web.auth.refused_forms import refused_form
from stoker.server.web.views.links import benchmark_anchor, log_address, source_address, web_address
from stoker.store.history.records import JobRecord, RunRecord, StepRecord
from stoker.verdicts.explanations import short_commit

STATIC = Path(__file__).with_name("static")
_TEMPLATES = Path(__file__).with_name("templates")
STATE_LABELS = {
    "failure": "failed",
    "cancelled": "cancelled",
    "in_progress": "running",
    "queued": "queued",
    "success": "passed",
    "skipped": "skipped",
}
"""The label of each status and conclusion, the most urgent first."""


def display_state(record: RunRecord | JobRecord | StepRecord) -> str:
    """Return a record's conclusion if it has ended, and otherwise its status."""
    if isinstance(record, StepRecord):
        return record.outcome or "in_progress"
    return record.state


def _elapsed(start: float | None, end: float | None) -> str:
    """Format the time from `start` to `end`, or until now."""
    if not start:
        return ""
    seconds = max(0, (end or time.time()) - start)
    return wording.format_duration(seconds) if end or seconds >= 60 else f"{int(seconds)}s"


def _ago(moment: float) -> str:
    seconds = time.time() - moment
    if seconds >= 14 * 86_400:
        return time.strftime("%Y-%m-%d", time.gmtime(moment))
    for unit, length in (("d", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= length:
            return f"{seconds // length:.0f} {unit} ago"
    return "just now"


def _measured(value: float, unit: str = "") -> str:
    """Format a stored value to six significant digits, or to a whole number if it has more."""
    return f"{wording.format_number(value, 6)} {unit}".rstrip()


def _test_time(seconds: float) -> str:
    if not seconds:
        return ""
    return f"{wording.format_number(seconds * 1000, 3)} ms" if seconds < 1 else wording.format_duration(seconds)


def _link_with(request: Request, **changes: object) -> str:
    """Return a link to the same page, with these query parameters changed."""
    query = {name: value for name, value in (dict(request.query_params) | changes).items() if value}
    return f"?{urlencode(query)}"


def _return_path(request: Request) -> str:
    """Return where signing in from this page should lead back to."""
    path, query = request.scope["raw_path"].decode("latin-1"), request.scope["query_string"].decode("latin-1")
    if path == "/sign-in":
        return request.query_params.get("next", "/")
    if request.method != "GET":
        return form.path if (form := refused_form(request)) else "/"
    return f"{path}?{query}" if query else path


def _strip_control_characters(value: object) -> object:
    """Clean a value before it is printed. Names and messages come from workflows, and may hold terminal escapes."""
    return wording.strip_escapes(value) if type(value) is str and not value.isprintable() else value


def _as_sentence(text: str) -> str:
    """Capitalise a message, and end it with a full stop."""
    sentence = text[:1].upper() + text[1:]
    return sentence if text[-1:] in ".?!" else f"{sentence}."


# The templates are read now, so that an upgrade under a running service cannot change them, and compiled on first use.
_templates = jinja2.Environment(
    loader=jinja2.DictLoader({path.name: path.read_text("utf-8") for path in _TEMPLATES.iterdir()}),
    autoescape=True,
    auto_reload=False,
    finalize=_strip_control_characters,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.filters |= {
    "ago": _ago,
    "benchmark_anchor": benchmark_anchor,
    "duration": wording.format_duration,
    "epoch": lambda text: datetime.fromisoformat(text).timestamp(),
    "measured": _measured,
    "one_line": wording.one_line,
    "plural": wording.plural,
    "iso": wording.format_utc_time,
    "basename": lambda path: path.rpartition("/")[2],
    "labelled_by": lambda keys, name: [(key, _templates.filters[name](key)) for key in keys],
    "project": lambda key: key.rpartition("/")[2] if key.startswith("/") else key,
    "sentence": _as_sentence,
    "short": short_commit,
    "until": wording.format_time_until,
    "size": wording.format_size,
    "state": display_state,
    "text": to_text,
    "test_time": _test_time,
    "thousands": "{:,}".format,
    "web_address": web_address,
}
_templates.globals |= {
    "check_labels": {"pass": "passed its check", "fault": "failed its check", "unchecked": "not fully checked"},
    "static_version": hashlib.sha256(b"".join(path.read_bytes() for path in sorted(STATIC.iterdir()))).hexdigest()[:10],
    "new_submission": partial(secrets.token_hex, 8),
    "elapsed": _elapsed,
    "log_address": log_address,
    "sign_in_ended": SIGN_IN_ENDED,
    "source_address": source_address,
    "version": __version__,
    "state_labels": STATE_LABELS,
}


def render(template: str, request: Request, **values: Any) -> str:
    given = {
        "request": request,
        "query": request.query_params,
        "link": partial(_link_with, request),
        "refused_form": refused_form(request),
        "return_path": _return_path(request),
    }
    return _templates.get_template(template).render(given | values)
