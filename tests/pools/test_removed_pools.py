"""A pool leaves the configuration, or a run is given up, while one of its jobs runs on another machine."""

import pytest
from support.box import alive, until

PATIENCE_OF_THE_POOL = 3600
"""So long that no agent gives its job up by itself during a test."""


@pytest.fixture(params=["ssh", "slurm", "vast"])
def pool(request):
    return request.getfixturevalue(f"{request.param}_pool")


def test_its_job_goes_on_and_can_be_cancelled(pool):
    box = pool.box
    box.steps("- run: remember $$; mark began; await go\n- run: remember $$; mark second; await never", "runs-on: gpu")
    with pool.server(PATIENCE_OF_THE_POOL) as server:
        (run,) = server.push()
        box.marked("began")
        until(lambda: server.run(run)["jobs"][0]["status"] == "in_progress", "the job's start to be stored")
        server.kill()
        server.file.write_text(server.file.read_text().partition("[runners")[0])
        server.start()
        box.mark("go")
        until(lambda: "second" in server.stoker("logs", run).out, "the log to go on")
        assert server.run(run)["status"] == "in_progress"
        server.stoker("cancel", run, "--force")
        assert server.wait(run)["conclusion"] == "cancelled"
        pool.becomes_clean()


def test_the_job_of_a_workflow_that_no_longer_loads_is_ended(pool):
    box = pool.box
    box.steps("- run: remember $$; mark began; sleep 600", "runs-on: gpu")
    with pool.server(PATIENCE_OF_THE_POOL) as server:
        (run,) = server.push()
        box.marked("began")
        server.kill()
        with server.store() as store:
            store.runs.replace_request(run, store.runs.request(run).replace(b"steps:", b"stops:"))
        server.start()
        assert "no longer loads" in server.wait(run)["reason"]
        until(lambda: not alive(*box.remembered), "the job to be ended")
        pool.becomes_clean()
