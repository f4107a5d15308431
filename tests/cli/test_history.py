import os
import re
import shlex
import sqlite3

FLAKY = """
    build:
      outputs: {v: '${{ github.run_attempt }}'}
      steps:
        - uses: actions/checkout@v4
        - run: mark build; echo built
        - {uses: actions/upload-artifact@v4, with: {name: wheel, path: file}}
    test:
      needs: build
      strategy: {fail-fast: false, matrix: {n: [1, 2], kind: ["it's"]}}
      steps:
        - {uses: actions/download-artifact@v4, with: {name: wheel}}
        - name: Test
          run: |
            mark test ${{ matrix.n }} ${{ needs.build.outputs.v }} $(cat file); seq -f 'row %g.' 100
            [ ${{ matrix.n }}$GITHUB_RUN_ATTEMPT != 21 ]
    report:
      needs: test
      if: always()
      steps: [{run: mark report}]
"""


def fail_once(box, *flags):
    box.jobs(FLAKY)
    box.write("file", "then")
    result = box.stoker("run", *flags, status=1)
    box.clear_marks()
    return result


def test_the_summary_shows_the_last_lines_and_a_command_that_repeats_the_leg(box):
    box.env["TOKEN"] = "hunter2"
    summary = fail_once(box, "--secret", "TOKEN=hunter2", "--var", "V=a b").out.partition("Run 1 failed")[2]
    assert "test (2, it's) > Test" in summary
    assert "row 100." in summary
    assert "row 50." not in summary
    assert "hunter2" not in summary
    commands = [shlex.split(line) for line in re.findall(r"(?:Whole log|Repeat it): stoker (.*)", summary)]
    assert "Likely cause: " in summary
    assert "row 50." in box.stoker(*commands[0]).out
    box.stoker(*commands[1], status=1)
    assert box.marks == ["build", "test 2 1 then"]


def test_rerun_repeats_the_snapshot(box):
    fail_once(box)
    box.write("file", "now"), box.workflow("broken")
    (run,) = box.stoker("rerun", 1, "--json").json["runs"]
    assert (run["id"], run["attempt"], run["conclusion"]) == (1, 2, "success")
    assert sorted(box.marks) == ["build", "report", "test 1 2 then", "test 2 2 then"]


def test_rerun_failed_keeps_outputs_and_artifacts(box):
    fail_once(box)
    assert list(box.stoker("rerun", "--failed", "--json").jobs.values()) == ["success"] * 4
    assert box.marks == ["test 2 1 then", "report"]


def test_rerun_asks_for_the_secrets_again(box):
    fail_once(box, "--secret", "KEY=abcdef")
    assert "--secret KEY" in box.stoker("rerun", status=2).err
    box.stoker("rerun", "--secret", "KEY=")


def test_runs_show_and_logs(box):
    fail_once(box)
    (run,) = box.stoker("runs", "--json").json["runs"]
    assert [(job["id"], job["conclusion"]) for job in run["jobs"]] == [
        *(("build", "success"), ("test", "success"), ("test", "failure"), ("report", "success"))
    ]
    assert "✗ failed" in box.stoker("runs").out
    assert "2  ✗ Test" in box.stoker("show", 1).out
    assert "[build] built\n" in box.stoker("logs", 1).out
    assert box.stoker("logs", "--failed").out.count("row 100.") == 1
    assert box.stoker("logs", "--job", "test").out.count("row 100.") == 2
    assert box.stoker("logs", 1, "build", "--step", 2, "--json").json["logs"][0]["text"] == "built\n"
    assert "did you mean 'build'" in box.stoker("logs", "--job", "biuld", status=2).err
    for command in ("show", "logs", "artifacts", "cancel", "rerun"):
        assert "there is no run 9" in box.stoker(command, 9, status=2).err


def test_history_is_per_project(box):
    fail_once(box)
    other = box.remote("org/other", {"file": ""})
    assert box.stoker("runs", "--json", cwd=other).json == {"runs": []}
    assert len(box.stoker("runs", "--all", "--json", cwd=other).json["runs"]) == 1


def test_follow_prints_each_line_once_until_the_run_ends(box):
    box.steps("- {name: One, run: echo early; mark ready; await go; echo late}\n- {name: Two, run: echo last}")
    run = box.start("run")
    box.marked("ready")
    follower = box.start("logs", "--follow")
    follower.wait_for_output("early")
    box.mark("go")
    assert follower.finish().out == "[a] > One\n[a] early\n[a] late\n[a] > Two\n[a] last\n"
    run.finish()


def test_gc_spares_the_young_and_the_unfinished(box):
    fail_once(box)
    assert box.stoker("gc", "--json").json["removed"]["runs"] == 0
    box.steps("- run: mark ready; await go\n- uses: actions/checkout@v4")
    going = box.start("run")
    box.marked("ready")
    assert box.stoker("gc", "--days", 0, "--json").json["removed"]["runs"] == 1
    box.mark("go")
    going.finish()
    box.stoker("gc", "--days", 0)
    assert not [path for kind in ("logs", "artifacts") for path in (box.store / kind).glob("*")]
    assert box.run().json["runs"][0]["id"] == 3


def test_a_store_that_cannot_be_used_is_left_as_it_is(box):
    fail_once(box)
    with sqlite3.connect(box.store / "stoker.db") as database:
        database.execute("PRAGMA user_version = 999")
    database.close()
    assert "newer Stoker" in box.stoker("runs", status=2).err
    (box.store / "stoker.db").write_text("not a database" * 100)
    assert "cannot use the store" in box.run(status=3).err
    assert (box.store / "stoker.db").read_text() == "not a database" * 100


def test_the_default_is_all_that_the_last_command_started(box):
    box.steps("- run: mark red; echo broke; [ $GITHUB_RUN_ATTEMPT = 2 ]", name="a.yml")
    box.steps("- run: mark green", name="b.yml")
    box.run(status=1)
    assert "broke" in box.stoker("logs", "--failed").out
    assert box.stoker("show", "--json").json["file"].endswith("a.yml")
    box.clear_marks()
    box.stoker("rerun", "--failed")
    assert "nothing runs again" in box.stoker("rerun", "--failed").out
    assert box.marks == ["red"]


def test_rerun_refuses_when_git_has_dropped_the_commit(box):
    box.steps("- uses: actions/checkout@v4")
    box.commit()
    box.run()
    box.git("commit", "-q", "--amend", "-m", "other"), box.git("reflog", "expire", "--expire=now", "--all")
    box.git("gc", "-q", "--prune=now")
    assert "no longer holds" in box.stoker("rerun", status=2).err
    assert box.stoker("show", "--json").json["attempt"] == 1


def test_output_that_cannot_be_written_is_an_error(box):
    box.steps("- run: mark ran")
    with open("/dev/full", "w") as full:
        for command in (["runs", "--json"], ["run"]):
            assert "No space left" in box.stoker(*command, stdout=full, status=3).err
    box.clear_marks()
    box.stoker("run", preexec_fn=lambda: os.close(1))
    assert box.marks == ["ran"]
