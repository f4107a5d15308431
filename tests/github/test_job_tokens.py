"""The `GITHUB_TOKEN` of a served job."""

import json
import time

import pytest
from support.box import until
from support.forks import logs
from support.github import TOKEN
from support.github_api import Token

from stoker.config.github import GitConfig, GitHubConfig
from stoker.config.settings import Settings
from stoker.errors import StokerError
from stoker.git.mirror import ShallowMirror
from stoker.protocol.job_api import NO_LOGIN
from stoker.server.repositories.remotes import ServedRemotes

MARK_TOKEN = '[run: "mark $GITHUB_JOB ${{ secrets.GITHUB_TOKEN }}; echo ${{ github.token }}"]'


def tokens_by_job(box):
    return {name: token for name, _, token in (line.partition(" ") for line in box.marks)}


def test_the_token_has_the_jobs_permissions_and_is_revoked_when_the_job_ends(box, site):
    box.jobs(
        f"""
        usual:
          steps: {MARK_TOKEN}
        labels:
          permissions: {{pull-requests: write, contents: none}}
          steps: {MARK_TOKEN}
        greedy:
          permissions: {{contents: write, packages: write}}
          steps: {MARK_TOKEN}
        """
    )
    box.steps(MARK_TOKEN.replace("$GITHUB_JOB", "replaced"), name="nightly.yml")
    box.commit()
    with site.served() as server:
        server.put_secret("GITHUB_TOKEN", "for-the-registry", "--workflow", "nightly.yml")
        runs = site.push()
        site.settle()
        tokens = tokens_by_job(box)
        assert tokens.pop("replaced") == "for-the-registry"
        until(lambda: all(site.tokens[token].is_revoked for token in tokens.values()), "the tokens to be revoked")
        assert "which the App does not have" in server.started.text()
        printed = "".join(text for run in runs for text in logs(server, run).values())
    assert {name: site.tokens[token].permissions for name, token in tokens.items()} == {
        "usual": {"contents": "read", "metadata": "read"},
        "labels": {"pull_requests": "write", "metadata": "read"},
        "greedy": {"contents": "read", "metadata": "read"},
    }
    assert "***" in printed and "ghs_" not in printed and "for-the-registry" not in printed


def test_the_operators_token_is_shared_only_when_that_is_configured(box, site):
    box.steps(MARK_TOKEN)
    box.commit()
    with site.served("token", github="share_token = true"):
        site.push()
        site.settle()
    assert tokens_by_job(box) == {"a": TOKEN}


def test_a_forks_token_cannot_write(box, site):
    """The job then stops because there is no container engine, but it has already asked for its token."""
    box.steps("- run: 'true'", job="permissions: write-all", head="on: pull_request")
    box.commit()
    box.command("docker", "exit 1")
    runners = '[runners."ubuntu-*"]\ngpus = 0\nforks = true\nimage = "any"\n[containers]\nengine = "docker"'
    with site.served(runners=runners) as server:
        (run,) = site.propose(1, by="stranger", fork=True)
        server.stoker("approve", run)
        site.settle()
    (asked,) = (
        request.body["permissions"]
        for request in site.asked("access_tokens")
        if "issues" in request.body["permissions"]
    )
    assert set(asked.values()) == {"read"}


def test_a_job_that_outlasts_its_token_gets_new_ones(box, site):
    site.token_lifetime = 4
    box.write("action.yml", "runs: {using: composite, steps: [{shell: sh, run: mark acted}]}")
    box.git("update-index", "--add", "--cacheinfo", f"160000,{box.commit()},itself")
    box.write(".gitmodules", '[submodule "itself"]\npath = itself\nurl = ../kernels\n')
    (box.repo / "itself").mkdir()
    box.steps(
        """
        - {uses: actions/checkout@v4, with: {path: early, token: "${{ secrets.GITHUB_TOKEN }}"}}
        - run: mark $FIRST; await expired; git -C early fetch
        - {uses: actions/checkout@v4, with: {path: late, submodules: true, token: "${{ env.FIRST }}"}}
        - uses: acme/kernels@main
        - run: git -C late/itself fetch; mark ${{ github.token }}; echo ${{ secrets.GITHUB_TOKEN }}
        """,
        job='env: {FIRST: "${{ github.token }}"}',
    )
    box.commit()
    with site.served(private=True) as server:
        (run,) = site.push()
        (first,) = until(lambda: box.marks, "the job's first token")
        until(lambda: time.time() > site.tokens[first].expires_at, "the token to expire")
        box.mark("expired")
        assert server.wait(run)["conclusion"] == "success", logs(server, run)
        until(lambda: not site.tokens[box.marks[-1]].is_valid, "the last token to end")
        assert "ghs_" not in "".join(logs(server, run).values())
    assert box.marks[2] == "acted" and box.marks[3] != first


def test_a_job_reads_only_what_its_tokens_may_read(box, site):
    """The operator's own git credentials open every repository, and an earlier step has filled a mirror."""
    site.tokens["reader"] = Token({"contents": "read"}, opens_other_repositories=True)
    action = {"action.yml": "runs: {using: composite, steps: [{shell: sh, run: 'true'}]}"}
    secret = box.git("rev-parse", "HEAD", folder=box.remote("acme/secret", action))
    box.remote("acme/shared-action", action)
    box.git("config", "--global", "credential.helper", "store")
    box.write(".git-credentials", site.host.replace("://", "://me:reader@") + "\n", box.home)
    box.git("update-index", "--add", "--cacheinfo", f"160000,{box.commit()},clone")
    box.write(".gitmodules", f'[submodule "clone"]\npath = clone\nurl = {box.store}/repositories/acme+kernels\n')
    (box.repo / "clone").mkdir()
    checkout = {"uses": "actions/checkout@v4"}
    steps = [
        checkout | {"with": {"repository": "acme/secret", "token": "${{ secrets.READER }}"}},
        {"uses": "acme/shared-action@main"},
        checkout | {"with": {"repository": "acme/secret", "ref": secret}},
        {"uses": f"acme/secret@{secret}"},
        checkout | {"with": {"submodules": True}},
    ]
    steps = [step | {"id": f"s{number}", "continue-on-error": True} for number, step in enumerate(steps)]
    box.steps(json.dumps([*steps, {"run": "mark ${{ join(steps.*.outcome, ' ') }}"}]))
    box.commit()
    with site.served(private=True, config=f'[git]\nhost = "{site.host}"\nshared = ["acme/shared-*"]') as server:
        server.put_secret("READER", "reader")
        (run,) = site.push()
        server.wait(run)
        printed = "".join(logs(server, run).values())
    assert box.marks == ["success success failure failure failure"]
    assert "under 'git.shared'" in printed and "a job may not fetch" in printed


def test_a_submodule_cannot_name_a_folder_that_the_operator_has_not_shared(box):
    hosted, shared, private = (box.remote(name, {"file": ""}) for name in ("acme/a", "../shared/a", "../private"))
    git = GitConfig(host=str(box.top / "remotes"), shared=(f"{box.top}/shared/*",))
    remotes = ServedRemotes(box.store, Settings(git=git, github=GitHubConfig(token_env="LAB_TOKEN")))

    def fetch(url):
        return remotes.read(ShallowMirror, str(url), NO_LOGIN, lambda mirror: mirror.resolve("main")[0])

    for folder in (hosted, shared.resolve()):
        assert fetch(folder) == box.git("rev-parse", "HEAD", folder=folder)
    for url in (private, private.resolve(), private.resolve().as_uri(), box.top / "shared/../private"):
        with pytest.raises(StokerError, match="is a folder of the service's machine"):
            fetch(url)
