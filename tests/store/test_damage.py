"""A store that is damaged, deleted or restored: the user is told, runs are never mixed up, and nothing is deleted."""

import shutil
import sqlite3
import zipfile
from contextlib import closing

import pytest
from support.server import Server

from stoker.store.rentals import RentalLedger

PAGE_SIZE = 4096


def run_printing(box, word):
    box.steps(f"- run: echo {word} | tee made\n- {{uses: actions/upload-artifact@v4, with: {{path: made}}}}")
    return box.run()


def logs_under(folder):
    return "".join(path.read_text() for path in folder.rglob("*.log"))


def write_damaged_old_ledger(home):
    """Release 0.1.0 kept the rentals in this separate database."""
    (home / "rentals").mkdir(exist_ok=True)
    with closing(sqlite3.connect(home / "rentals/ledger.db")) as connection:
        connection.executescript("CREATE TABLE rentals (record); CREATE TABLE avoided (x); PRAGMA user_version = 1")
    corrupt(home / "rentals/ledger.db", "avoided")


def corrupt(database, table):
    """Overwrite the first page of a table or an index."""
    with closing(sqlite3.connect(database)) as connection:
        connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        (page,) = connection.execute("SELECT rootpage FROM sqlite_master WHERE name = ?", (table,)).fetchone()
    with database.open("r+b") as file:
        file.seek((page - 1) * PAGE_SIZE)
        file.write(b"\xa5" * PAGE_SIZE)


def test_restore_leaves_out_a_stale_write_ahead_log_and_deletes_nothing(box):
    run_printing(box, "first")
    box.stoker("backup", box.top / "copy.zip")
    with closing(sqlite3.connect(box.store / "stoker.db")) as keeps_the_log:
        keeps_the_log.execute("SELECT * FROM runs").fetchall()
        run_printing(box, "second")
        shutil.copy(box.store / "stoker.db-wal", box.top / "wal")
    (box.top / "wal").rename(box.store / "stoker.db-wal")
    (box.store / "stoker.db").unlink()
    printed = box.stoker("restore", box.top / "copy.zip").out
    with closing(sqlite3.connect(box.store / "stoker.db")) as restored:
        assert restored.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        assert restored.execute("SELECT id FROM runs").fetchall() == [(1,)]
    assert "set-aside" in printed and "second" in logs_under(box.store / "set-aside")
    run_printing(box, "third")
    assert "second" not in box.stoker("logs", 2).out and "first" in box.stoker("logs", 1).out


@pytest.mark.parametrize("how", ["deleted", "emptied", "a newline", "an older copy"])
def test_a_new_run_never_gets_the_files_of_an_old_one(box, how):
    box.stoker("runs")
    database = box.store / "stoker.db"
    older = database.read_bytes()
    run_printing(box, "first")
    if how == "deleted":
        database.unlink()
    else:
        database.write_bytes({"emptied": b"", "a newline": b"\n"}.get(how, older))
    warnings = box.stoker("gc").err + run_printing(box, "second").err
    log = box.stoker("logs", 1).out
    assert "first" not in log and "second" in log
    assert "set-aside" in warnings and "first" in logs_under(box.store / "set-aside")
    (artifact,) = (box.store / "set-aside").rglob("*.zip")
    assert zipfile.ZipFile(artifact).read("made") == b"first\n"


@pytest.mark.parametrize(
    ("table", "commands"),
    [("runs", ["runs", "gc", "run"]), ("steps", ["show 1", "logs 1", "run"]), ("jobs_by_run", ["rerun 1"])],
)
def test_a_command_reports_damage_that_it_finds(box, table, commands):
    run_printing(box, "first")
    box.stoker("backup", backup := box.top / "copy.zip")
    whole = backup.read_bytes()
    corrupt(box.store / "stoker.db", table)
    for command in (*commands, f"backup {backup}"):
        printed = box.stoker(*command.split(), status=3).err
        assert "damaged" in printed and "stoker restore" in printed
    assert backup.read_bytes() == whole and "first" in logs_under(box.store / "logs")


def test_damage_that_sqlite_does_not_notice_is_reported(box):
    run_printing(box, "first")
    with closing(sqlite3.connect(box.store / "stoker.db")) as connection, connection:
        connection.execute("UPDATE requests SET body = substr(body, 1, 100)")
    assert "damaged" in box.stoker("rerun", 1, status=3).err


@pytest.mark.parametrize("flaw", ["a table", "empty", "an old ledger"])
def test_a_backup_with_a_damaged_database_is_refused(box, flaw):
    run_printing(box, "first")
    box.stoker("backup", box.top / "copy.zip")
    shutil.unpack_archive(box.top / "copy.zip", unpacked := box.top / "unpacked")
    if flaw == "empty":
        (unpacked / "stoker.db").write_bytes(b"")
    elif flaw == "a table":
        corrupt(unpacked / "stoker.db", "steps")
    else:
        write_damaged_old_ledger(unpacked)
    bad = shutil.make_archive(box.top / "bad", "zip", unpacked)
    (box.store / "stoker.db").unlink()
    assert "not a whole backup" in box.stoker("restore", bad, status=2).err
    assert not (box.store / "stoker.db").exists() and "first" in logs_under(box.store / "logs")


def test_a_damaged_old_ledger_stops_a_backup_and_is_replaced_by_restore(box):
    box.stoker("runs")
    with closing(RentalLedger(box.store)) as ledger:
        ledger.avoid("vast-7", "its GPU failed", 30)
    box.stoker("backup", box.top / "copy.zip")
    write_damaged_old_ledger(box.store)
    box.stoker("runs")
    assert "ledger of rentals is damaged" in box.stoker("rentals", status=3).err
    assert "ledger of rentals is damaged" in box.stoker("backup", box.top / "copy.zip", status=3).err
    (box.store / "stoker.db").unlink()
    box.stoker("restore", box.top / "copy.zip")
    assert [entry["machine"] for entry in box.stoker("rentals", "--json").json["avoided"]] == ["vast-7"]
    assert list(box.store.glob("set-aside/*/rentals/ledger.db"))


def test_the_service_reports_damage_on_a_page_and_stops_when_its_engine_finds_it(box):
    run_printing(box, "first")
    corrupt(box.store / "stoker.db", "steps")
    box.commit()
    with Server(box) as server:
        page = server.http.get("/jobs/1")
        assert page.status_code == 503 and "damaged" in page.text
        server.deliver("push", server.push_payload())
        assert "stoker restore" in server.started.finish(3).err


def test_the_service_stops_when_its_database_is_deleted(box):
    box.steps("- run: mark ran")
    box.commit()
    with Server(box) as server:
        (box.store / "stoker.db").unlink()
        assert "was deleted" in server.started.finish(3).err
