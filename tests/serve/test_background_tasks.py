"""Start-up, polling, schedules, backups, retention and auto-quarantine."""

import os
import time
from contextlib import closing
from datetime import UTC, datetime

import httpx
import pytest
from support.box import until
from support.hosts import amd_host
from support.server import Server, free_port

from stoker.server.events.schedules import next_due_time
from stoker.store.rentals import RentalLedger
from stoker.store.service.repositories import Schedule


def test_with_no_configuration_it_shows_the_users_runs(box):
    box.steps("- run: echo by hand", head="name: By hand\non: push")
    box.write("stoker.toml", '[server]\nlisten = "a repository must not choose this"')
    box.run()
    port = free_port()
    started = box.start("serve", "--listen", f"127.0.0.1:{port}")
    started.wait_for_output("serving the runs in")
    assert "By hand" in httpx.get(f"http://127.0.0.1:{port}/", trust_env=False).text
    started.process.terminate()
    started.finish()


@pytest.mark.parametrize(
    ("text", "status", "words"),
    [
        ('[repos."a/b"]\nwebhook_secret_env = "UNSET"', 2, "$UNSET, which is unset"),
        ("[repos.kernels]", 2, "OWNER/NAME"),
        ('[server]\nlisten = "8470"', 2, "HOST:PORT"),
        ('[server]\nlisten = "127.0.0.1:0"\n[github]\napp_id = 1', 2, "private_key_file"),
    ],
)
def test_a_wrong_configuration_is_named(box, text, status, words):
    assert words in box.stoker("serve", "--config", box.write("c.toml", text), status=status).err


def test_polling_runs_each_new_commit_and_tag_once(box):
    box.steps("- run: mark $GITHUB_REF $GITHUB_SHA")
    box.commit()
    with Server(box, webhooks=False, repo="poll = 0.1") as server:
        box.marked(f"refs/heads/main {box.commit()}")
        server.settle()
        server.kill()
        box.git("branch", os.fsdecode(b"not-utf8-\xe9"))
        sha = box.commit()
        box.git("tag", "v1", sha)
        server.start()
        box.marked(f"refs/tags/v1 {sha}")
        assert [run["ref"] for run in server.settle()] == ["refs/heads/main", "refs/heads/main", "refs/tags/v1"]


def test_an_event_waits_for_an_unreachable_remote(box):
    box.steps("- run: mark ran")
    box.commit()
    link = box.top / "remote"
    link.symlink_to(box.repo)
    with Server(box, url=link) as server:
        link.unlink()
        server.deliver("push", server.push_payload())
        until(lambda: server.events()[0].problem, "the reason")
        assert "waits" in server.stoker("events").out
        link.symlink_to(box.repo)
        box.marked("ran")


@pytest.mark.parametrize(
    ("cron", "zone", "after", "due"),
    [
        ("0 1 * * *", "UTC", "2026-01-01T01:00", "2026-01-02T01:00"),
        ("30 2 * * *", "America/New_York", "2026-03-08T00:00", "2026-03-08T07:00"),  # that night has no 2:30
        ("0 0 13 * FRI", "UTC", "2026-01-03T00:00", "2026-01-09T00:00"),
    ],
)
def test_when_a_schedule_is_due(cron, zone, after, due):
    start, end = (datetime.fromisoformat(text).replace(tzinfo=UTC).timestamp() for text in (after, due))
    assert next_due_time(Schedule("w.yml", cron, zone), start) == end


def test_a_backup_made_under_load_restores_whole(box):
    box.steps(
        """
        - run: echo said | tee made; mark "${{ secrets.KEY }}"; [ $GITHUB_RUN_NUMBER != 2 ] || await go
        - {uses: actions/upload-artifact@v4, with: {path: made}}
        """
    )
    box.commit()
    with Server(box) as server:
        server.put_secret("KEY", "a stored value")
        ended = server.wait(*server.push())
        (running,) = server.push()
        until(lambda: len(box.marks) == 2, "the second run")
        with closing(RentalLedger(box.store)) as ledger:
            ledger.avoid("vast-7", "its GPU failed", 30)
        server.stoker("backup", "copy.zip")
        assert "already holds a store" in server.stoker("restore", "copy.zip", status=2).err
    box.store.rename(box.top / "old")
    box.write("cut.zip", (box.top / "copy.zip").read_bytes()[:-200], box.top)
    assert "not a whole backup" in server.stoker("restore", "cut.zip", status=2).err
    server.stoker("restore", "copy.zip")
    assert [entry["machine"] for entry in server.stoker("rentals", "--json").json["avoided"]] == ["vast-7"]
    with Server(box) as server:
        assert (server.run(ended["id"]), server.run(running)["conclusion"]) == (ended, "cancelled")
        assert "said" in server.stoker("logs", ended["id"]).out
        (artifact,) = server.stoker("artifacts", ended["id"], "--json").json["artifacts"]
        assert os.path.getsize(artifact["path"]) == artifact["size"]
        assert server.stoker("rerun", ended["id"], "--json").jobs == {"a": "success"}
    assert box.marks == ["a stored value"] * 3


def test_old_runs_are_removed_once_a_day(box):
    box.steps("- run: echo said")
    box.commit()
    with Server(box, server="keep_days = 30") as server:
        old, new = (server.wait(*server.push())["id"] for _ in range(2))
        server.stop()
        with server.store() as store:
            past = time.time() - 31 * 86_400
            store.database.execute("UPDATE runs SET created_at = ?, finished_at = ? WHERE id = ?", (past, past, old))
        os.utime(box.store / "tidied", (0, 0))
        server.start().started.wait_for_output("removed 1 old run")
        assert [run["id"] for run in server.runs()] == [new]
    assert [path.name for path in box.store.glob("logs/*")] == [str(new)]


def test_a_gpu_that_failures_are_attributed_to_is_quarantined(box):
    amd_host(box.host, 4)
    box.steps("- {name: Test, run: '[ $STOKER_GPUS != renderD128 ]'}", "runs-on: gpu-1")
    box.commit()
    box.git("remote", "add", "origin", "https://github.com/acme/kernels")
    box.stoker("sweep", "--job", "a", "--step", "Test", "--repeat", 20, status=1)
    with Server(box, "[verdicts]\nquarantine = true") as server:
        assert server.wait(*server.push())["conclusion"] == "failure"
        server.started.wait_for_output("renderD128 is quarantined")
        assert server.wait(*server.push())["conclusion"] == "success"
