"""The service restarts with a configuration that cannot run a job in progress.

The job continues, or is really ended.
"""

import pytest
from support.box import PATIENCE, alive, until
from support.hosts import amd_host
from support.server import Server

GPU = "[runners.lab-box]\ngpus = 1\n"
JOBS = """
    a:
      runs-on: lab-box
      steps:
        - run: remember $$; mark started $GITHUB_RUN_ID; await go $GITHUB_RUN_ID; mkdir made; touch made/file
        - {uses: actions/upload-artifact@v4, with: {path: made}}
        - {uses: actions/cache/save@v4, with: {path: made, key: made}}
    b:
      needs: a
      runs-on: lab-box
      steps: [run: mark never]
"""


@pytest.mark.parametrize(
    ("entry", "message"), [("repos", "is not served here"), ("runners", "no runner is configured")]
)
def test_a_job_outlives_its_entry_and_can_be_cancelled(box, entry, message):
    amd_host(box.host, 2)
    box.jobs(JOBS)
    box.commit()
    with Server(box, runners=GPU) as server:
        (first,), (second,) = server.push(), server.push()
        box.marked("started 1")
        box.marked("started 2")
        until(lambda: all(run["jobs"][0]["status"] == "in_progress" for run in server.runs()), "both to have started")
        server.kill()
        config = server.file.read_text().partition(f"[{entry}")[0]
        server.file.write_text(config + GPU if entry == "repos" else config)
        server.start()
        assert [run["jobs"][0]["status"] for run in server.runs()] == ["in_progress"] * 2
        box.mark("go 1")
        finished, refused = server.wait(first)["jobs"]
        assert (finished["conclusion"], refused["conclusion"]) == ("success", "failure") and message in refused[
            "reason"
        ]
        server.stoker("cancel", second, "--force")
        assert server.wait(second)["conclusion"] == "cancelled"
        until(lambda: not box.leftovers(), "the cancelled job to be gone")


@pytest.mark.parametrize(
    "damage",
    [
        "UPDATE requests SET body = CAST(replace(CAST(body AS TEXT), 'needs:', 'nedds:') AS BLOB)",
        "UPDATE requests SET body = CAST(replace(CAST(body AS TEXT), 'lab-box', '${{ fromJSON(github) }}') AS BLOB)",
        "INSERT INTO facts (run, body) VALUES (1, CAST('unreadable' AS BLOB))",
    ],
    ids=["workflow", "label", "facts"],
)
def test_the_job_of_a_run_that_cannot_be_resumed_is_ended(box, damage):
    amd_host(box.host, 1)
    box.jobs(JOBS)
    box.commit()
    with Server(box, runners=GPU) as server:
        (run,) = server.push()
        box.marked("started 1")
        server.kill()
        with server.store() as store:
            store.database.execute(damage)
        (step,) = box.remembered
        server.start()
        assert server.wait(run)["conclusion"] != "success"
        until(lambda: not alive(step) and not list(box.store.glob("agents/*")), "the job and its agent to be gone")
        assert "go 1" not in box.marks
        server.push()
        box.marked("started 2")
        server.cancel_all()
        server.started.process.terminate()  # its log may hold the traceback of the run that it gave up
        assert server.started.process.wait(PATIENCE) == 0


def test_a_job_that_waits_for_a_gpu_does_not_start_once_its_runner_is_gone(box):
    amd_host(box.host, 1)
    box.jobs(JOBS)
    box.commit()
    with Server(box, runners=GPU) as server:
        (first,) = server.push()
        box.marked("started 1")
        (second,) = server.push()
        until(lambda: server.run(second)["jobs"][0]["reason"], "the second job to wait")
        server.kill()
        server.file.write_text(server.file.read_text().replace(GPU, ""))
        server.start()
        assert "no runner is configured" in server.wait(second)["jobs"][0]["reason"]
        until(lambda: len(list(box.store.glob("agents/*"))) == 1, "the waiting job's agent to be gone")
        box.mark("go 1")
        server.wait(first)
    assert "started 2" not in box.marks
