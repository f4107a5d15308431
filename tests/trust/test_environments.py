"""A served job with an `environment` waits for approval, unless the operator has named the refs that may use it."""

import time

import pytest
from support.box import until
from support.forks import FORK, finished
from support.hosts import amd_host
from support.server import RUNNERS, Server

PUBLISH = '[run: "mark $GITHUB_JOB ${{ secrets.KEY }}"]'
DAY = 86_400


def environment_table(name, keys):
    return f'[repos."acme/kernels".environments.{name}]\n{keys}\n'


def jobs_awaiting_approval(server, run, count=1):
    """Wait until `count` of the run's jobs wait for approval, and return their names."""

    def found():
        document = server.run(run)
        assert document["status"] != "completed", document
        names = sorted(job["name"] for job in document["jobs"] if job["awaits_approval"])
        return len(names) == count and names

    return until(found, f"{count} jobs to wait for approval")


def test_a_job_waits_without_gpus_across_restarts_and_each_attempt_asks_again(box):
    amd_host(box.host, 1)
    box.jobs(f"""
        publish:
          runs-on: gpu
          environment: {{name: "${{{{ format('Py{{0}}', 'PI') }}}}"}}
          steps: {PUBLISH}
        test:
          runs-on: gpu
          steps: [run: mark test; await go]
        announce:
          needs: publish
          steps: [run: mark announce]
    """)
    box.commit()
    with Server(box, runners=f"{RUNNERS}[runners.gpu]\ngpus = 1") as server:
        server.put_secret("KEY", "of-pypi", "--environment", "pypi")
        (run,) = server.push()
        box.marked("test")
        assert box.marks == ["test"]
        server.kill()
        server.start()
        assert jobs_awaiting_approval(server, run) == ["publish"]
        assert "approval" in server.run(run)["jobs"][0]["reason"]
        assert "is for the commit" in server.stoker("approve", run, "--commit", "0" * 40, status=2).err
        assert "'PyPI'" in server.stoker("approve", run).out
        server.kill()  # the job is approved, and still waits for the GPU
        server.start()
        box.mark("go")
        assert finished(server, run)["publish"]["approved_by"]
        assert box.marks == ["test", "go", "publish of-pypi", "announce"]

        box.clear_marks()
        assert server.http.post(f"/api/v1/runs/{run}/rerun", json={}, headers=server.token()).status_code == 202
        box.marked("test")
        assert jobs_awaiting_approval(server, run) == ["publish"]
        server.stoker("cancel", run)
        assert server.wait(run)["conclusion"] == "cancelled"
        assert "waits for no approval" in server.stoker("approve", run, status=2).err
    assert box.marks == ["test"]


def test_a_command_that_waits_for_the_run_says_how_to_approve_it(box):
    box.steps("- run: 'true'", job="environment: pypi", head="on: workflow_dispatch")
    box.commit()
    with Server(box) as server:
        command = box.start("dispatch", "w.yml", "--repo", server.name, "--wait", cwd=box.top)
        command.wait_for_output("stoker approve 1")
        server.stoker("approve", 1)
        assert command.finish().err.count("the environment 'pypi'") == 1


def test_named_refs_need_no_approval_and_other_refs_are_refused(box):
    names = ("release", "staging", "careful", "open", "preview")
    box.jobs(
        "\n".join(f"{name}:\n  environment: {name.upper()}\n  steps: {PUBLISH}" for name in names)
        + f"\nnameless:\n  environment: ${{{{ '' }}}}\n  steps: {PUBLISH}",
        head="on: [push, pull_request]",
    )
    box.commit()
    config = environment_table("Release", 'tags = ["v*"]') + environment_table(
        "careful", 'branches = ["main"]\napproval = true'
    )
    config += environment_table("open", "approval = false") + environment_table(
        "preview", 'branches = ["refs/pull/*/merge"]'
    )

    def passed(run):
        jobs = server.wait(run)["jobs"]
        assert all("may not use the environment" in job["reason"] for job in jobs if job["conclusion"] != "success")
        return {job["name"] for job in jobs if job["conclusion"] == "success"} - {"open", "nameless"}

    with Server(box, config) as server:
        server.put_secret("KEY", "of-staging", "--environment", "staging", "--branch", "main")
        (run,) = server.push()
        assert jobs_awaiting_approval(server, run) == ["careful"]
        server.stoker("approve", run)
        assert passed(run) == {"staging", "careful"}
        box.git("tag", "v1")
        assert passed(*server.send("push", {"ref": "refs/tags/v1", "after": box.git("rev-parse", "v1")})) == {"release"}
        assert passed(*server.pull_request({"new": "x"})) == {"preview"}
        box.git("checkout", "-qb", "v2")
        assert passed(*server.push()) == set()
    assert (box.marks.count("open"), box.marks.count("nameless"), box.marks.count("staging of-staging")) == (4, 4, 1)


def test_environments_of_a_called_workflow_are_approved_one_by_one(box):
    called = "on: {workflow_call: {inputs: {to: {type: string}}}}"
    box.steps("- run: mark ${{ inputs.to }}", "environment: ${{ inputs.to }}\nif: always()", head=called, name="c.yml")
    box.jobs("""
        call:
          strategy: {matrix: {to: [staging, production]}}
          uses: ./.github/workflows/c.yml
          with: {to: "${{ matrix.to }}"}
    """)
    box.commit()
    with Server(box) as server:
        (run,) = server.push()
        jobs_awaiting_approval(server, run, 2)
        assert "'production'" in server.stoker("approve", run, "--environment", "productoin", status=2).err
        server.stoker("approve", run, "--environment", "Staging")
        box.marked("staging")
        assert jobs_awaiting_approval(server, run) == ["call (production) / a"]
        server.stoker("cancel", run)
        assert server.wait(run)["conclusion"] == "cancelled"
    assert box.marks == ["staging"]


def test_approving_a_forks_commit_does_not_approve_an_environment(box):
    box.steps(PUBLISH, "environment: pypi", head="on: pull_request_target")
    box.commit()
    with Server(box) as server:
        (run,) = server.pull_request({"new": "x"}, fork=FORK)
        server.stoker("approve", run)
        assert jobs_awaiting_approval(server, run) == ["a"] and box.marks == []
        server.stoker("approve", run)
        finished(server, run)


def test_an_approval_reaches_only_the_jobs_that_it_names(box):
    box.jobs(f"a:\n  environment: staging\n  steps: {PUBLISH}\nb:\n  needs: a\n  environment: live\n  steps: {PUBLISH}")
    box.commit()
    with Server(box) as server:
        (run,) = server.push()
        document = server.http.get(f"/api/v1/runs/{run}").json()
        body = {"commit": document["commit_to_approve"], "jobs": [document["jobs"][0]["job_id"]]}

        def approve(scope):
            return server.http.post(f"/api/v1/runs/{run}/approve", json=body, headers=server.token(scope)).status_code

        assert (approve("read"), approve("write")) == (403, 200)
        box.marked("a")
        assert jobs_awaiting_approval(server, run) == ["b"]
        assert approve("write") == 409
        assert jobs_awaiting_approval(server, run) == ["b"]


def test_the_wait_ends_after_thirty_days_or_when_the_refs_are_named(box):
    box.jobs(f"""
        late:
          strategy: {{matrix: {{n: [1, 2]}}}}
          environment: late
          steps: {PUBLISH}
        named:
          environment: named
          steps: {PUBLISH}
    """)
    box.commit()
    with Server(box) as server:
        (run,) = server.push()
        jobs_awaiting_approval(server, run, 3)
        server.stop()
        with server.store() as store:
            for job in store.runs.jobs(run)[:2]:
                assert job.approval_deadline == pytest.approx(time.time() + 30 * DAY, abs=3600)
                job.approval_deadline -= 30 * DAY
                store.runs.save_job(job)
        server.file.write_text(server.file.read_text() + environment_table("named", 'branches = ["main"]'))
        server.start()
        jobs = finished(server, run, "late (1)", "late (2)")
        assert "30 days" in jobs["late (1)"]["reason"] and not jobs["late (1)"]["awaits_approval"]
    assert box.marks == ["named"]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (environment_table("a", 'tags = ["v[1"]'), "'v[1' is not a pattern"),
        (environment_table("a", "approval = true") + environment_table("A", "approval = false"), "differ only in case"),
        (environment_table("a", 'tag = ["v*"]'), "unknown key 'tag'"),
    ],
)
def test_a_wrong_table_is_refused_at_the_start(box, config, message):
    server = Server(box, config)
    server.launch()
    assert message in server.started.finish(2).err
