"""The service waits for a store that is locked or whose disk is full, says so, and answers meanwhile."""

import signal
import sqlite3
from contextlib import closing, contextmanager

import httpx
from support.box import until
from support.disks import small_disk
from support.server import Server

from stoker.store.database import WriteObstacle
from stoker.store.store import Store


@contextmanager
def locked(box):
    with closing(sqlite3.connect(box.store / "stoker.db", timeout=60)) as outsider:
        outsider.execute("BEGIN IMMEDIATE")
        yield


def wait_for_health(server, status):
    def has_status():
        assert server.running
        try:
            answer = server.http.get("/healthz")
        except httpx.ConnectError:
            return False
        return answer.json()["status"] == status and answer

    return until(has_status, f"/healthz to say {status}")


def test_while_another_process_holds_the_lock_requests_are_answered_and_nothing_is_lost(box):
    box.steps("- run: mark up $GITHUB_SHA; await go\n- run: echo said; mark done", job="concurrency: one")
    box.commit()
    with Server(box) as server:
        token = server.token()
        (first,) = server.push()
        until(lambda: box.marks, "the job")
        with locked(box):
            box.mark("go")
            payload = server.push_payload() | {"repository": server.repository()}
            assert server.post("push", payload, "again").status_code == 202
            box.marked("done")
            assert wait_for_health(server, "store_locked").status_code == 503
            assert server.post("push", payload, "again").status_code == 202
            for page in ("/", f"/runs/{first}", f"/api/v1/runs/{first}", "/events"):
                assert server.http.get(page).status_code == 200
            refusal = server.http.post(f"/api/v1/runs/{first}/cancel", headers=token)
            assert refusal.status_code == 503 and "write lock" in refusal.text
            for command in ("runs --all", f"show {first}", f"logs {first}", "events", "token list", "backup copy.zip"):
                server.stoker(*command.split())
        wait_for_health(server, "ready")
        assert len(server.outcomes("again")) == 1
        assert [run["conclusion"] for run in server.settle()] == ["success", "success"]
        assert "said" in server.stoker("logs", first).out and box.marks.count("done") == 2


def test_webhooks_accepted_while_locked_survive_a_restart_and_keep_their_order(box):
    box.steps("- run: 'true'")
    box.commit()
    with Server(box) as server:
        with locked(box):
            wait_for_health(server, "store_locked")
            deliveries = [server.deliver("push", server.push_payload()) for _ in range(3)]
            server.stop()
            server.launch()
            wait_for_health(server, "store_locked")
        wait_for_health(server, "ready")
        server.outcomes(deliveries[-1])
        assert [event.delivery for event in server.events()] == deliveries


def test_a_command_that_reads_does_not_wait_to_close_a_killed_run(box):
    box.steps("- run: mark up; sleep 300")
    killed = box.start("run")
    box.marked("up")
    killed.process.kill()
    killed.finish(-signal.SIGKILL)
    with locked(box):
        assert box.stoker("runs", "--json").json["runs"][0]["id"] == 1
    assert box.stoker("runs", "--json").json["runs"][0]["conclusion"] == "cancelled"


def test_on_a_full_disk_the_service_waits_and_then_continues(box):
    box.steps("- run: mark ran", head="on: workflow_dispatch")
    box.commit()
    with small_disk(box, "16m") as on_disk, Server(box) as server:
        token = {"Authorization": f"Bearer {server.stoker('token', 'create', 't', '--write', '--json').json['token']}"}
        order = {"repository": server.name, "workflow": "w.yml"}
        server.http.get("/api/v1/workflows", params={"ref": "main"}).raise_for_status()
        on_disk("cat /dev/zero > $STOKER_HOME/filler || true")
        for padding in (200_000, 10_000, 0):  # these use up the room that was kept for the store
            while server.post("ping", {"repository": server.repository(), "zen": "x" * padding}).is_success:
                pass
        assert server.http.post("/api/v1/dispatches", json=order, headers=token).status_code == 503
        assert wait_for_health(server, "store_full").status_code == 503
        assert server.http.get("/").status_code == 200
        on_disk("rm $STOKER_HOME/filler")
        wait_for_health(server, "ready")
        run = server.http.post("/api/v1/dispatches", json=order, headers=token).json()["id"]
        until(lambda: server.http.get(f"/api/v1/runs/{run}").json()["conclusion"] == "success", "the run")


def test_a_transaction_that_a_full_disk_rolled_back_is_redone(box):
    """SQLite's own limit on the size of a database stands in for the disk."""
    with Store(box.store) as store:
        database, waits = store.database, []

        def make_room(obstacle):
            waits.append(obstacle)
            database.execute("PRAGMA max_page_count = 1000000")

        database.execute("CREATE TABLE notes (id INTEGER PRIMARY KEY, body)")
        database.execute("PRAGMA max_page_count = 1")
        database.on_wait = make_room
        with database.transaction():
            ids = [database.execute("INSERT INTO notes (body) VALUES (?)", ["x" * n]).lastrowid for n in (1, 99_999, 2)]
        assert waits == [WriteObstacle.FULL, None]
        assert dict(database.execute("SELECT id, length(body) FROM notes")) == dict(
            zip(ids, (1, 99_999, 2), strict=True)
        )
