"""Events that a job reports while the service is down arrive late, but keep their own times."""

import time
from datetime import datetime

from support.box import until
from support.server import Server

MARKED = "mark {0} $(date +%s.%N); {1}; mark {0} $(date +%s.%N)"


def seconds(text):
    return datetime.fromisoformat(text).timestamp()


def test_steps_keep_their_own_times(box):
    commands = ["await away", "sleep 2", "sleep 1"]
    box.steps("".join(f"- run: {MARKED.format(number, command)}\n" for number, command in enumerate(commands)))
    with Server(box) as server:
        (run,) = server.push()
        until(lambda: box.marks, "the first step")
        server.kill()
        box.mark("away")
        until(lambda: len(box.marks) == 7 and not box.leftovers(), "the job to end")
        ended = time.time()
        time.sleep(2)
        server.start().wait(run)
        (job,) = server.stoker("show", run, "--json").json["jobs"]
    for number, step in enumerate(job["steps"]):
        began, finished = (float(mark.split()[1]) for mark in box.marks if mark.startswith(str(number)))
        assert seconds(step["started_at"]) - 0.5 <= began <= finished <= seconds(step["finished_at"]) + 0.5
    assert seconds(job["steps"][-1]["finished_at"]) <= seconds(job["finished_at"]) <= ended + 1.5
