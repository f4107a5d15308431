"""One job fills the disk that holds the store. It fails once, as a code failure, and everything else keeps running."""

from textwrap import dedent

import pytest
from support.box import until
from support.disks import small_disk
from support.server import Server

FILLERS = {
    "its log": "- run: yes a long line of the log",
    "a file, in one go": "- run: cat /dev/zero > big",
    "a file, and it hides the failure": "- run: cat /dev/zero > big || true",
    "many files, slowly": "- run: while :; do head -c 1M /dev/zero > $RANDOM$RANDOM || true; sleep 0.01; done",
    "a file elsewhere": "- run: f=$RUNNER_TOOL_CACHE/big; exec 3> $f; rm $f; cat /dev/zero >&3 || sleep 300",
    "an artifact": """
        - run: head -c 100M /dev/urandom > {elsewhere}
        - {{uses: actions/upload-artifact@v4, with: {{path: {elsewhere}, compression-level: 0}}}}
    """,
}


@pytest.mark.parametrize("how", FILLERS)
def test_the_job_that_fills_the_disk_fails_alone(box, how):
    steps = FILLERS[how].format(elsewhere=box.top / "big")
    box.steps(f"- run: mark up; until grep -q over {box.top}/mark; do date; sleep 0.02; done; echo end")
    box.steps(f"- run: await up; mark try\n{dedent(steps)}", name="filler.yml")
    with small_disk(box, "64m"), Server(box, server="jobs = 2") as server:

        def ended(run):
            """Return the run if it has ended. Over HTTP, since only the service's mount namespace has the store."""
            answer = server.http.get(f"/api/v1/runs/{run}").json()
            return answer.get("status") == "completed" and answer

        server.deliver("push", server.push_payload())
        (job,) = until(lambda: ended(1), "the filler")["jobs"]
        assert (job["conclusion"], job["machine_fault"], box.marks.count("try")) == ("failure", False, 1)
        assert "filled the disk" in job["reason"]
        box.mark("over")
        assert until(lambda: ended(2), "its neighbour")["conclusion"] == "success"
        assert server.stoker("logs", 2).out.rstrip().endswith("end")
        assert server.http.get("/healthz").status_code == 200
