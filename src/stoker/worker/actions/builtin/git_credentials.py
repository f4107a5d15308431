"""The credentials of a checkout: which ones it fetches with, and how later steps get them."""

import hashlib
import os
import shlex
from functools import partial
from pathlib import Path

from stoker.containers.cleanup import remove_tree
from stoker.git.command import Git
from stoker.git.ssh_key import SshKey
from stoker.protocol.job_api import GitLogin, RepositorySource
from stoker.worker.actions.inputs import ActionInputs
from stoker.worker.steps.running_step import RunningStep

_HELPER_NAME = "stoker_checkout"


def read_login(running: RunningStep, inputs: ActionInputs) -> GitLogin:
    """Return the step's credentials. A token that the job had earlier stands for the one that it has now."""
    job = running.job
    job_token = job.contexts.github["token"]
    token = inputs.text("token", job_token)
    if job.token_renewal and token in job.token_renewal.tokens:
        token = job_token
    key, known_hosts = inputs.text("ssh-key"), inputs.text("ssh-known-hosts")
    if key and (own_hosts := running.executor.files.readable(job.folders.home / ".ssh/known_hosts")).is_file():
        known_hosts += "\n" + own_hosts.read_text(errors="replace")
    return GitLogin(
        token,
        is_job_token=bool(token) and token == job_token,
        ssh_key=key,
        ssh_known_hosts=known_hosts,
        ssh_strict=inputs.is_true("ssh-strict", default=True),
        ssh_user=inputs.text("ssh-user", "git"),
        server=inputs.text("github-server-url"),
    )


def _write_token(path: Path, token: str) -> None:
    """Write a credential helper's answer. A container's user can read it, and the job's root keeps others out."""
    path.parent.mkdir(exist_ok=True)
    partial_file = path.with_suffix(".new")
    partial_file.write_text(f"username=x-access-token\npassword={token}\n")
    partial_file.chmod(0o644)
    partial_file.rename(path)


class PersistedCredentials:
    """Keeps the credentials of one checkout in the job's temporary folder, which is removed when the job ends.

    The repository's settings only name the files, so an upload of the workspace gives nothing away.
    """

    def __init__(self, running: RunningStep, folder: Path, login: GitLogin) -> None:
        """Replace those of any earlier checkout into `folder` with `login`, which may be empty."""
        self._running = running
        self._login = login
        temp, name = running.job.folders.temp, hashlib.sha256(os.fsencode(folder)).hexdigest()[:16]
        # A container's user is lent the folders there, unless they start with `_`. ssh wants its user to own the key,
        # but the worker must be able to renew the token while a step runs.
        self._token_file = temp / "_git_tokens" / name
        self._ssh_folder = temp / f"git-ssh-{name}"
        self._ssh_key = SshKey(login.ssh_key, login.ssh_known_hosts, login.ssh_strict)
        self._remove_files()
        self._write_files(login)

    def _remove_files(self) -> None:
        if renewal := self._running.job.token_renewal:
            renewal.unsubscribe(self._token_file)
        self._token_file.unlink(missing_ok=True)
        if self._ssh_folder.exists():
            remove_tree(self._ssh_folder)

    def _write_files(self, login: GitLogin) -> None:
        renewal = self._running.job.token_renewal
        if renewal and login.is_job_token:
            renewal.subscribe(self._token_file, partial(_write_token, self._token_file))
        elif login.token:
            _write_token(self._token_file, login.token)
        if login.ssh_key:
            self._ssh_folder.mkdir(0o700)
            self._ssh_key.write(self._ssh_folder)

    def _helper(self) -> str:
        """Return a credential helper. A Docker action has the file at another path, and `sudo` drops RUNNER_TEMP."""
        path = shlex.quote(self._running.executor.files.inside(self._token_file))
        moved = f'"$RUNNER_TEMP"/{self._token_file.relative_to(self._running.job.folders.temp)}'
        body = f'test "$1" != get || cat {path} 2> /dev/null || cat {moved}'
        return f"!{_HELPER_NAME}() {{ {body}; }}; {_HELPER_NAME}"

    def add_to(self, git: Git, source: RepositorySource, is_submodule: bool = False) -> None:
        """Make a repository use the credentials."""
        if server := self._login.token and source.token_server:
            git("config", f"credential.{server}.helper", "")  # this drops the helpers of the job's own settings
            git("config", "--add", f"credential.{server}.helper", self._helper())
        if self._login.ssh_key:
            git("config", "core.sshCommand", self._ssh_key.command(f"$RUNNER_TEMP/{self._ssh_folder.name}"))
        elif server and is_submodule:
            host = server.partition("://")[2].partition(":")[0]
            git("config", "--replace-all", f"url.{server}/.insteadOf", f"git@{host}:")


def remove_credentials(git: Git) -> None:
    """Take what `PersistedCredentials.add_to` has set out of a repository's settings."""
    git.try_run("config", "--unset-all", "core.sshCommand")
    for key in git.try_run("config", "--local", "--name-only", "--get-regexp", "^credential", _HELPER_NAME).split():
        git("config", "--unset-all", key)
