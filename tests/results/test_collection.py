"""Report collection in real jobs: reports are found with no change to the workflow, counted once, and checked."""

import shlex

import pytest
from support.engines import container
from support.node import give_node, needs_toolkit, script, toolkit_action
from support.reports import json_lines, junit, stored
from support.users import as_user

from stoker.git import index
from stoker.store.store import Store


def emit(box, name, content):
    """A command that prints the content, from outside the repository."""
    box.command(name, f"printf %s {shlex.quote(content)}")


def test_a_report_is_found_by_content_and_counted_once(box):
    emit(box, "report", junit(["a"], ["b"]))
    emit(box, "elsewhere", junit(["outside"]))
    box.steps("""
        - run: mkdir -p out/deep; report > out/deep/results.dat; cp out/deep/results.dat copy
        - run: elsewhere > "$RUNNER_TEMP/r.xml"
        - uses: actions/upload-artifact@v4
          with: {name: one, path: out}
        - uses: actions/upload-artifact@v4
          with: {name: two, path: "${{ runner.temp }}/r.xml"}
    """)
    assert "'a' passed, but its reports hold 1 failed test: b" in box.stoker("run").text
    assert stored(box) == {"a": {"a": (1, 0), "b": (0, 1), "outside": (1, 0)}}
    assert "passed, but its reports hold" in box.stoker("show").text
    box.stoker("gc", "--days", "0")
    assert "boom" in box.stoker("tests", status=1).out
    box.stoker("gc", "--results-days", "0")
    assert stored(box) == {}


def test_equal_reports_of_two_legs_both_count_but_not_where_they_are_gathered(box):
    emit(box, "report", json_lines({"case": "c", "op": "ADD", "passed": True}))
    emit(box, "timed", junit(["x"]))
    emit(box, "other", junit(failed=["y"]))
    emit(box, "merged", junit(["x"], ["y"]))
    box.jobs("""
        test:
          strategy: {matrix: {n: [timed, other]}, max-parallel: 1}
          steps:
            - run: report > r.jsonl; ${{ matrix.n }} > r.xml
            - uses: actions/upload-artifact@v4
              with: {name: "${{ matrix.n }}", path: "r.*"}
        gather:
          needs: test
          steps:
            - uses: actions/download-artifact@v4
            - run: cp timed/r.xml renamed.xml; merged > merged.xml
            - uses: actions/upload-artifact@v4
              with: {name: all, path: .}
        publish:
          needs: gather
          steps:
            - uses: actions/download-artifact@v4
              with: {name: all}
    """)
    box.run()
    assert stored(box) == {"test (timed)": {"c": (1, 0), "x": (1, 0)}, "test (other)": {"c": (1, 0), "y": (0, 1)}}


@needs_toolkit
def test_artifacts_of_the_real_toolkit(box):
    give_node(box)
    toolkit_action(box)
    emit(box, "report", junit(["a"]))
    fetch = "const {id} = (await artifact.getArtifact('one')).artifact; await artifact.downloadArtifact(id);"
    box.jobs(f"""
        test:
          steps:
            - run: report > r.xml
            - {script("await artifact.uploadArtifact('one', ['r.xml'], '.'); fs.rmSync('r.xml');")}
        merge:
          needs: test
          steps:
            - {script(fetch + "await artifact.uploadArtifact('two', ['r.xml'], '.');")}
            - {script("await artifact.deleteArtifact('one');")}
    """)
    box.run()
    assert stored(box) == {"test": {"a": (1, 0)}}


def test_a_report_that_a_container_wrote(docker_box):
    box = docker_box
    as_user(box)
    of_the_host = box.write("private.xml", junit(["private"]), box.top)
    box.write("stoker.toml", '[runners."*"]\nreports = ["link.xml"]')
    script = f"mkdir out; echo '{junit(['a'])}' > out/r.xml; ln -s {of_the_host} link.xml"
    box.steps(f"- run: {script}", job=container(box))
    assert "it is a link that leaves the workspace" in box.stoker("run").text
    assert stored(box) == {"a": {"a": (1, 0)}}


def test_what_was_committed_cached_or_linked_is_not_the_jobs(box):
    box.write("tests/data/sample.xml", junit(failed=["committed"]))
    box.write("rewritten.xml", junit(failed=["old"]))
    linked = box.write("private.xml", junit(["linked"]), box.top)
    emit(box, "report", junit(["new"]))
    emit(box, "cached", junit(["cached"]))
    box.jobs(f"""
        fill:
          steps:
            - uses: actions/cache@v4
              with: {{key: k, path: build}}
            - run: mkdir build; cached > build/last.xml
        use:
          needs: fill
          steps:
            - uses: actions/checkout@v4
            - uses: actions/cache@v4
              with: {{key: k, path: build}}
            - run: |
                test -f build/last.xml; cp -r tests build/; touch tests/data/sample.xml; report > rewritten.xml
                mkdir -p lib/site-packages; cp tests/data/sample.xml lib/site-packages/
            - uses: actions/upload-artifact@v4
              with: {{path: .}}
            - run: ln -s {linked} link.xml; mkfifo pipe.xml
    """)
    box.commit()
    box.run()
    assert stored(box) == {"fill": {"cached": (1, 0)}, "use": {"new": (1, 0)}}


@pytest.mark.parametrize(("version", "hashing"), [(2, "sha1"), (3, "sha1"), (4, "sha1"), (2, "sha256")])
def test_the_index_is_read_as_git_reads_it(box, version, hashing):
    root = box.top / "other"
    box.git("init", "-q", f"--object-format={hashing}", root)
    for name in ("a", "deep/" * 40 + "name", "deep/é.xml", "z1234567"):
        box.write(name, name, root)
    box.commit(folder=root)
    if version > 2:
        box.git("update-index", "--skip-worktree", "a", folder=root)
    box.git("update-index", "--index-version", version, folder=root)
    listed = (row.split(None, 3) for row in box.git("ls-files", "-sz", folder=root).split("\0") if row)
    expected = {path.encode(): ((root / path).stat().st_mtime_ns, bytes.fromhex(blob)) for _, blob, _, path in listed}
    assert index.read_tracked_files(root) == expected


def test_secrets_never_reach_the_store(box):
    secret = "hunter2&<secret>"
    emit(box, "report", junit(failed=[f"login[{secret}]"], message=f"sent {secret} and later-masked"))
    emit(box, "timings", json_lines({"benchmark": f"get {secret}", "value": 1, "unit": "s"}))
    box.steps("""
        - run: report > r.xml; timings > t.jsonl; word=later; echo "::add-mask::$word-masked"
    """)
    box.run("--secret", f"TOKEN={secret}")
    (failure,) = box.stoker("tests", "--json", status=1).json["jobs"][0]["failures"]
    assert (failure["test"], failure["message"]) == ("login[***]", "sent *** and ***")
    assert not [path for path in box.store.glob("stoker.db*") if b"hunter2" in path.read_bytes()]


def test_a_report_that_is_cut_off_is_a_warning(box):
    emit(box, "report", junit(["a", "b"])[:-25])
    box.jobs("""
        green:
          steps:
            - run: report > cut.xml
        late:
          needs: green
          steps:
            - run: report > cut.xml; mark written; await never
    """)
    started = box.start("run", "--json")
    box.marked("written")
    box.stoker("cancel")
    result = started.finish(None)
    assert result.jobs == {"green": "success", "late": "cancelled"}
    assert "The report cut.xml has a problem: it is cut off" in result.err
    assert stored(box) == {"green": {"a": (1, 0)}, "late": {"a": (1, 0)}}


def test_a_loop_counts_each_round(box):
    for name, content in {"good": junit(["a", "b"]), "bad": junit(["b"], ["a"])}.items():
        emit(box, name, content)
    box.steps("""
        - run: for n in 1 2 3; do { good; echo "<!-- $n -->"; } > $n.xml; done; bad > 4.xml
    """)
    assert "a (1 of 4 runs)" in box.stoker("run").text
    assert stored(box) == {"a": {"a": (3, 1), "b": (4, 0)}}


def test_a_passing_job_that_lost_its_tests_gets_a_warning(box):
    box.steps("- run: report > r.xml; timings > t.csv")

    def warnings(report, timings=""):
        emit(box, "report", report)
        emit(box, "timings", timings)
        lines = box.stoker("run").text.splitlines()
        return sorted({line.partition("passed, but ")[2] for line in lines if "passed, but" in line})

    assert warnings(junit(["a", "b", "c"]), "benchmark,value,unit\ngemm,1,ms\n") == []
    assert warnings(junit(["a", "d"], skipped=["b"])) == [
        "it lost 1 benchmark that it used to have: gemm",
        "it lost 2 tests that it used to run: b (now skipped), c",
    ]
    assert warnings(junit(["a", "d"])) == []
    assert warnings("") == ["it left no report of tests, and it used to run 2"]
    assert warnings(junit(skipped=["a"])) == ["it ran no tests: 1 skipped"]


def test_a_job_without_reports_is_still_recorded(box):
    box.steps("- {name: Build, run: exit 1}")
    commit = box.commit()
    box.run(status=1)
    box.stoker("rerun", status=1)
    with Store(box.store) as store:
        found = store.observations.latest(*store.observations.projects())
    assert [
        (observation.attempt, observation.commit, observation.conclusion, observation.failed_step)
        for observation in found
    ] == [(attempt, commit, "failure", "Build") for attempt in (1, 2)]
    assert all(
        observation.machine and observation.hardware and observation.commit_time and not observation.uncommitted
        for observation in found
    )
