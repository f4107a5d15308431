"""Keeps what was typed into a form that its sender may not submit, so that it is still there after signing in."""

from urllib.parse import urlsplit

from msgspec import Struct
from starlette.requests import Request

_NOT_KEPT = ("key", "submission", "token")


class RefusedForm(Struct, frozen=True):
    """Where to go on after signing in. If there are `fields`, they are posted to that path, which shows them again."""

    path: str
    fields: dict[str, str] = {}


def remember_form(request: Request, path: str, form: dict[str, str]) -> None:
    """Note a form for the page that reports its refusal. With no `path`, signing in leads to the page that sent it."""
    if path:
        request.state.refused_form = RefusedForm(path, {name: form[name] for name in form if name not in _NOT_KEPT})
        return
    try:
        sender = urlsplit(request.headers.get("referer", ""))
    except ValueError:
        return
    request.state.refused_form = RefusedForm(f"{sender.path}?{sender.query}".removesuffix("?") or "/")


def refused_form(request: Request) -> RefusedForm | None:
    form: RefusedForm | None = getattr(request.state, "refused_form", None)
    return form
