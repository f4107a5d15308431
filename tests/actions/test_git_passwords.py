"""A password in a git URL gives access to the remote, and is never shown or stored."""

import shutil
import uuid
from contextlib import suppress
from pathlib import Path

import pytest
from support.git_hosts import git_http
from support.server import NAME, Server

from stoker.git.credentials import without_credentials

TRACE = uuid.uuid4().hex.encode()
PASSWORD, QUOTED = f"{TRACE.decode()}/p@ss $word", f"{TRACE.decode()}%2Fp%40ss%20%24word"
needs_lfs = pytest.mark.skipif(not shutil.which("git-lfs"), reason="needs git-lfs")


class ArgumentWatcher:
    """Reads every process's arguments, as `ps` does, while the server holds a request."""

    def __init__(self):
        self.seen = set()

    def look(self):
        for path in Path("/proc").glob("[0-9]*/cmdline"):
            with suppress(OSError):
                self.seen.add(path.read_bytes())

    def check(self, box, *texts):
        assert any(b"remote-http" in arguments for arguments in self.seen)
        assert [arguments for arguments in self.seen if TRACE in arguments] == []
        kept = [path for path in box.store.rglob("*") if path.is_file()] + list(box.home.glob(".git-credentials"))
        assert [path for path in kept if TRACE in path.read_bytes()] == []
        assert TRACE not in "".join(texts).encode()


def add_lfs_file(box, folder):
    box.git("lfs", "install", "--local", folder=folder)
    box.git("lfs", "track", "*.bin", folder=folder)
    box.write("big.bin", "large", folder)
    box.commit(folder=folder)


@needs_lfs
@pytest.mark.parametrize("given_as", ["password", "token", "insteadOf"])
def test_checkouts_actions_and_lfs(box, given_as):
    action = "runs: {using: composite, steps: [{run: mark acted, shell: sh}]}"
    add_lfs_file(box, box.remote("acme/lib", {"action.yml": action}))
    box.steps("""
        - {uses: actions/checkout@v4, with: {repository: acme/lib, lfs: true}}
        - run: mark $(cat big.bin); cat .git/config
        - uses: acme/lib@main
        - {uses: actions/checkout@v4, with: {repository: acme/missing}}
    """)
    watcher = ArgumentWatcher()
    login, in_url = (
        (f"{TRACE.decode()}:", TRACE.decode()) if given_as == "token" else (f"me:{PASSWORD}", f"me:{QUOTED}")
    )
    box.git("config", "--global", "credential.helper", "store")
    with git_http(box.top / "remotes", login, watcher.look) as port:
        host = f"http://{in_url}@127.0.0.1:{port}"
        if given_as == "insteadOf":
            box.git("config", "--global", f"url.{host}/.insteadOf", host := f"http://127.0.0.1:{port}/")
        box.write(".config/stoker/stoker.toml", f'[git]\nhost = "{host}"\n', box.home)
        result = box.run(status=1)
    assert box.marks == ["large", "acted"] and "cannot fetch" in result.text
    watcher.check(box, result.text)


def test_a_user_name_alone_still_gets_its_password_from_the_users_helper(box):
    box.remote("acme/lib", {"name": "lib"})
    box.steps("- {uses: actions/checkout@v4, with: {repository: acme/lib}}")
    with git_http(box.top / "remotes", "me:kept") as port:
        box.git("config", "--global", "credential.helper", "store")
        box.write(".git-credentials", f"http://other:no@127.0.0.1:{port}\nhttp://me:kept@127.0.0.1:{port}\n", box.home)
        box.write(".config/stoker/stoker.toml", f'[git]\nhost = "http://me@127.0.0.1:{port}"\n', box.home)
        box.run()


@needs_lfs
def test_a_served_repository(box):
    box.steps("- {uses: actions/checkout@v4, with: {lfs: true}}\n- run: mark $(cat big.bin); cat $GITHUB_EVENT_PATH")
    add_lfs_file(box, box.repo)
    watcher = ArgumentWatcher()
    with (
        git_http(box.top, f"me:{PASSWORD}", watcher.look) as port,
        Server(box, url=f"http://me:{QUOTED}@127.0.0.1:{port}/repo") as server,
    ):
        assert server.wait(*server.push())["conclusion"] == "success"
        assert box.marks == ["large"]
        watcher.check(box, server.started.text(), server.http.get(f"/dispatch?repository={NAME}").text)


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("https://me:p@ss@host/a", "https://host/a"),
        ("https://me:pa/ss@host/a", "https://host/a"),
        ("https://host:8443/a@b", "https://host:8443/a@b"),
        ("https://[::1]:8443/a@b", "https://[::1]:8443/a@b"),
        ("git@host:a/b", "git@host:a/b"),
    ],
)
def test_a_password_that_was_not_quoted_is_hidden_whole(url, shown):
    assert without_credentials(f"cannot fetch {url}: no") == f"cannot fetch {shown}: no"
