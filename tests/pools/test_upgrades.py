"""The current program takes over the launches and the rentals that release 0.1.0 left in each kind of pool."""

import socket
import sqlite3
import subprocess
from contextlib import closing

import msgspec
import pytest
from support.box import until
from support.server import Server

from stoker.engine.launch_record import LaunchRecord
from stoker.store.rentals import RentalLedger
from stoker.transport.agent_socket import start_agent


def stored_launches(box):
    with closing(sqlite3.connect(box.store / "stoker.db")) as database:
        rows = database.execute("SELECT * FROM launches").fetchall()
    return [msgspec.json.decode(row[-1], type=LaunchRecord) for row in rows]


def rentals(box, *flags):
    return box.stoker("rentals", "--json", *flags).json


@pytest.mark.parametrize("kind", ["ssh", "slurm", "vast"])
def test_a_running_job_goes_on(request, release, kind):
    pool = request.getfixturevalue(f"{kind}_pool")
    box = pool.box
    box.steps("- run: mark began; await upgraded; echo still here", "runs-on: gpu")
    box.commit()
    server = pool.server()
    release.call(server.start).deliver("push", server.push_payload())
    box.marked("began")
    until(lambda: stored_launches(box)[0].began_a_step, "the step's start to be stored")
    server.kill()
    with server:
        box.mark("upgraded")
        run = server.wait(1)
        assert (run["conclusion"], run["retried"]) == ("success", [])
        assert "still here" in server.stoker("logs", 1).out
        pool.becomes_clean()
    assert box.marks == ["began", "upgraded"]
    assert [rental["state"] for rental in rentals(box)["rentals"]] == (["destroyed"] if kind == "vast" else [])


def test_a_job_that_was_pending_in_slurm_runs_from_its_old_batch_script(slurm_pool, cluster, release):
    box = slurm_pool.box
    box.steps("- run: mark ran in $SLURM_JOB_ID", "runs-on: gpu")
    box.commit()
    other = cluster("sbatch", "--parsable", "--nodes=2", "--exclusive", "--output=/dev/null", "--wrap=sleep 600")
    server = slurm_pool.server()
    release.call(server.start).deliver("push", server.push_payload())
    until(lambda: any("job" in launch.state.backend_state for launch in stored_launches(box)), "the submission")
    server.kill()
    (pending,) = set(cluster.queue()) - {other}
    with server:
        cluster("scancel", other)
        assert server.wait(1)["conclusion"] == "success"
    assert box.marks == [f"ran in {pending}"]


def test_an_old_agent_without_a_job_is_dismissed_and_the_job_is_launched_again(box, release):
    box.steps("- run: mark began ${{ matrix.n }}; await go", "strategy: {matrix: {n: [1, 2]}}")
    box.commit()
    with Server(box, server="jobs = 1") as server:
        (run,) = server.push()
        box.marked("began 1")
        server.kill()
        (key,) = (launch.state.key for launch in stored_launches(box) if not launch.state.agent)
        control, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with control, theirs:
            command = [*release.python, "-c", "from stoker.agent.spawner import main; main()"]
            old_spawner = subprocess.Popen(command, stdin=theirs, env=box.env)
            start_agent(control, box.store, key).close()
        server.start()
        box.mark("go")
        done = server.wait(run)
        assert (done["conclusion"], done["retried"]) == ("success", [])
        assert "AWAITING_AGENT -> REQUEUED" in server.started.text()
        assert old_spawner.wait(60) == 0
    assert box.marks == ["began 1", "go", "began 2"]
    assert "received the job 'a (2)'" in (box.store / "agents.log").read_text()


def test_the_ledger_is_imported_once_and_also_from_a_backup(box, vast, release):
    vast.offer(0.1, ends_as="exited")
    vast.offer(0.2)
    box.steps("- run: mark ran", "runs-on: gpu")
    release.call(box.run)
    release.call(box.stoker, "backup", box.top / "copy.zip")
    before = release.call(rentals, box)
    assert (len(before["rentals"]), len(before["avoided"])) == (2, 1)
    assert rentals(box) == before
    assert rentals(box, "--forgive", "vast-1")["avoided"] == rentals(box)["avoided"] == []
    box.store.rename(box.top / "old")
    box.stoker("restore", box.top / "copy.zip")
    assert rentals(box) == before


def test_a_rental_that_a_released_command_still_manages_is_left_to_it(box, vast, release):
    vast.offer()
    box.steps("- run: mark began; await go", "runs-on: gpu")
    run = release.call(box.start, "run")
    box.marked("began")
    assert [rental["state"] for rental in rentals(box, "--sweep")["rentals"]] == ["running"]
    box.mark("go")
    run.finish()
    (rental,) = rentals(box)["rentals"]
    assert (rental["state"], rental["estimated"], vast.live) == ("destroyed", False, [])
    assert not (box.store / "rentals/ledger.db").exists()


def test_what_a_released_command_records_after_the_first_import_is_kept(box, vast, release):
    vast.offer()
    box.steps("- run: mark began; await go", "runs-on: gpu")
    run = release.call(box.start, "run")
    box.marked("began")
    rentals(box)
    with closing(sqlite3.connect(box.store / "stoker.db")) as database, database:  # as if imported during the boot
        database.execute("UPDATE rentals SET record = json_remove(CAST(record AS TEXT), '$.has_job')")
    rentals(box)
    with closing(RentalLedger(box.store)) as ledger:
        assert [rental.has_job for rental in ledger.open_rentals()] == [True]
    box.mark("go")
    run.finish()
