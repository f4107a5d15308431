"""Signs a browser in with a token, and out again."""

import re

from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import Route

from stoker.server.web.auth.access import AccessControl, check_form
from stoker.server.web.auth.refused_forms import remember_form
from stoker.server.web.context import RequestContext
from stoker.server.web.errors import HttpError
from stoker.server.web.pages.dispatch import DISPATCH_FORM
from stoker.server.web.routing import RouteFactory, StoreThreads
from stoker.store.service.tokens import SIGN_IN_SECONDS, AccessTokens
from stoker.store.store import Store

_LOCAL_PATH = re.compile(r"/(\w[!-~]*|\?[!-~]*)", re.ASCII)


def _sign_in_page(context: RequestContext) -> Response:
    return context.render("sign_in.html", error=None)


class SignInPages:
    """Exchanges a token for a session cookie, and ends the session."""

    def __init__(self, factory: RouteFactory, access: AccessControl, threads: StoreThreads) -> None:
        self._factory = factory
        self._access = access
        self._threads = threads

    def routes(self) -> list[Route]:
        return [
            self._factory.read_only("/sign-in", _sign_in_page),
            self._factory.unauthenticated("/sign-in", self._sign_in, "POST"),
            self._factory.on_service_loop("/sign-out", self._sign_out, "POST"),
        ]

    async def _sign_in(self, request: Request) -> Response:
        form = await self._factory.read_form(request)
        target = request.query_params.get("next", "")
        target = target if _LOCAL_PATH.fullmatch(target) else "/"
        if holds_form := target == DISPATCH_FORM:
            remember_form(request, target, form)

        def create_session(store: Store) -> str:
            tokens = AccessTokens(store.database)
            if not (token := tokens.find(form.get("token", "").strip())):
                raise HttpError(401, "that token is unknown, revoked or expired")
            return tokens.sign_in(token)

        cookie = await self._threads.run(create_session)
        response = RedirectResponse(target, 307 if holds_form else 303)  # after a 307, the browser posts it again
        secure = self._access.is_secure(request)
        response.set_cookie(self._access.cookie_name(request), cookie, SIGN_IN_SECONDS, secure=secure, httponly=True)
        return response

    async def _sign_out(self, context: RequestContext) -> Response:
        form = await self._factory.read_form(context.request)
        response = RedirectResponse("/", 303)
        cookie_name = self._access.cookie_name(context.request)
        if context.viewer.form_key:  # otherwise the sign-in has ended already, as by the first of two clicks
            check_form(context.viewer, form.get("key", ""))
            AccessTokens(context.store.database).sign_out(context.request.cookies[cookie_name])
        response.delete_cookie(cookie_name)
        return response
