"""Runs by hand, served runs and forks' runs share a store, and none may reach into the others."""

import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from support.box import until
from support.engines import SMALL
from support.forks import finished, fork_server, logs, propose
from support.server import Server

from stoker.store.database import MIGRATIONS
from stoker.store.store import Store

CACHE = """
    - uses: actions/checkout@v4
    - {uses: actions/cache@v4, with: {path: deps, key: deps}}
    - run: mkdir -p deps; cp -n source deps/; mark $(cat deps/source)
"""
REPORT = """
    - uses: actions/checkout@v4
    - run: |
        read outcome value < source
        echo '{"test": "gemm", "outcome": "'$outcome'"}' > out.jsonl
        echo '{"benchmark": "speed", "value": '$value', "unit": "ms"}' >> out.jsonl
        [ $outcome = passed ]
"""
CANCELS = "concurrency: {group: one, cancel-in-progress: true}"
CANCEL_ACTION = "- {uses: styfle/cancel-workflow-action@0.12.1, with: {workflow_id: all, ignore_sha: true}}"


@pytest.fixture
def checkout(box):
    """The box, as a checkout of the served repository."""
    box.git("remote", "add", "origin", "https://example.com/acme/kernels.git")
    return box


def test_a_cache_saved_by_hand_neither_reaches_nor_evicts_a_served_one(checkout):
    box = checkout
    box.steps(CACHE)
    box.write("source", "committed")
    box.commit()
    tiny = box.write("tiny.toml", "[actions]\ncache_size_gb = 0.000000001", box.top)
    with Server(box) as server:
        box.write("source", "edited")
        box.run()
        box.write("source", "first")
        finished(server, *server.push())
        box.run()
        box.steps(CACHE.replace("key: deps", "key: other"))
        box.run("--config", tiny)
        box.steps(CACHE)
        box.write("source", "second")
        finished(server, *server.push())
    assert box.marks == ["edited", "first", "edited", "first", "first"]


@pytest.mark.parametrize(("head", "step"), [(CANCELS, ""), ("", CANCEL_ACTION)], ids=["group", "action"])
def test_runs_by_hand_and_served_runs_do_not_cancel_each_other(checkout, head, step):
    box = checkout
    box.steps(f"{step}\n- run: mark $GITHUB_RUN_ID; await go", head=f"on: push\n{head}")
    box.commit()
    with Server(box) as server:
        (first,) = server.push()
        box.marked("1")
        by_hand = box.start("run")
        box.marked("2")
        with server.store() as store:
            assert store.runs.get(first).status == "in_progress" and not store.runs.cancel_requests("serve")
        (second,) = server.push()
        box.marked("3")
        assert server.wait(first)["conclusion"] == "cancelled"
        box.mark("go")
        by_hand.finish()
        finished(server, second)


@pytest.mark.parametrize(
    ("head", "job", "step"),
    [(CANCELS, "", ""), ("", CANCELS, ""), ("", "", CANCEL_ACTION)],
    ids=["workflow", "job", "action"],
)
def test_runs_by_hand_of_different_legs_do_not_cancel_each_other(box, head, job, step):
    steps = f"{step}\n- run: mark $GITHUB_RUN_ID; await go"
    box.steps(steps, f"strategy: {{matrix: {{n: [1, 2]}}}}\n{job}", head=f"on: push\n{head}")
    runs = []
    for number, leg in enumerate((1, 2, 2), 1):
        runs.append(box.start("run", "--matrix", f"n={leg}"))
        box.marked(str(number))
    assert "superseded" in runs[1].finish(1).text
    box.mark("go")
    runs[0].finish()
    runs[2].finish()


def test_different_legs_take_turns_in_a_group_and_none_is_dropped(box):
    job = "strategy: {matrix: {n: [1, 2, 3]}}\nconcurrency: bench"
    box.steps("- run: mark ${{ matrix.n }}; await go; mark ${{ matrix.n }}", job)
    runs = [box.start("run", "--matrix", "n=1")]
    box.marked("1")
    for leg in (2, 3):
        runs.append(box.start("run", "--matrix", f"n={leg}"))
        runs[-1].wait_for_output("Waiting for the concurrency group")
    box.mark("go")
    for run in runs:
        run.finish()
    assert box.marks == ["1", "go", "1", "2", "2", "3", "3"]


def test_results_by_hand_neither_fix_a_served_test_nor_invent_a_regression(checkout):
    box = checkout

    def query(*command):
        return box.stoker(*command, "--json", status=None).json

    box.steps(REPORT)
    box.commit()
    with Server(box) as server:
        for number, outcome in enumerate(["passed"] * 5 + ["failed"] * 4):
            box.write("source", f"{outcome} 10.0{number % 3}\n")
            server.wait(*server.push())
    commands = [("blame",), ("bench",), ("tests", "--history", "gemm")]
    before = [query(*command) for command in commands]
    assert [finding["fixed_by"] for finding in before[0]["broken"]] == [None]
    for value in (20.0, 20.1, 20.2):
        box.write("source", f"passed {value}\n")
        snapshot = box.run().json["runs"][0]["sha"]
    assert [query(*command) for command in commands] == before
    assert query("tests")["jobs"][0]["commit"] == snapshot
    assert len(query("tests", "--history", "gemm", "--by-hand")["history"]) == 3
    assert [point["value"] for point in query("bench", "--by-hand")["series"][0]["points"]] == [20.0, 20.1, 20.2]
    compared = query("bench", "compare", "main", snapshot)
    assert compared["a"] == box.git("rev-parse", "main") and compared["regressions"]
    box.stoker("sweep", "--job", "a", "--repeat", 5)
    assert [query(*command) for command in commands] == before
    box.commit()
    box.stoker("sweep", "--job", "a", "--repeat", 5)
    assert query("blame")["jobs"] > before[0]["jobs"], "a sweep of a commit is evidence about machines"
    assert (query("blame")["broken"], query("bench")) == (before[0]["broken"], before[1])


def test_the_pages_and_the_api_show_results_by_hand_when_asked(checkout):
    box = checkout
    box.steps(REPORT)
    box.write("source", "passed 10\n")
    box.commit()
    with Server(box) as server:

        def values(query):
            (series,) = server.http.get(f"/api/v1/benchmarks{query}").json()["series"]
            return [point["value"] for point in series["points"]]

        server.wait(*server.push())
        for value in (20, 21):
            box.write("source", f"passed {value}\n")
            box.run()
        assert (values(""), values("?by_hand=true")) == ([10], [20, 21])
        assert server.http.get("/api/v1/blame?by_hand=true").json()["jobs"] == 2
        assert 'name="by_hand"' in server.http.get("/tests").text
        until(lambda: ">2 jobs</a>" in server.http.get("/tests?by_hand=true").text, "the page")


def test_a_served_run_is_not_given_the_artifacts_of_a_run_by_hand(checkout):
    box = checkout
    box.steps("- run: touch made\n- {uses: actions/upload-artifact@v4, with: {path: made}}")
    box.commit()
    box.run()
    box.steps("- {uses: actions/download-artifact@v4, with: {run-id: 1, github-token: any}}")
    with Server(box) as server:
        assert "started by hand" in finished(server, *server.push(), "a")["a"]["log"]


@pytest.mark.parametrize("event", ["pull_request", "pull_request_target"])
def test_a_fork_cannot_cancel_a_trusted_run_through_a_group(box, event):
    box.steps("- run: mark $GITHUB_RUN_ID; await go", head=f"on: [push, {event}]\n{CANCELS}")
    box.commit()
    with Server(box) as server:
        (trusted,) = server.push()
        box.marked("1")
        (run,) = propose(server, branch="main")
        until(lambda: server.run(run)["reason"] or server.run(run)["jobs"], "the fork's run to be let go")
        box.mark("go")
        finished(server, trusted)
        assert server.wait(run)["conclusion"] == ("failure" if event == "pull_request" else "success")
        assert server.run(run)["branch"].endswith(":main")


def test_a_fork_cannot_cancel_a_trusted_run_through_the_action(box):
    box.steps(f"{CANCEL_ACTION}\n- run: mark $GITHUB_RUN_ID; await go", head="on: [push, pull_request_target]")
    box.commit()
    with Server(box) as server:
        (trusted,) = server.push()
        box.marked("1")
        (run,) = propose(server, branch="main")
        box.marked("2")
        assert "No run is superseded" in until(lambda: logs(server, run)["a"])
        box.mark("go")
        finished(server, trusted)


def test_a_fork_is_given_the_artifacts_of_its_own_pull_request_alone(docker_box):
    box = docker_box
    upload = "- run: echo made > made\n- {uses: actions/upload-artifact@v4, with: {path: made}}"
    download = "[{uses: actions/download-artifact@v4, with: {run-id: %d, github-token: any}}]"
    box.steps(upload, head="on: [push, pull_request]")
    box.commit()
    with fork_server(box, SMALL) as server:
        (trusted,) = server.push()
        finished(server, trusted)
        (own,) = propose(server)
        finished(server, own)
        jobs = "".join(
            f"  {name}:\n    runs-on: ubuntu-latest\n    steps: {download % run}\n"
            for name, run in {"trusted": trusted, "own": own}.items()
        )
        (run,) = propose(server, {".github/workflows/w.yml": f"on: pull_request\njobs:\n{jobs}"})
        assert "a fork's run" in finished(server, run, "trusted")["trusted"]["log"]


@pytest.mark.parametrize("had_a_run_by_hand", [False, True])
def test_what_the_first_release_stored_is_told_apart(box, had_a_run_by_hand):
    box.store.mkdir()
    with closing(sqlite3.connect(box.store / "stoker.db")) as database:
        for path in [*MIGRATIONS[:9], Path(__file__).parents[1] / "release/store-0.1.0.sql"]:
            database.executescript(path.read_text())
        database.executescript("""
            PRAGMA user_version = 9;
            INSERT INTO caches VALUES (1, 'acme/kernels', 'refs/heads/main', 'v', 'deps', 1, 0);
        """)
        if had_a_run_by_hand:
            database.executescript("""
                UPDATE run_numbers SET last = 2;
                CREATE TEMP TABLE run AS SELECT * FROM runs;
                UPDATE run SET id = 2, owner = 'a-command';
                INSERT INTO runs SELECT * FROM run;
                CREATE TEMP TABLE result AS SELECT * FROM observations;
                UPDATE result SET id = 2, source = 'stoker:2', run = '2';
                INSERT INTO observations SELECT * FROM result;
            """)
    with Store(box.store) as store:
        origins = [run.origin for run in store.runs.latest(None, 9)]
        by_hand = [observation.by_hand for observation in store.observations.latest("acme/kernels")]
        refs = ("refs/heads/main", "hand:refs/heads/main")
        caches = [bool(store.caches.find("acme/kernels", [ref], ("deps",), "v")) for ref in refs]
    if had_a_run_by_hand:
        assert (origins, by_hand, caches) == (["hand", "served"], [False, True], [False, True])
    else:
        assert (origins, by_hand, caches) == (["served"], [False], [True, False])
