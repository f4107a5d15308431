"""A remote that does not answer, or whose URL is wrong, blocks nothing else, and the service says what is wrong."""

import os
from math import inf

from support.box import until
from support.git_hosts import Network, git_daemon
from support.server import NAME, Server

DISPATCHED = "on: [push, workflow_dispatch]"


def test_stuck_checkouts_stop_no_other_and_end_when_they_are_cancelled(box):
    count = min(32, os.cpu_count() + 4)  # as many as Python's shared pool has threads
    stuck = "- {uses: actions/checkout@v4, with: {repository: 'acme/lib${{ matrix.n }}'}}"
    box.steps(stuck, job=f"strategy: {{matrix: {{n: {list(range(count))}}}}}", head="on: watch", name="stuck.yml")
    box.steps("- uses: actions/checkout@v4")
    box.commit()
    with Network().running() as network:
        git = f'[git]\nhost = "git://127.0.0.1:{network.port}"\nstall_timeout = 3600'
        with Server(box, git, server=f"jobs = {count + 1}") as server:
            (run,) = server.send("watch", {})
            until(lambda: len(network.connections) == count, "every fetch to be stuck")
            assert server.wait(*server.push())["conclusion"] == "success"
            server.stoker("cancel", run)
            assert server.wait(run)["conclusion"] == "cancelled"
            until(lambda: not network.connections, "git to hang up")


def test_jobs_that_need_a_silent_mirror_fail_and_the_service_logs_it(box):
    box.steps("- {uses: actions/checkout@v4, with: {repository: acme/lib}}")
    box.commit()
    with Network().running() as network:
        git = f'[git]\nhost = "git://127.0.0.1:{network.port}"\nstall_timeout = 2'
        with Server(box, git) as server:
            runs = [*server.push(), *server.push()]
            assert [server.wait(run)["conclusion"] for run in runs] == ["failure", "failure"]
            assert "acme/lib: the remote sent nothing for 2 seconds" in server.started.text()


def test_one_silent_connection_does_not_fail_the_job_that_waits_behind_it(box):
    box.remote("acme/lib", {"name": "lib"})
    box.steps("""
        - run: mark ready $GITHUB_RUN_ID; await go $GITHUB_RUN_ID
        - {uses: actions/checkout@v4, with: {repository: acme/lib}}
    """)
    box.commit()
    with git_daemon(box.top / "remotes") as port, Network(port).running() as network:
        network.silent_connections = 1
        with Server(box, f'[git]\nhost = "git://127.0.0.1:{network.port}"\nstall_timeout = 3') as server:
            first, second = *server.push(), *server.push()
            box.marked(f"ready {second}")
            box.mark(f"go {first}")
            until(lambda: not network.silent_connections, "the first fetch")
            box.mark(f"go {second}")
            assert [server.wait(run)["conclusion"] for run in (first, second)] == ["failure", "success"]


def test_the_services_own_fetch_gives_up_says_so_and_recovers(box):
    box.steps("- run: 'true'")
    box.commit()
    with (
        git_daemon(box.top) as port,
        Network(port).running() as network,
        Server(box, "[git]\nstall_timeout = 2", url=f"git://127.0.0.1:{network.port}/repo") as server,
    ):
        server.wait(*server.push())
        network.silent_after = 0
        delivery = server.deliver("push", server.push_payload())
        until(lambda: server.http.get("/healthz").json()["status"] == "degraded", "/healthz to tell")
        assert NAME not in server.http.get("/healthz").text
        assert server.metric("stoker_repository_fetchable", repository=NAME) == 0
        pages = [server.http.get(path).text for path in ("/", "/events", "/api/v1/events")]
        for text in (*pages, server.started.text(), server.stoker("events").out):
            assert "sent nothing for 2 seconds" in text
        network.silent_after = inf
        (outcome,) = server.outcomes(delivery)
        assert server.wait(outcome.run)["conclusion"] == "success"
        assert server.http.get("/healthz").json()["status"] == "ready"
        assert "sent nothing" not in server.http.get("/").text + server.stoker("events").out


def test_a_rerun_does_not_wait_for_a_silent_fetch(box):
    box.steps("- uses: actions/checkout@v4")
    box.commit()
    with (
        git_daemon(box.top) as port,
        Network(port).running() as network,
        Server(box, "[git]\nstall_timeout = 3600", url=f"git://127.0.0.1:{network.port}/repo") as server,
    ):
        run = server.wait(*server.push())["id"]
        network.silent_connections = 1
        server.deliver("push", server.push_payload())
        until(lambda: not network.silent_connections, "the fetch")
        server.stoker("rerun", run)
        repeated = server.wait(run)
        assert (repeated["attempt"], repeated["conclusion"]) == (2, "success")


def test_stopping_the_service_ends_its_fetches(box):
    box.steps("- {uses: actions/checkout@v4, with: {repository: acme/lib}}")
    box.commit()
    with Network().running() as network:
        config = f'[git]\nhost = "http://127.0.0.1:{network.port}"\nstall_timeout = 3600\n[repos."acme/silent"]'
        with Server(box, config, server="drain = 0") as server:
            server.push()
            until(lambda: len(network.connections) == 2, "the job's fetch and the service's")
            server.stop()
            until(lambda: not network.connections, "git to hang up")
            server.start()  # to cancel the job


def test_a_mistyped_url_is_named_with_its_cause_and_the_other_repositories_work(box):
    box.steps("- run: 'true'", head=DISPATCHED)
    box.commit()
    good = f'[repos."acme/good"]\nurl = "{box.repo}"'
    with Server(box, good, repo="public = true", url=f"{box.repo}-typo") as server:
        until(lambda: server.http.get("/healthz").json()["status"] == "degraded", "/healthz to tell")
        pages = [server.http.get(path) for path in ("/", "/events", "/dispatch", f"/dispatch?repository={NAME}")]
        assert {page.status_code for page in pages} == {200}
        for text in (*(page.text for page in pages), server.stoker("events").out):
            assert NAME in text and "does not appear to be a git repository" in text
        (problem,) = server.stoker("events", "--json").json["fetch_problems"]
        assert problem["repository"] == NAME and f"{box.repo}-typo" in problem["message"]
        assert server.stoker("events", "--repo", "acme/good", "--json").json["fetch_problems"] == []
        assert "w.yml" in server.http.get("/dispatch").text
        assert "-typo" not in server.http.get("/", headers={"X-Forwarded-For": "192.0.2.7"}).text
    with Server(box, name="acme/good") as server:
        assert "-typo" not in server.stoker("events").out
