"""Jobs of mixed sizes on a captured machine with eight GPUs, while the service is killed again and again.

With STOKER_TESTS_FULL=1 there are 40 jobs, all on GitHub's real runner, and 20 kills. Otherwise there are fewer of
each, and only the largest job gets the real runner.
"""

import os
import random
import time

import pytest
from support.box import until
from support.hosts import captured_host
from support.real_runner import RUNNER, needs_real_runner
from support.scale_sets import workflow
from support.scale_sets_checks import gpu_states, places_with_credentials, scale_set, settle, stored_jobs

from stoker.store.store import Store

IS_FULL = bool(os.environ.get("STOKER_TESTS_FULL"))
SIZES = [1, 2, 1, 1, 8, 1, 2, 4, 1, 2] * (4 if IS_FULL else 1)
HOLD = """
    for gpu in ${{STOKER_GPUS//,/ }}; do mkdir {held}/$gpu; done
    mark "job {number} has $(tr , '\\n' <<< $STOKER_GPUS | wc -l)"
    env -u RUNNER_TRACKING_ID setsid sleep 600 >/dev/null 2>&1 & remember $!
    sleep 1
    for gpu in ${{STOKER_GPUS//,/ }}; do rmdir {held}/$gpu; done
"""


def known_sessions(box):
    with Store(box.store) as store:
        return {session for (session,) in store.database.execute("SELECT session_id FROM scale_set_sessions")}


@needs_real_runner
@pytest.mark.parametrize("kills", [0, 20] if IS_FULL else [4])
def test_each_job_runs_once_on_gpus_of_its_own_and_nothing_is_left(box, github, kills):
    captured_host(box.host, "mi210-x8")
    (held := box.top / "held").mkdir()
    github.session_seconds = 5  # a kill may come between a session's creation and its reply
    runners = {size: RUNNER if IS_FULL or size == 8 else None for size in set(SIZES)}
    tables = "".join(scale_set(github, f"mi210-{size}gpu", size, runner) for size, runner in runners.items())
    chance = random.Random(17)

    with github.served(tables) as server:
        jobs = [
            github.queue(f"mi210-{size}gpu", workflow(HOLD.format(held=held, number=number)))
            for number, size in enumerate(SIZES)
        ]
        for kill in range(kills):
            until(lambda: sum(bool(job.times_run) for job in jobs) >= 0.8 * len(jobs) * kill / kills, "more jobs")  # noqa: B023
            time.sleep(chance.random())
            assert not all(job.result for job in jobs)
            server.kill()
            server.start()
        for job in jobs:
            github.wait(job)
        settle(github, server)

        assert [(job.result, job.times_run) for job in jobs] == [("succeeded", 1)] * len(jobs)
        assert sorted(box.marks) == sorted(f"job {number} has {size}" for number, size in enumerate(SIZES))
        stored = sorted((job["conclusion"], len(job["gpus"])) for job in stored_jobs(server))
        assert stored == [("success", size) for size in sorted(SIZES)]
        assert len(box.remembered) == len(jobs)
        until(lambda: gpu_states(server) == ["free"] * 8, "every GPU to be free")
        assert not places_with_credentials(github, box.store)
        until(lambda: known_sessions(box) >= {one.id for one in github.sessions.values()}, "lost sessions to lapse")
    assert not github.sessions
