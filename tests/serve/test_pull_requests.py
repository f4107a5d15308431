"""The merge commits of pull requests, and the approval of commits from forks."""

SHOW = """
    - uses: actions/checkout@v4
      with: {fetch-depth: 2}
    - run: mark $GITHUB_REF $(ls) $(git log -1 --format=%P)
"""


def test_a_pull_request_runs_its_merge_with_the_base_as_it_is_now(server):
    box = server.box
    box.steps(SHOW, head="on:\n  pull_request:\n    paths: [proposed]")
    box.commit()
    payload = server.pull_payload({"proposed": "1"}, number=11)
    head = payload["pull_request"]["head"]["sha"]
    box.write("meanwhile")
    base = box.commit()
    run = server.wait(*server.send("pull_request", payload))
    assert (run["conclusion"], run["branch"]) == ("success", "topic")
    assert box.marks == [f"refs/pull/11/merge meanwhile proposed {base} {head}"]

    box.git("checkout", "-q", "--detach", base)
    box.git("merge", "-q", "--no-ff", "-m", "theirs", head)
    theirs = box.git("rev-parse", "HEAD")
    box.git("update-ref", "refs/pull/11/merge", theirs)
    box.git("checkout", "-q", "main")
    assert server.wait(*server.send("pull_request", payload | {"action": "reopened"}))["sha"] == theirs
    assert server.wait(*server.pull_request({"proposed": "2"}, number=11))["sha"] != theirs

    box.write("proposed", "another")
    box.commit()
    (outcome,) = server.outcomes(server.deliver("pull_request", server.pull_payload({"proposed": "3"}, number=11)))
    assert outcome.reason == "the pull request has a merge conflict"


def test_a_payload_without_a_head_repository_is_trusted_only_if_its_commit_is_on_a_branch(server):
    server.box.steps("- run: mark ran", head="on: pull_request")
    server.box.commit()
    runs = []
    for number, fork in ((12, ""), (13, "eve/kernels")):
        sha = server.pull_payload({"a": fork}, number, fork, branch="bare")["pull_request"]["head"]["sha"]
        pull = {"head": {"ref": "bare", "sha": sha}}
        runs += server.send("pull_request", {"action": "opened", "number": number, "pull_request": pull})
    assert server.wait(runs[0])["conclusion"] == "success"
    assert "approval" in server.run(runs[1])["reason"]
    assert server.box.marks == ["ran"]


def test_an_approval_covers_one_commit(server):
    box, fork = server.box, {"number": 14, "fork": "eve/kernels"}
    box.steps("- run: mark target", head="on: pull_request_target")
    box.steps("- run: mark never", job="if: github.actor == 'acme'", head="on: pull_request", name="gated.yml")
    box.commit()
    first = server.pull_payload({"a": "1"}, **fork)
    gated, old = server.send("pull_request", first)
    assert server.run(gated)["conclusion"] == "skipped"
    second = server.pull_payload({"a": "2"}, **fork)
    _, new = server.send("pull_request", second)
    reviewed, head = (payload["pull_request"]["head"]["sha"] for payload in (first, second))
    assert f"{head[:12]} superseded it" in server.wait(old)["reason"]
    assert f"approval of the commit {head[:12]}" in server.run(new)["reason"]

    assert "waits for no approval" in server.stoker("approve", old, status=2).err
    assert "never approved" in server.stoker("rerun", old, status=2).err
    assert f"is for the commit {head}" in server.stoker("approve", new, "--commit", reviewed, status=2).err
    assert box.marks == []
    server.stoker("approve", new, "--commit", head[:10])
    assert server.wait(new)["conclusion"] == "success"
    server.wait(server.send("pull_request", second | {"action": "reopened"})[1])
    assert box.marks == ["target"] * 2

    third = server.pull_payload({"a": "3"}, **fork)
    _, last = server.send("pull_request", third)
    assert server.run(last)["status"] == "queued"
    server.send("pull_request", third | {"action": "closed"})
    assert server.wait(last)["reason"] == "its pull request was closed"
    assert len(box.marks) == 2


def test_a_run_that_waits_for_approval_supersedes_no_other(server):
    box = server.box
    head = "on: [push, pull_request]\nconcurrency: {group: all, cancel-in-progress: true}"
    box.steps("- run: mark started; await go", head=head)
    (pushed,) = server.push()
    box.marked("started")
    (held,) = server.pull_request({"a": ""}, number=15, fork="eve/kernels")
    box.mark("go")
    assert server.wait(pushed)["conclusion"] == "success"
    server.stoker("cancel", held)
    assert server.wait(held)["conclusion"] == "cancelled"
