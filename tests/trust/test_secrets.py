"""Which served job gets which secret or variable, and where they must never appear."""

import base64
from pathlib import Path

from support.forks import finished
from support.server import SECRET, Server

VALUE = "the value of the stored secret"


def read_proc_files(pattern):
    for path in Path("/proc").glob(pattern):
        try:
            yield path.read_bytes()
        except OSError:
            continue


def test_a_secret_is_in_no_log_stored_file_or_argument(box):
    box.steps(
        """
        - run: echo "$KEY"; printf %s "$KEY" | base64; echo "::error::$KEY"; echo "$KEY" >> $GITHUB_STEP_SUMMARY
        - {id: s, name: "${{ env.KEY }}", run: 'echo "out=$KEY" >> $GITHUB_OUTPUT; mark ${#KEY}; await go'}
        """,
        job="env: {KEY: '${{ secrets.KEY }}'}\noutputs: {out: '${{ steps.s.outputs.out }}'}",
    )
    box.commit()
    with Server(box) as server:
        server.put_secret("KEY", VALUE)
        (run,) = server.push()
        box.marked(str(len(VALUE)))
        assert not any(VALUE.encode() in cmdline for cmdline in read_proc_files("[0-9]*/cmdline"))
        box.mark("go")
        job = finished(server, run)["a"]
        assert "***" in job["log"] and job["outputs"] == {}
        stored = [path.read_bytes() for path in box.store.rglob("*") if path.is_file()]
    for form in (VALUE.encode(), base64.b64encode(VALUE.encode())):
        assert not any(form in data for data in [*stored, server.started.text().encode()])


def test_secrets_are_restricted_to_their_repository_environment_and_branches(box):
    steps = '[run: "mark $GITHUB_REF_NAME $GITHUB_JOB ${{ secrets.KEY }} ${{ secrets.OTHERS }} ${{ secrets.MAINS }}"]'
    box.jobs(f"plain:\n  steps: {steps}\nstaged:\n  environment: Staging\n  steps: {steps}")
    box.commit()
    with Server(box) as server:
        server.put_secret("KEY", "general")
        server.put_secret("KEY", "of-staging", "--environment", "staging", "--branch", "main")
        server.put_secret("MAINS", "of-main", "--branch", "main")
        server.put_secret("OTHERS", "foreign", "--repo", "acme/other")
        finished(server, *server.push())
        box.git("checkout", "-qb", "topic")
        jobs = finished(server, *server.push(), "staged")
    assert sorted(map(str.split, box.marks)) == [
        ["main", "plain", "general", "of-main"],
        ["main", "staged", "of-staging", "of-main"],
        ["topic", "plain", "general"],
    ]
    assert "MAINS is withheld" in jobs["plain"]["log"]
    assert "refs/heads/topic may not use the environment 'staging'" in jobs["staged"]["reason"]


def test_steps_inherit_only_an_allow_list(box):
    box.preloaded = None  # /proc does not show a fork's variables
    box.steps(
        """
        - run: |
            remember $PPID; mark "[$PRIVATE] [$MODEL_CACHE] [$KERNELS_WEBHOOK] [$TZ]"; await go
        """
    )
    box.commit()
    server = Server(box, server='inherit = ["MODEL_*", "KERNELS_*"]')
    server.env |= {"PRIVATE": "private", "MODEL_CACHE": "/models", "TZ": "UTC"}
    with server:
        server.push()
        box.marked("[] [/models] [] [UTC]")
        (environment,) = read_proc_files(f"{box.remembered[0]}/environ")
    assert b"PRIVATE=" not in environment and SECRET.encode() not in environment
