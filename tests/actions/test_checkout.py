import shutil
import subprocess

import pytest

CHECKOUT = "- uses: actions/checkout@v4\n"


def fingerprint(folder):
    """git renews the time of an object that it finds it already has."""
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path: (path.read_bytes(), "objects" in path.parts or path.stat().st_mtime_ns) for path in files}


def test_uncommitted_work_is_tested_and_the_tree_untouched(box):
    box.steps(f"{CHECKOUT}- run: mark $(ls) $(cat edited) $(git status --short); ./tool; git rev-parse $GITHUB_SHA")
    for name in ("edited", "deleted"):
        box.write(name, "old")
    box.write(".gitignore", "ignored")
    box.commit()
    box.write("edited", "new")
    box.write("ignored")
    box.write("staged")
    (box.repo / "deleted").unlink()
    box.write("tool", "#!/bin/sh\nmark runs").chmod(0o755)
    box.git("add", "staged")
    before = fingerprint(box.repo)
    box.run()
    assert box.marks == ["edited staged tool new", "runs"]
    assert fingerprint(box.repo) == before


def test_edits_during_a_run_do_not_reach_it(box):
    box.write("file", "then")
    box.steps(f"- run: mark ready; await go\n{CHECKOUT}- run: mark $(cat file)")
    run = box.start("run")
    box.marked("ready")
    box.write("file", "now")
    box.mark("go")
    run.finish()
    assert box.marks[-1] == "then"


def test_a_folder_without_git_is_checked_out_too(box):
    shutil.rmtree(box.repo / ".git")
    box.write("file", "here")
    box.steps(f"{CHECKOUT}- run: mark $(cat file)")
    box.run()
    assert box.marks == ["here"]
    assert not (box.repo / ".git").exists()


def test_a_linked_worktree_and_a_subfolder(box):
    box.steps(f"{CHECKOUT}- run: mark $GITHUB_REF $(cat sub/file)")
    box.commit()
    box.git("worktree", "add", "-q", "-b", "side", box.top / "linked")
    box.write("sub/file", "linked", box.top / "linked")
    box.run(cwd=box.top / "linked/sub")
    assert box.marks == ["refs/heads/side linked"]


def test_another_repository_is_fetched_afresh_and_then_offline(box):
    remote = box.remote("org/lib", {"v": "1"})
    box.steps("- {uses: actions/checkout@v4, with: {repository: org/lib, path: lib}}\n- run: mark $(cat lib/v)")
    box.run()
    box.write("v", "2", remote)
    box.commit(folder=remote)
    box.run()
    shutil.rmtree(remote)
    assert "earlier copy" in box.run().text
    assert box.marks == ["1", "2", "2"]


def test_bad_inputs_and_a_clone_that_lacks_objects(box):
    inputs = [
        "ref: nope",
        "path: ../x",
        "fetch-depth: x, ref: sound",
        "repository: a/b, github-server-url: c",
        "ref: old",
    ]
    box.steps("".join(f"- {{uses: actions/checkout@v4, continue-on-error: true, with: {{{one}}}}}\n" for one in inputs))
    box.git("branch", "sound", box.commit())
    box.write("file", "lost")
    box.git("branch", "old", box.commit())
    blob = box.git("rev-parse", "HEAD:file")
    box.write("file", "kept")
    box.commit()
    (box.repo / ".git/objects" / blob[:2] / blob[2:]).unlink()
    text = box.run().text
    for words in (
        "no branch, tag or commit",
        "outside the workspace",
        "is not a number",
        "not a server's",
        "lacks objects",
    ):
        assert words in text


def test_submodules_with_their_uncommitted_work(box):
    inner, outer = box.remote("org/inner", {"deep": "deep"}), box.remote("org/outer", {"file": "old"})
    box.git("submodule", "-q", "add", inner, "inner", folder=outer)
    box.commit(folder=outer)
    box.git("submodule", "-q", "add", outer, "outer")
    box.steps("""
        - uses: actions/checkout@v4
        - run: mark "[$(ls outer)]"
        - {uses: actions/checkout@v4, with: {submodules: recursive}}
        - run: echo changed > outer/inner/deep
        - {uses: actions/checkout@v4, with: {submodules: recursive}}
        - run: mark $(cat outer/file) $(cat outer/inner/deep) $(git status --short) $(ls .git/modules)
    """)
    box.commit()
    box.write("outer/file", "edited")
    box.run()
    assert box.marks == ["[]", "edited deep outer"]


@pytest.mark.skipif(subprocess.run(["git", "lfs", "version"], capture_output=True).returncode, reason="needs git-lfs")
def test_lfs_files_are_pointers_unless_asked_for(box):
    box.git("lfs", "install", "--local")
    box.git("lfs", "track", "*.bin")
    box.write("old.bin", "committed")
    box.write("kept/in.bin", "in")
    box.write("dropped/out.bin", "out")
    box.steps("""
        - uses: actions/checkout@v4
        - {uses: actions/checkout@v4, with: {lfs: true, path: full}}
        - {uses: actions/checkout@v4, with: {lfs: true, path: thin, sparse-checkout: kept}}
        - run: mark $(head -c 7 old.bin) $(cat full/old.bin) $(cat full/new.bin); mark $(ls thin) $(cat thin/kept/*)
    """)
    box.commit()
    box.write("new.bin", "fresh")
    box.run()
    assert box.marks == ["version committed fresh", "kept new.bin old.bin in"]


def test_forbidden_or_impossible_checkouts_are_explained(box):
    box.steps(f"{CHECKOUT}- run: mark $(ls)")
    box.write("keys", "A=hunter2")
    box.write("kept")
    box.write("vendor/file")
    box.git("init", "-q", folder=box.repo / "vendor")
    notes = box.run("--secrets-file", "keys").err
    assert "keys is left out of the checkout: it holds secrets" in notes
    assert "vendor is left out of the checkout: it is a repository" in notes
    assert box.marks == ["kept"]
