"""Uncommitted files are stored once, however many snapshots hold them."""

import hashlib
import os
import shutil
import time

import pytest
from support.sandbox import until

from stoker.git import snapshot, worktree
from stoker.git.snapshot_files import LARGE

SHOWS_THE_FILES = "- uses: actions/checkout@v4\n  with: {lfs: %s}\n- run: mark $(cat data/* | sha1sum) $(cat edit)"


def stored(box):
    return sum(path.stat().st_size for path in box.store.glob("snapshot*/**/*") if path.is_file())


def fill(box, files):
    """Returns the digest of all the data."""
    parts = [os.urandom(LARGE // files) for _ in range(files)]
    for number, part in enumerate(parts):
        box.write(f"data/{number:02}.bin", part)
    return hashlib.sha1(b"".join(parts)).hexdigest()


@pytest.mark.parametrize("kind", ["large", "many small", "tracked and changed", "under LFS", "in a plain folder"])
def test_edits_share_one_copy_which_goes_with_its_last_run(box, kind):
    if kind == "under LFS":
        if not shutil.which("git-lfs"):
            pytest.skip("git-lfs is not installed")
        box.git("lfs", "install", "--skip-repo")
        box.git("lfs", "track", "*.bin")
    box.steps(SHOWS_THE_FILES % str(kind == "under LFS").lower())
    if kind == "tracked and changed":
        box.write("data/00.bin", "small")
    shutil.rmtree(box.repo / ".git") if kind == "in a plain folder" else box.commit()
    digest = fill(box, 16 if kind == "many small" else 1)
    for edit in ("one", "two"):
        box.write("edit", edit)
        box.run()
    assert LARGE < stored(box) < 1.1 * LARGE
    shutil.rmtree(box.repo / "data")
    box.stoker("gc")
    box.stoker("rerun", 1)
    assert box.marks == [f"{digest} - {edit}" for edit in ("one", "two", "one")]
    box.stoker("gc", "--days", 0)
    assert stored(box) == 0


@pytest.fixture
def take(box, monkeypatch):
    """Takes a snapshot, and checks its tree against what `git add --all` makes."""
    for name in ("HOME", "GIT_CONFIG_NOSYSTEM"):
        monkeypatch.setenv(name, box.env[name])

    def take():
        commit, _ = snapshot.take(worktree.describe(box.repo), box.store / "snapshots")
        ours = snapshot.reader(box.repo, box.store / "snapshots" / commit)
        assert snapshot.is_whole(box.repo, box.store / "snapshots", commit)
        shutil.copytree(box.repo, copy := box.top / "copy")
        box.git("add", "--all", folder=copy)
        assert ours("rev-parse", f"{commit}^{{tree}}") == box.git("write-tree", folder=copy)
        shutil.rmtree(copy)

    return take


def test_a_large_file_is_taken_as_git_would_whatever_changes(box, take):
    box.write("a, [b]/was a file", "tracked")
    box.commit()
    (box.repo / "a, [b]/was a file").unlink()
    path = box.write("a, [b]/was a file/-large *", b"line\r\n" * (LARGE // 6 + 1))
    take()
    take()
    box.write(".gitattributes", "* text=auto")
    take()
    times = path.stat()
    with path.open("r+b") as file:
        file.write(b"LINE")
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    take()
    path.chmod(0o755)
    take()


def test_an_unchanged_large_file_is_not_read_again(box, take):
    """Git passes the file through its filter each time that it reads it."""
    box.git("config", "filter.counted.clean", f"case $PWD in */repo) {box.top}/bin/mark read; esac; cat")
    box.write(".gitattributes", "*.bin filter=counted")
    fill(box, 1)
    until(lambda: time.time() - (box.repo / "data/00.bin").stat().st_ctime > 2, "the file's time to lie in the past")
    take()
    box.forget()
    box.write("edit", "two")
    take()
    assert box.marks == []
