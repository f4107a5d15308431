"""Keeps one comment on a pull request up to date.

Nothing is stored of the comment. It is found again by its marker and its author, so a request whose answer was lost
makes no second one.
"""

import asyncio
from functools import partial

from msgspec import Struct

from stoker.config.settings import Settings
from stoker.github.access import GitHubAccess
from stoker.github.scale_sets.permissions import COMMENT_PERMISSIONS
from stoker.server.scale_sets.comment_text import MARKER, comment_text
from stoker.store.service.follow_ups import FollowUp
from stoker.store.store import Store


class _User(Struct):
    login: str


class _Comment(Struct):
    id: int
    user: _User | None
    body: str = ""


class PullRequestComments:
    def __init__(self, store: Store, settings: Settings, access: GitHubAccess) -> None:
        self._home = store.home
        self._settings = settings
        self._access = access
        self._token_login = ""

    async def handle(self, follow_up: FollowUp) -> bool:
        project, pull = follow_up.project, follow_up.subject
        if not (text := await asyncio.to_thread(self._text, project, pull)):
            return True
        comment = await self._find(project, pull)
        send = partial(self._access.send, project, body={"body": text}, permissions=COMMENT_PERMISSIONS)
        if comment is None:
            await send("POST", f"issues/{pull}/comments")
        elif comment.body != text:
            await send("PATCH", f"issues/comments/{comment.id}")
        return True

    def _text(self, project: str, pull: int) -> str:
        """A verdict takes time, so this runs in a thread and opens its own connection to the store."""
        with Store(self._home) as store:
            return comment_text(store, self._settings, project, pull)

    async def _own_login(self, project: str) -> str:
        access = self._access
        if access.app:
            return f"{(await access.app.installation(project)).app_slug}[bot]"
        if not self._token_login:
            reply = await access.client.send("GET", access.client.url("user"), access.plain_token, "token")
            self._token_login = reply.decode(_User).login
        return self._token_login

    async def _find(self, project: str, pull: int) -> _Comment | None:
        """Anybody can copy the marker into a comment, so the author counts too."""
        author = _User(await self._own_login(project))
        async for page in self._access.pages(project, f"issues/{pull}/comments", permissions=COMMENT_PERMISSIONS):
            for comment in page.decode(list[_Comment]):
                if comment.user == author and comment.body.startswith(MARKER):
                    return comment
        return None
