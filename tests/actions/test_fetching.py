"""Fetching an action's files, and replacing one action with another."""

from typing import get_args

import pytest
from support.node import configure

from stoker.config.actions import BuiltInActionName
from stoker.workflow.builtin_actions import BUILT_IN_ACTIONS


def action_that_marks(words):
    return f"runs: {{using: composite, steps: [{{shell: sh, run: 'mark {words}'}}]}}"


def change(box, folder, words):
    box.write("action.yml", action_that_marks(words), folder)
    return box.commit(folder=folder)


def test_only_the_commit_in_use_is_fetched_and_then_works_offline(box):
    remote = box.remote("o/a", {"action.yml": action_that_marks("first")})
    first, pinned = box.git("rev-parse", "HEAD", folder=remote), change(box, remote, "pinned")
    change(box, remote, "old")
    box.steps(f"- uses: o/a@main\n- uses: o/a@{pinned}")
    box.run()
    change(box, remote, "new")
    box.run()
    (mirror,) = box.store.glob("mirrors/*")
    assert first not in box.git("cat-file", "--batch-all-objects", "--batch-check", folder=mirror)
    remote.rename(box.top / "gone")
    assert box.run().text.count("Using an earlier copy") == 1
    assert box.marks == ["old", "pinned", "new", "pinned", "new", "pinned"]


def test_a_tag_wins_over_a_branch_and_may_move(box):
    remote = box.remote("o/a", {"action.yml": action_that_marks("tag")})
    box.git("tag", "-am", "v1", "v1", folder=remote)
    change(box, remote, "branch")
    box.git("branch", "v1", folder=remote)
    box.git("branch", "releases/v1.0", folder=remote)
    box.steps("- uses: o/a@v1\n- uses: o/a@releases/v1.0")
    box.run()
    change(box, remote, "moved")
    box.git("tag", "-f", "v1", folder=remote)
    box.run()
    assert box.marks == ["tag", "branch", "moved", "branch"]


def test_server_that_does_not_allow_fetching_by_commit_id(box):
    remote = box.remote("o/a", {"action.yml": action_that_marks("pinned")})
    box.steps(f"- uses: o/a@{box.git('rev-parse', 'HEAD', folder=remote)}")
    change(box, remote, "later")
    box.git("config", "--global", "protocol.version", "0")
    box.run()
    assert box.marks == ["pinned"]


def test_files_arrive_as_in_the_commits_tarball(box):
    run = "cd $GITHUB_ACTION_PATH; ./link; mark $(ls -A) ${PWD#*/_actions/} $(cat ../release)"
    files = {"sub/action.yml": action_that_marks(f"; {run}"), "sub/tool": "#!/bin/sh\nmark ran\n", "sub/private": ""}
    files |= {".gitattributes": "private export-ignore\nrelease export-subst", "release": "$Format:%(describe:tags)$"}
    remote = box.remote("o/a", files)
    box.git("tag", "1.0", folder=remote)
    (remote / "sub/tool").chmod(0o755)
    (remote / "sub/link").symlink_to("tool")
    commit = box.commit(folder=remote)
    box.git("config", "--global", "core.autocrlf", "true")
    box.steps("- uses: o/a/sub@main")
    box.run()
    assert box.marks[1:] == ["ran", f"action.yml link tool o/a/main/sub 1.0-1-g{commit[:7]}"]


@pytest.mark.parametrize(
    ("uses", "cause"),
    [
        ("o/a@v9", "has no branch, tag or commit 'v9'"),
        ("o/a@1234abcd", "write all 40 digits"),
        ("o/a@--upload-pack=false", "has no branch"),
        ("o/a/absent@main", "there is no action.yml"),
    ],
)
def test_fetch_errors(box, uses, cause):
    box.remote("o/a", {"action.yml": action_that_marks("ran")})
    box.steps(f"- uses: {uses}")
    assert cause in box.run(status=1).text


def test_the_real_action_in_place_of_a_built_in_one(box):
    box.remote(
        "actions/cache", {"action.yml": action_that_marks("real"), "save/action.yml": action_that_marks("real save")}
    )
    box.steps(
        "".join(f"- {{uses: actions/{name}@main, with: {{path: p, key: k}}}}\n" for name in ("cache", "cache/save"))
    )
    box.run()
    configure(box, '[actions]\nreal = ["actions/cache"]')
    box.run()
    assert box.marks == ["real", "real save"]


def test_every_built_in_action_can_be_swapped():
    assert set(get_args(BuiltInActionName)) == {"/".join(name.split("/")[:2]) for name in BUILT_IN_ACTIONS}


def test_replacing_one_action_with_another(box):
    box.remote("fork/a", {"action.yml": action_that_marks("fork"), "sub/action.yml": action_that_marks("fork sub")})
    table = '"O/a" = "fork/a"\n"o/a@v1" = "fork/a@main"\n"fast/checkout" = "actions/checkout"'
    configure(box, f"[actions.replace]\n{table}")
    box.steps("- uses: o/A@main\n- uses: o/a/sub@v1\n- uses: fast/checkout@v2\n- run: mark $(ls -A | head -2)")
    assert "fork/a/sub@main runs in place of o/a/sub@v1" in box.run().text
    assert box.marks == ["fork", "fork sub", ".git .github"]


@pytest.mark.parametrize("line", ['real = ["actions/cach"]', 'replace."o/a" = "fork"', 'node_mirror = "nodejs.org"'])
def test_invalid_settings(box, line):
    configure(box, f"[actions]\n{line}")
    box.steps("- run: 'true'")
    assert "stoker.toml:4" in box.stoker("run", status=2).text


def test_an_invalid_action_from_a_repository_fails_the_job_before_any_step(box):
    box.remote("o/bad", {"action.yml": "description: ${{ github.sha }}\nruns: {using: composite, steps: []}"})
    box.steps("[{run: mark ran}, {uses: o/bad@main, if: false}]")
    assert "o/bad@main/action.yml:1:14" in box.run(status=1).text
    assert box.marks == []
