"""Uncommitted files are stored once, however many snapshots hold them."""

import hashlib
import os
import shutil
import time

import pytest
from support.box import until

from stoker.git import snapshot, worktree
from stoker.git.snapshot_files import LARGE_FILE_BYTES

SHOWS_THE_FILES = "- uses: actions/checkout@v4\n  with: {lfs: %s}\n- run: mark $(cat data/* | sha1sum) $(cat edit)"


def stored_bytes(box):
    return sum(path.stat().st_size for path in box.store.glob("snapshot*/**/*") if path.is_file())


def write_data(box, files):
    """Write random data, spread over so many files, and return its digest."""
    parts = [os.urandom(LARGE_FILE_BYTES // files) for _ in range(files)]
    for number, part in enumerate(parts):
        box.write(f"data/{number:02}.bin", part)
    return hashlib.sha1(b"".join(parts)).hexdigest()


@pytest.mark.parametrize("kind", ["large", "many small", "tracked and changed", "under LFS", "in a plain folder"])
def test_snapshots_share_one_copy_which_is_removed_with_its_last_run(box, kind):
    if kind == "under LFS":
        if not shutil.which("git-lfs"):
            pytest.skip("git-lfs is not installed")
        box.git("lfs", "install", "--skip-repo")
        box.git("lfs", "track", "*.bin")
    box.steps(SHOWS_THE_FILES % str(kind == "under LFS").lower())
    if kind == "tracked and changed":
        box.write("data/00.bin", "small")
    if kind == "in a plain folder":
        shutil.rmtree(box.repo / ".git")
    else:
        box.commit()
    digest = write_data(box, 16 if kind == "many small" else 1)
    for edit in ("one", "two"):
        box.write("edit", edit)
        box.run()
    assert LARGE_FILE_BYTES < stored_bytes(box) < 1.1 * LARGE_FILE_BYTES
    shutil.rmtree(box.repo / "data")
    box.stoker("gc")
    box.stoker("rerun", 1)
    assert box.marks == [f"{digest} - {edit}" for edit in ("one", "two", "one")]
    box.stoker("gc", "--days", 0)
    assert stored_bytes(box) == 0


@pytest.fixture
def check_snapshot(box, monkeypatch):
    """A function that takes a snapshot, and checks its tree against what `git add --all` makes."""
    for name in ("HOME", "GIT_CONFIG_NOSYSTEM"):
        monkeypatch.setenv(name, box.env[name])

    def check_snapshot():
        commit, _ = snapshot.create(worktree.describe(box.repo), box.store / "snapshots")
        ours = snapshot.git_with_snapshot(box.repo, box.store / "snapshots" / commit)
        assert snapshot.is_complete(box.repo, box.store / "snapshots", commit)
        shutil.copytree(box.repo, copy := box.top / "copy")
        box.git("add", "--all", folder=copy)
        assert ours("rev-parse", f"{commit}^{{tree}}") == box.git("write-tree", folder=copy)
        shutil.rmtree(copy)

    return check_snapshot


def test_a_large_file_is_taken_as_git_would_whatever_changes(box, check_snapshot):
    box.write("a, [b]/was a file", "tracked")
    box.commit()
    (box.repo / "a, [b]/was a file").unlink()
    path = box.write("a, [b]/was a file/-large *", b"line\r\n" * (LARGE_FILE_BYTES // 6 + 1))
    check_snapshot()
    check_snapshot()
    box.write(".gitattributes", "* text=auto")
    check_snapshot()
    times = path.stat()
    with path.open("r+b") as file:
        file.write(b"LINE")
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    check_snapshot()
    path.chmod(0o755)
    check_snapshot()


def test_an_unchanged_large_file_is_not_read_again(box, check_snapshot):
    """Git passes the file through its filter each time that it reads it."""
    box.git("config", "filter.counted.clean", f"case $PWD in */repo) {box.top}/bin/mark read; esac; cat")
    box.write(".gitattributes", "*.bin filter=counted")
    write_data(box, 1)
    until(lambda: time.time() - (box.repo / "data/00.bin").stat().st_ctime > 2, "the file's time to lie in the past")
    check_snapshot()
    box.clear_marks()
    box.write("edit", "two")
    check_snapshot()
    assert box.marks == []
