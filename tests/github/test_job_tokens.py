"""The `GITHUB_TOKEN` of a served job."""

from support.box import until
from support.forks import logs
from support.github import TOKEN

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
