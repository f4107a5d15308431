"""The templates, and the words that they use."""

import hashlib
import secrets
import time
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

import jinja2
from starlette.requests import Request

from stoker import __version__, wording
from stoker.store.history.records import JobRecord, RunRecord, StepRecord
from stoker.verdicts.findings import short

STATIC = Path(__file__).with_name("static")
WORDS = {
    "failure": "failed",
    "cancelled": "cancelled",
    "in_progress": "running",
    "queued": "queued",
    "success": "passed",
    "skipped": "skipped",
}
"""By state, the most pressing first."""


def state(record: RunRecord | JobRecord | StepRecord) -> str:
    if isinstance(record, StepRecord):
        return record.outcome or "in_progress"
    return record.conclusion or record.status


def _took(start: float | None, end: float | None) -> str:
    if not start:
        return ""
    seconds = max(0, (end or time.time()) - start)
    return wording.duration(seconds) if end or seconds >= 60 else f"{int(seconds)}s"


def _ago(moment: float) -> str:
    seconds = time.time() - moment
    if seconds >= 14 * 86_400:
        return time.strftime("%Y-%m-%d", time.gmtime(moment))
    for unit, length in (("d", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= length:
            return f"{seconds // length:.0f} {unit} ago"
    return "just now"


def _link(request: Request, **changes: object) -> str:
    """To the same page, with these parameters changed."""
    query = {name: value for name, value in (dict(request.query_params) | changes).items() if value}
    return f"?{urlencode(query)}"


def _back(request: Request) -> str:
    """Where signing in leads from this page."""
    path, query = request.scope["raw_path"].decode("latin-1"), request.scope["query_string"].decode("latin-1")
    if path == "/sign-in":
        return request.query_params.get("next", "/")
    return path + f"?{query}" * bool(query) if request.method == "GET" else "/"


def _without_controls(value: object) -> object:
    """Names and messages come from workflows, and may hold a terminal's escapes."""
    return wording.plain(value) if type(value) is str and not value.isprintable() else value


_templates = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
    autoescape=True,
    auto_reload=False,
    finalize=_without_controls,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.filters |= {
    "ago": _ago,
    "plural": wording.plural,
    "iso": lambda moment: time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(moment)),
    "leaf": lambda path: path.rpartition("/")[2],
    "named_by": lambda keys, name: [(key, _templates.filters[name](key)) for key in keys],
    "project": lambda key: key.rpartition("/")[2] if key.startswith("/") else key,
    "sentence": lambda text: text[:1].upper() + text[1:] + "." * (text[-1:] not in ".?!"),
    "short": short,
    "size": wording.size,
    "state": state,
    "thousands": "{:,}".format,
}
_templates.globals |= {
    "check_words": {"pass": "passed its check", "fault": "failed its check", "unchecked": "not fully checked"},
    "edition": hashlib.sha256(b"".join(path.read_bytes() for path in sorted(STATIC.iterdir()))).hexdigest()[:10],
    "new_submission": partial(secrets.token_hex, 8),
    "took": _took,
    "version": __version__,
    "words": WORDS,
}


def render(template: str, request: Request, **values: Any) -> str:
    given = {"request": request, "query": request.query_params, "link": partial(_link, request), "back": _back(request)}
    return _templates.get_template(template).render(given | values)


def compile_templates() -> None:
    """So that the first visitor does not wait for it."""
    for name in _templates.list_templates():
        _templates.get_template(name)
