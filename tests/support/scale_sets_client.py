"""Stoker's client for scale sets, with calls that block, for tests that use it without the service."""

import asyncio
import os
import tomllib
from contextlib import contextmanager
from unittest.mock import patch

import msgspec
from support.github import TOKEN

from stoker.config.github import GitHubConfig
from stoker.github.access import GitHubAccess
from stoker.github.scale_sets.client import ScaleSetClient
from stoker.github.scale_sets.target import parse_target


class BlockingClient:
    """Has the methods of `ScaleSetClient`."""

    def __init__(self, client, loop):
        self._client, self._loop = client, loop

    def __getattr__(self, name):
        return lambda *args: self._loop.run(getattr(self._client, name)(*args))

    def listen(self, label="gpu"):
        """Return the id of the label's scale set, and a new session."""
        set_id = self.ensure_set(label, "default").id
        return set_id, self.create_session(set_id, "tests")

    def read(self, set_id, session, capacity=8):
        """Return the next message, which is acknowledged."""
        message = self.next_message(set_id, session, 0, capacity)
        self.acknowledge(set_id, session, message.id)
        return message


@contextmanager
def connected(github, url=None, login="app"):
    config = msgspec.convert(tomllib.loads(github.table(login))["github"], GitHubConfig)
    with patch.dict(os.environ, LAB_TOKEN=TOKEN, no_proxy="*"), asyncio.Runner() as loop:
        access = GitHubAccess(config)
        try:
            yield BlockingClient(ScaleSetClient(access, parse_target(url or github.url)), loop)
        finally:
            loop.run(access.client.close())
