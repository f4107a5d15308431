"""`stoker split`, outside jobs and inside them."""

import json
import subprocess
import sys

import pytest
from support.engines import SMALL, container
from support.forks import finished, fork_server, printed_lines, propose
from support.reports import junit
from support.runner_fleet import only_in_full

from stoker.results.model import JobObservation, ParsedReport
from stoker.store.history.records import RunRecord
from stoker.store.maintenance.retention import remove_expired
from stoker.store.results.item_times import ItemTimeStore, TimesUser
from stoker.store.store import Store


def split(box, index, total, *args, **options):
    return box.stoker("split", "--index", str(index), "--total", str(total), *args, **options)


def ingest(box, **seconds):
    reports = [box.write(f"{name}.xml", junit([name], seconds=value), box.top) for name, value in seconds.items()]
    box.stoker("ingest", *map(str, reports))


def test_times_from_a_file_odd_names_and_an_empty_shard(box):
    box.write("times.json", b'\xef\xbb\xbf{"a b": 5,\r\n"-c": 3, "\xc3\xa9[*]": 2.5, "gone": 99}')
    box.write("list", b"-c\r\n\r\na b\r\n")
    args = ["--times", "times.json", "--items", "list", "./é[*]", "a b"]
    assert split(box, 0, 2, *args).out == "a b\n"
    assert split(box, 1, 2, "--json", *args).json == {"items": ["-c", "./é[*]"], "seconds": 5.5, "unknown": []}
    empty = split(box, 3, 4, *args)
    assert (empty.out, "xargs -r" in empty.err) == ("", True)


@pytest.mark.parametrize(
    ("content", "args", "message"),
    [
        (b"{}", ["--index", "2", "a"], "there is no shard 2 of 2"),
        (b"{}", [], "there are no items"),
        (b"{}", ["a\nb"], "has a line break"),
        (b'{"a": 1,\n}', ["a"], "the file is not valid JSON"),
        (b"[1]", ["a"], "does not hold a JSON object"),
        (b'{"a": NaN}', ["a"], "the time of 'a' is NaN"),
        (b'{"a": -1}', ["a"], "the time of 'a' is -1"),
        (b'{"a": true}', ["a"], "the time of 'a' is true"),
        ('{"a": 1}'.encode("utf-16-le"), ["a"], "may be UTF-16"),
    ],
)
def test_bad_input_is_refused(box, content, args, message):
    box.write("times.json", content)
    refused = split(box, 0, 2, "--times", "times.json", *args, status=2)
    assert (refused.out, message in refused.err) == ("", True)


def test_outside_a_job_the_times_are_those_of_pytests_stored_report(box):
    box.write("tests/test_a.py", "def test_a(): pass")
    box.write("tests/test_b.py", "def test_b(): pass")
    box.write("tests/v1.2/test_c.py", "import time\nclass TestC:\n  def test_c(self): time.sleep(0.3)")
    command = [sys.executable, "-m", "pytest", "--junitxml=report.xml"]
    subprocess.run(command, cwd=box.repo, env=box.env | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}, check=True)
    box.stoker("ingest", "report.xml")
    files = ["tests/test_a.py", "tests/test_b.py", "tests/v1.2/test_c.py"]
    assert split(box, 0, 2, *files).out.split() == files[2:]
    on_githubs_runner = split(box, 0, 2, *files, env={"GITHUB_ACTIONS": "true"})
    assert (on_githubs_runner.out.split(), "pass --times" in on_githubs_runner.err) == (files[::2], True)


def two_shards(box, check=""):
    """Each leg reports its items as fast, so that times read later would give another split."""
    check = check or f"[ ${{{{ matrix.shard }}}} = 0 ] || [ -e {box.top}/mended ]"
    ingest(box, a=1, b=1, c=1, d=9)
    box.command("report", """for name; do echo "<testcase name='$name' time='0.5'/>"; done""")
    box.steps(
        f"""
        - uses: actions/checkout@v4
        - run: |
            items=$(stoker split --index ${{{{ matrix.shard }}}} --total 2 a b c d $(cat more || true))
            mark $items
            echo "<testsuite>$(report $items)</testsuite>" > report.xml
            {check}
        """,
        job="strategy: {max-parallel: 1, matrix: {shard: [0, 1]}}",
    )


def test_late_legs_and_re_runs_see_the_times_that_the_first_leg_saw(box):
    two_shards(box)
    box.run(status=1)
    (box.top / "mended").touch()
    box.stoker("rerun", "--failed")
    assert box.marks == ["d", "a b c", "a b c"]
    box.clear_marks()
    assert "passed, but" not in box.stoker("run").text
    assert box.marks == ["a c", "b d"]


def test_runs_of_one_leg_keep_to_the_last_split_until_the_whole_matrix_runs(box):
    two_shards(box)
    box.run("--matrix", "shard=0")
    box.run("--matrix", "shard=1", status=1)
    box.run("--job", "a", status=1)
    box.run("--matrix", "shard=0")
    assert box.marks == ["d", "a b c", "a c", "b d", "a c"]


def test_a_bisection_of_one_leg_runs_the_items_with_which_it_failed(box):
    """Before the commit that adds the long item `e`, a new split would put the broken `d` in the other shard."""
    two_shards(box, check="[ ! -e broken ] || ! echo $items | grep d")
    ingest(box, e=20)
    commits = {}
    for name in ("good", "broken", "later", "more"):
        box.write(name, "e")
        commits[name] = box.commit()
    box.run(status=1)
    box.clear_marks()

    found = box.stoker("bisect", "--good", commits["good"], "--job", "a", "--matrix", "shard=1")

    assert set(box.marks) == {"a b c d"} and commits["broken"][:7] in found.out


def test_a_job_that_cannot_reach_the_times_fails(box):
    refused = split(box, 0, 2, "a", "b", env={"STOKER_JOB_CALLS": str(box.top / "gone")}, status=3)
    assert (refused.out, "cannot get the times" in refused.err) == ("", True)


def test_other_commands_go_to_a_stoker_that_the_workflow_has(box):
    box.steps(
        """
        - run: stoker gpus 2> error || mark $? $(cat error)
          env: {PATH: "${{ runner.temp }}:/usr/bin:/bin:TOP/bin"}
        - run: printf '#!/bin/sh\\nmark own $*' > stoker; chmod +x stoker; pwd >> $GITHUB_PATH
        - run: stoker gpus --json; mark $(env -i $(command -v stoker) split --index 1 --total 2 a b)
    """.replace("TOP", str(box.top))
    )
    box.run()
    assert box.marks[0].startswith("2 error: a job's own 'stoker' has only the commands split and parallel")
    assert box.marks[1:] == ["own gpus --json", "b"]


def test_in_an_image_without_python_as_another_user(docker_box):
    box = docker_box
    ingest(box, a=1, b=1, c=9)
    box.steps(
        "- run: '! command -v python3'\n- run: mark $(stoker split --index 1 --total 2 a b c)",
        job=container(box, SMALL, options="--user 1234"),
    )
    box.run()
    assert box.marks == ["a b"]


@only_in_full
def test_a_forks_container_gets_the_trusted_times_and_cannot_change_them(docker_box):
    box = docker_box
    box.steps(
        f"""
        - run: |
            echo told $(stoker split --index 1 --total 2 a b c)
            echo '{junit(["a"], seconds=99)}' > report.xml
        """,
        head="on: pull_request",
    )
    box.commit()
    with fork_server(box) as server:
        with server.store() as store:
            add_report(store, "acme/kernels", 1, {"a": 1, "b": 1, "c": 9})
        (run,) = propose(server)
        assert printed_lines(finished(server, run)["a"]) == ["a b"]
        with server.store() as store:
            fork = TimesUser.of_job(store.runs.get(run), store.runs.jobs(run)[0])
            assert ItemTimeStore(store.database, fork).for_split(["a"]) == {"a": 99}
            assert ItemTimeStore(store.database, TimesUser(fork.project, "served")).for_split(["a"]) == {"a": 1}
    assert box.leftovers() == []


def add_report(store, project, time, seconds, failures=(), **fields):
    report = ParsedReport(digest=json.dumps(seconds))
    for name, value in seconds.items():
        report.add(name, "failed" if name in failures else "passed", value)
    store.results.add(JobObservation(project=project, source=f"test:{time}", time=time, **fields), [report])


def add_run(store, **fields):
    run = RunRecord(project="p", file="w.yml", workflow="w", event="push", ref="", sha="", actor="", **fields)
    store.create_run(run, b"{}")
    return run


def test_which_of_the_stored_times_count(tmp_path):
    with Store(tmp_path) as store:
        user = TimesUser("p", "served", "w.yml", "test")
        times, own = ItemTimeStore(store.database, user), {"workflow": "w.yml", "job_key": "test"}
        add_report(store, "p", 1, {"removed": 1}, **own)
        for time in range(2, 6):
            add_report(store, "p", time, {"a": time, "b": time, "c": time}, **own)
        add_report(store, "p", 6, {"a": 600, "b": 6, "never-passed": 7}, failures=["a", "never-passed"], **own)
        add_report(store, "p", 7, {"c": 70, "d": 70}, job_key="other")
        add_report(store, "p", 8, {"a": 80}, by_hand=True, **own)
        add_report(store, "p", 9, {"a": 90}, branch="stranger:main", **own)
        dependabots = add_run(store, branch="dependabot/pip", origin="fork")
        store.results.add(
            JobObservation(project="p", source="stoker:1", time=10, run=str(dependabots.id), **own),
            [ParsedReport(tests=["a"], seconds=[100], holds_tests=True)],
        )
        expected = {"a": 5, "b": 6, "c": 5, "d": 70, "never-passed": 7}
        assert times.for_split([*expected, "removed"]) == expected
        ItemTimeStore(store.database, TimesUser("p", "served", "w.yml", "lint")).record({"a": 0.1, "e": 0.2}, "lint {}")
        ItemTimeStore(store.database, TimesUser("p", "fork:x:y", "w.yml", "test")).record({"a": 99}, "pytest {}")
        times.record({"b": 12}, "pytest {}")
        assert times.for_split(["a", "b", "e"]) == {"a": 5, "b": 12, "e": 0.2}
        assert times.for_command(["a", "b", "e"], "pytest -v {}") == {"a": 5, "b": 12, "e": 0.2}
        assert times.for_command(["a", "b"], "lint {}") == {"a": 0.1, "b": 12}


def test_a_runs_times_stay_frozen_until_the_run_is_removed(tmp_path):
    with Store(tmp_path) as store:
        times = ItemTimeStore(store.database, TimesUser("p"))
        run = add_run(store, branch="main", status="completed", finished_at=1)
        times.record({"a": 1}, "x")
        assert times.for_split_in_run(run.id, ["a", "b"]) == {"a": 1}
        times.record({"a": 2, "b": 2}, "x")
        assert times.for_split_in_run(run.id, ["b", "a"]) == {"a": 1}
        remove_expired(store, 4e9, 1, 1, None)
        for table in ("frozen_times", "item_times"):
            assert store.database.execute(f"SELECT * FROM {table}").fetchall() == []
