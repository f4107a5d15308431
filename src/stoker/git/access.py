"""Whose credentials a fetch uses: the user's own, a token, an ssh key, or none."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote

from msgspec import Struct

from stoker.git.command import Git
from stoker.git.credentials import move_credentials_to_env
from stoker.git.ssh_key import SshKey

_ISOLATED_ENV = {
    "HOME": "/nonexistent",  # for .netrc
    "GIT_CONFIG_GLOBAL": "/dev/null",
    "GIT_CONFIG_NOSYSTEM": "1",
    "GIT_CONFIG_COUNT": "0",
    "GIT_ASKPASS": "",
    "GIT_ALLOW_PROTOCOL": "https:http:git:file",
}
_NETWORK_SETTINGS = r"^http\.(.*\.)?(proxy|sslcainfo|sslcapath|sslverify)$"


def _isolate(git: Git) -> Git:
    """Return a Git that has none of the user's credentials and settings, except those needed to reach a host."""
    rows = git.try_run("config", "--null", "--get-regexp", _NETWORK_SETTINGS).split("\0")[:-1]
    settings = [(name, value) for name, _, value in (row.partition("\n") for row in rows)]
    return git.with_config([], _ISOLATED_ENV).with_config(settings)


class Access(Struct, frozen=True):
    """The credentials for a fetch. By default, they are the user's own."""

    isolated: bool = False
    """Whether the user's own git settings and credentials are left out."""
    token: str = ""
    ssh_key: SshKey | None = None

    @property
    def is_from_a_job(self) -> bool:
        return bool(self.token or self.ssh_key)

    @property
    def folder_suffix(self) -> str:
        """What is fetched with one kind of credentials is kept apart from what is fetched with another."""
        if self.is_from_a_job:
            return "-restricted"
        return "-anonymous" if self.isolated else ""

    @contextmanager
    def sign_in(self, git: Git, url: str) -> Iterator[tuple[Git, str]]:
        """Provide a Git that has the credentials in its environment, and the URL to give it."""
        if self.isolated:
            git = _isolate(git)
        if self.token:
            url = url.replace("://", f"://x-access-token:{quote(self.token, safe='')}@", 1)
        if not self.ssh_key:
            yield move_credentials_to_env(git, url)
            return
        with tempfile.TemporaryDirectory(prefix="stoker-ssh-") as folder:
            self.ssh_key.write(Path(folder))
            env = {"STOKER_SSH_FOLDER": folder, "GIT_SSH_COMMAND": self.ssh_key.command("$STOKER_SSH_FOLDER")}
            if self.isolated:  # the user's settings for ssh may name other keys
                env |= {"GIT_SSH_COMMAND": f"{env['GIT_SSH_COMMAND']} -F /dev/null", "GIT_ALLOW_PROTOCOL": "ssh"}
            yield move_credentials_to_env(git.with_config([], env), url)
