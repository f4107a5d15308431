"""A job has the user's logins, contexts and plugins, and changes none of them."""

import base64
import json
from pathlib import Path

import pytest
from support.registry import HOST, registry

from stoker.containers import engine_records

USERS = {"auths": {HOST: {"auth": base64.b64encode(b"user:own").decode()}}}
KEYCHAIN = """
case $1 in
    get) cat "$HOME/keychain";;
    list) echo '{}';;
    *) echo "$1" > "$HOME/keychain";;
esac
"""


def scripts(engine):
    plain = "--tls-verify=false" if engine.name == "podman" else ""
    return f"$E pull {plain} {HOST}/a/b || true", f"echo secret | $E login {plain} -u job --password-stdin {HOST}"


def files_of(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_a_login_is_private_to_its_job(engine_box, shell):
    box = engine_box
    box.write(".docker/config.json", json.dumps(USERS), box.home)
    pull, login = scripts(box.engine)
    with registry(box) as logins:
        before = files_of(box.home / ".docker")
        shell()(f"{pull}; {login}; {pull}; $E logout {HOST}; {login}")
        assert logins() == ["user:own", "job:secret"]
        (box.top / "logins").write_text("")
        shell()(pull)
        assert logins() == ["user:own"]
    assert files_of(box.home / ".docker") == before


def test_a_keychain_is_read_and_never_written(docker_box, shell):
    box = docker_box
    box.command("docker-credential-test", KEYCHAIN)
    box.write("keychain", json.dumps({"Username": "user", "Secret": "kept"}), box.home)
    box.write(".docker/config.json", json.dumps({"credsStore": "test", "auths": {HOST: {}}}), box.home)
    before = files_of(box.home)
    pull, login = scripts(box.engine)
    with registry(box) as logins:
        shell()(f"{pull}; {login}; {pull}; docker logout {HOST}")
        assert logins() == ["user:kept", "job:secret"]
    assert files_of(box.home) == before


def test_contexts_and_plugins(docker_box, shell):
    box = docker_box
    for args in ("create lab --docker host=unix:///run/docker.sock", "use lab"):
        box.engine("context", *args.split(), env=box.env)
    about = '{"SchemaVersion": "0.1.0", "Vendor": "test"}'
    box.write(".docker/cli-plugins/docker-hello", f"#!/bin/sh\necho '{about}'\n", box.home).chmod(0o755)
    before = files_of(box.home)
    found = shell()("docker context show; docker hello; docker run --rm $IMAGE echo ran; docker context rm -f lab")
    assert found == ["lab", about, "ran", "lab"]
    assert files_of(box.home) == before


def test_the_clean_up_finds_a_contexts_daemon_without_the_jobs_folder(docker_box, shell):
    """As with rootless Docker, whose socket is not the usual one."""
    box, socket = docker_box, docker_box.top / "rootless.sock"
    socket.symlink_to("/run/docker.sock")
    for args in (f"create rootless --docker host=unix://{socket}", "use rootless"):
        box.engine("context", *args.split(), env=box.env)
    (job := shell())("docker create $IMAGE")
    (engine,) = engine_records.read(Path(job.scope.shared_ledger))
    assert engine.variables == {"DOCKER_HOST": f"unix://{socket}", "DOCKER_CONTEXT": None}


@pytest.mark.parametrize(("text", "where"), [('{\n"auths": }', "2:"), ('{"credHelpers": []}', " Expected")])
def test_a_broken_settings_file_is_named(docker_box, shell, text, where):
    path = docker_box.write(".docker/config.json", text, docker_box.home)
    done = shell().run("docker ps", check=False)
    assert (done.returncode, f"{path}:{where}" in done.stderr) == (125, True)
