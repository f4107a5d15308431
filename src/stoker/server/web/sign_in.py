"""Signing a browser in with a token, and out again."""

import re

from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from stoker.server.web.access import check_form
from stoker.server.web.handling import form_of, in_service, on_loop, reading
from stoker.server.web.refusal import RefusalError
from stoker.server.web.site import Site, Visit
from stoker.store.service.tokens import SIGN_IN_SECONDS, Tokens
from stoker.store.store import Store


def _page(visit: Visit) -> Response:
    return visit.page("sign_in.html", error=None)


async def _sign_in(request: Request) -> Response:
    site: Site = request.app.state.site
    form = await form_of(request)

    def cookie_for(store: Store) -> str:
        tokens = Tokens(store.database)
        if not (token := tokens.find(form.get("token", "").strip())):
            raise RefusalError(401, "that token is unknown, revoked or expired")
        return tokens.sign_in(token)

    cookie, wanted = await site.aside(cookie_for), request.query_params.get("next", "")
    response = RedirectResponse(wanted if re.fullmatch(r"/(\w[!-~]*|\?[!-~]*)", wanted, re.ASCII) else "/", 303)
    secure = site.access.is_secure(request)
    response.set_cookie(site.access.cookie_name(request), cookie, SIGN_IN_SECONDS, secure=secure, httponly=True)
    return response


async def _sign_out(request: Request) -> Response:
    visit = await on_loop(request)
    form = await form_of(request)
    if not visit.viewer.form_key:  # it is signed out already, as by the first of two clicks
        return RedirectResponse("/", 303)
    check_form(visit.viewer, form.get("key", ""))
    name = visit.site.access.cookie_name(request)
    Tokens(visit.store.database).sign_out(request.cookies[name])
    (response := RedirectResponse("/", 303)).delete_cookie(name)
    return response


ROUTES = [
    reading("/sign-in", _page),
    in_service("/sign-in", _sign_in, "POST"),
    in_service("/sign-out", _sign_out, "POST"),
]
