"""A full disk and a read-only home, each a real file system in a mount namespace of its own."""

import pytest
from support.box import until
from support.disks import small_disk
from support.server import Server


@pytest.fixture
def disk(box):
    with small_disk(box, "6m") as run_beside:
        yield run_beside


FILL = "cat /dev/zero > $STOKER_HOME/filler 2> /dev/null || true"
FREE = "rm -f $STOKER_HOME/filler"


def conclusions(box):
    return [run["conclusion"] for run in box.stoker("runs", "--json").json["runs"]]


def test_a_disk_that_something_else_fills_is_the_machines_fault(box, disk):
    box.steps("- run: mark began; await full; seq 10000\n- run: mark next")
    run = box.start("run")
    box.marked("began")
    disk(FILL)
    box.mark("full")
    output = run.finish(3).text[-2000:]
    assert "something else filled the disk" in output and "of the job's log are missing" in output
    assert box.leftovers() == []
    disk(FREE)
    box.run()
    assert conclusions(box) == ["success", "failure"]


@pytest.mark.parametrize(
    "step",
    [
        "run: remember $$; yes a long line of the log",
        "run: head -c 4M /dev/urandom > big\n- {uses: actions/upload-artifact@v4, with: {path: big}}",
    ],
    ids=["by its log", "by an artifact"],
)
def test_a_job_that_fills_the_disk_fails_and_the_store_still_opens(box, disk, step):
    box.steps(f"- {step}\n- run: echo next")
    output = box.run(status=1).text
    assert "filled the disk" in output or "No space left" in output, output[-2000:]
    assert box.leftovers() == []
    box.stoker("gc", "--days", "0")
    box.steps("- run: echo fine")
    box.run()
    assert conclusions(box) == ["success"]


def test_on_a_disk_that_is_full_already(box, disk):
    box.steps("- run: mark ran")
    box.run()
    disk(FILL)
    assert str(box.env["STOKER_HOME"]) in box.run(status=3).err
    disk(FREE)
    assert (conclusions(box), box.marks) == (["success"], ["ran"])


def test_the_service_acknowledges_nothing_that_it_cannot_store(box, disk):
    box.steps("- run: mark ran")
    box.commit()
    with Server(box) as server:
        padding = "x" * 1_000_000  # more than the eighth of the disk that is reserved for the database's log
        payload = server.push_payload() | {"repository": server.repository(), "padding": padding}
        disk(FILL)
        assert server.post("push", payload, "one").status_code == 503
        disk(FREE)
        assert server.post("push", payload, "one").status_code == 202
        until(lambda: box.marks == ["ran"], "the run")


def test_a_read_only_home(box, disk):
    box.steps("- run: mark ran")
    box.run()
    disk("mount -o remount,ro $STOKER_HOME")
    for command in ("run", "runs", "serve"):
        assert "Read-only file system" in (output := box.stoker(command, status=3).err) and "STOKER_HOME" in output
    assert box.stoker("plan").out and box.stoker("check").status == 0
    disk("mount -o remount,rw $STOKER_HOME")
    assert conclusions(box) == ["success"]
