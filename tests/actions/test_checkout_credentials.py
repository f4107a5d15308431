"""The `token` and `ssh-key` of a checkout, and the credentials that it leaves for later steps."""

import getpass
import json
import uuid

from support.engines import FULL, container
from support.git_hosts import git_http
from support.sshd import Sshd, keygen, needs_sshd

TOKEN = uuid.uuid4().hex


def remote_with_a_submodule(box, url):
    inner = box.remote("acme/inner", {"name": "inner"})
    outer = box.remote("acme/outer", {"name": "outer"})
    box.git("submodule", "-q", "add", inner, "inner", folder=outer)
    box.git("config", "--file", ".gitmodules", "submodule.inner.url", url, folder=outer)
    box.commit(folder=outer)


def checkout(name, **inputs):
    given = {"repository": "acme/outer", "path": name} | {key.replace("_", "-"): one for key, one in inputs.items()}
    return {"id": name, "uses": "actions/checkout@v4", "continue-on-error": True, "with": given}


def files_that_hold(box, text):
    return [path for path in box.store.rglob("*") if path.is_file() and text.encode() in path.read_bytes()]


def test_a_token_opens_a_repository_and_its_submodules_for_that_step_alone(box):
    remote_with_a_submodule(box, "git@127.0.0.1:acme/inner")
    box.commit(folder=box.write("name", "newer", box.top / "remotes/acme/inner").parent)
    token = "${{ secrets.READER }}"
    script = """
        for folder in kept kept/inner dropped again; do git -C $folder fetch -q && mark $folder || true; done
        git -C kept submodule update --remote
        mark $(cat kept/inner/name) ${{ steps.wrong.outcome }} ${{ steps.none.outcome }}
        mark $(grep -rlF "$TOKEN" . | wc -l) $(grep -rlF "$TOKEN" $RUNNER_TEMP | wc -l)
    """
    steps = [
        checkout("kept", token=token, submodules=True),
        checkout("dropped", token=token, persist_credentials=False),
        checkout("first", token=token, path="again"),
        checkout("again", token=token, persist_credentials=False),
        checkout("wrong", token="another", ref=box.git("rev-parse", "HEAD", folder=box.top / "remotes/acme/outer")),
        checkout("none"),
        {"run": script, "env": {"TOKEN": token, "GIT_TERMINAL_PROMPT": "0"}},
    ]
    box.steps(json.dumps(steps))
    with git_http(box.top / "remotes", f"x-access-token:{TOKEN}") as port:
        box.write(".config/stoker/stoker.toml", f'[git]\nhost = "http://127.0.0.1:{port}"\n', box.home)
        text = box.run("--secret", f"READER={TOKEN}").text
    assert box.marks == ["kept", "kept/inner", "newer failure failure", "0 1"]
    assert "that the step's 'token' can read the repository" in text
    assert files_that_hold(box, TOKEN) == []


def test_a_containers_user_gets_the_token(docker_box):
    box = docker_box
    ask = "printf 'url=%s\\n' $(git remote get-url origin) | env -u RUNNER_TEMP git credential fill"
    box.write(".config/stoker/stoker.toml", '[git]\nhost = "https://git.invalid"\n', box.home)
    box.steps(
        json.dumps([{"uses": "actions/checkout@v4"}, {"run": f"mark $({ask} | grep password)"}]),
        job=container(box, box.engine.image(FULL), options="--user 1234"),
    )
    box.run("--secret", f"GITHUB_TOKEN={TOKEN}")
    assert box.marks == [f"password={TOKEN}"]


@needs_sshd
def test_an_ssh_key_opens_a_repository_on_a_known_host(box):
    remote_with_a_submodule(box, "../inner")
    sshd = Sshd(box.top / "sshd")
    keygen(box.top / "stranger")
    key, known = "${{ secrets.KEY }}", (sshd.top / "known_hosts").read_text()
    steps = [
        checkout("kept", ssh_key=key, ssh_known_hosts=known, submodules=True),
        checkout("unknown", ssh_key=key),
        checkout("lax", ssh_key=key, ssh_strict=False, persist_credentials=False),
        checkout("stranger", ssh_key="${{ secrets.STRANGER }}", ssh_known_hosts=known),
        checkout("own", ssh_key=key, ssh_user="me", repository="", github_server_url="https://git.invalid"),
        {"run": "git -C kept fetch; git -C kept/inner fetch; mark ${{ join(steps.*.outcome, ' ') }}"},
        {"run": "mark $(git -C own remote get-url origin | cut -d: -f1) $(git -C lax config core.sshCommand)"},
    ]
    box.steps(json.dumps(steps))
    host = f"ssh://{getpass.getuser()}@127.0.0.1:{sshd.port}{box.top}/remotes"
    box.write(".config/stoker/stoker.toml", f'[git]\nhost = "{host}"\n', box.home)
    box.env |= {"KEY": sshd.key.read_text(), "STRANGER": (box.top / "stranger").read_text()}
    try:
        box.run("--secret", "KEY", "--secret", "STRANGER")
    finally:
        sshd.stop()
    assert box.marks == ["success failure success failure success", "me@git.invalid"]
    assert files_that_hold(box, box.env["KEY"].splitlines()[3]) == []
