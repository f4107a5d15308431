"""`stoker secret`, and the key."""

import os
import pty
import sqlite3
import stat
from contextlib import closing

import pytest
from support.box import Result

from stoker.errors import MachineError, StokerError
from stoker.store.service.secrets import MAX_PER_SCOPE, MAX_SECRET_BYTES, Secrets, SecretScope
from stoker.store.store import Store

REPO = "--repo", "Acme/Kernels"
VALUE = "correct horse\nbattery staple"


def put(box, *args, value=VALUE, status=0) -> Result:
    with box.write("value", value if isinstance(value, bytes) else value.encode(), box.top).open() as given:
        return box.stoker("secret", "set", *args, stdin=given, status=status)


@pytest.fixture
def secrets(box, monkeypatch):
    monkeypatch.setenv("STOKER_KEY_FILE", str(box.home / ".config/stoker/secrets.key"))
    with Store(box.store) as store:
        yield Secrets(store.database, store.home)


def test_set_list_and_remove(box, secrets):
    box.git("remote", "add", "origin", "https://github.com/acme/kernels.git")
    first = put(box, "deploy_key", "--environment", "Prod", "--branch", "main", value=f"{VALUE}\n")
    assert "made the key" in first.err
    assert stat.S_IMODE((box.home / ".config/stoker/secrets.key").stat().st_mode) == 0o600
    assert secrets.values(secrets.all()) == {"DEPLOY_KEY": VALUE}
    assert not any(b"horse" in path.read_bytes() for path in box.store.rglob("*") if path.is_file())
    again = put(box, "DEPLOY_KEY", *REPO, "--environment", "prod", "--json", value="rotated").json["secret"]
    assert again["branches"] == ["main"]
    assert box.stoker("secret", "list", "--json").json == {"secrets": [again]}
    assert "did you mean 'DEPLOY_KEY'" in box.stoker("secret", "remove", "DEPLOY", "--environment=prod", status=2).err
    box.stoker("secret", "remove", "deploy_key", "--environment=prod")
    assert secrets.all() == []


def test_a_prompt_does_not_echo(box, secrets):
    ours, theirs = pty.openpty()
    started = box.start("secret", "set", "A", *REPO, stdin=theirs, start_new_session=True)
    started.wait_for_output("Value of A")
    os.write(ours, b"typed\n")
    started.finish()
    os.write(theirs, b"end")
    assert b"typed" not in os.read(ours, 100)
    assert secrets.values(secrets.all()) == {"A": "typed"}


@pytest.mark.parametrize(
    ("args", "value", "words"),
    [
        (["A", "horse"], "x", "never an argument"),
        (["A=horse"], "x", "cannot be a secret's name"),
        (["GITHUB_TOKEN"], "x", "add --workflow"),
        (["A"], "x" * (MAX_SECRET_BYTES + 1), "larger than 48 KiB"),
        (["A"], b"\xff", "not UTF-8"),
    ],
    ids=lambda given: str(given)[:20],
)
def test_bad_input_stores_nothing_and_is_not_repeated(box, secrets, args, value, words):
    output = put(box, *args, *REPO, value=value, status=2).text
    assert words in output
    assert "horse" not in output
    assert secrets.all() == []


def test_a_missing_or_wrong_key_is_named_and_never_replaced(box, secrets):
    key = secrets.create_first_key()
    secrets.put(SecretScope("acme/kernels"), "A", VALUE)
    key.rename(box.top / "stoker-key")
    assert f"cannot read {key}" in put(box, "B", *REPO, status=3).err
    assert not key.exists()
    key.write_text("A" * 43 + "=")
    with pytest.raises(MachineError, match="does not open"):
        secrets.put(SecretScope("acme/kernels"), "B", VALUE)
    box.env["CREDENTIALS_DIRECTORY"] = str(box.top)
    put(box, "B", *REPO)


def test_the_key_cannot_lie_in_the_store(box, secrets, monkeypatch):
    monkeypatch.setenv("STOKER_KEY_FILE", str(box.store / "key"))
    with pytest.raises(MachineError, match="in its backups"):
        secrets.create_first_key()


def test_editing_the_database_cannot_widen_a_secret(box, secrets):
    secrets.create_first_key()
    secrets.put(SecretScope("acme/kernels"), "A", VALUE, branches=("main",))
    with closing(sqlite3.connect(box.store / "stoker.db", isolation_level=None)) as database:
        database.execute("UPDATE secrets SET branches = '[]'")
    with pytest.raises(MachineError, match="altered"):
        secrets.values(secrets.all())


def test_a_scope_holds_as_many_as_on_github(secrets):
    secrets.create_first_key()
    for number in (*range(MAX_PER_SCOPE), 0):
        secrets.put(SecretScope("a/b"), f"S{number}", VALUE)
    with pytest.raises(StokerError, match="the most"):
        secrets.put(SecretScope("a/b"), "MORE", VALUE)
