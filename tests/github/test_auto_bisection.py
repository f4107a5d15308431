"""The service confirms and bisects new trouble on the default branch, and reports the result."""

from support.box import until
from support.crawling import link, settled, words
from support.engines import SMALL
from support.forks import server_beside_engine

BUDGET = "[verdicts]\nbisect_hours = 1"
JOBS = """
    test:
      steps:
        - uses: actions/checkout@v4
        - {uses: actions/cache@v4, with: {path: status, key: "${{ github.run_id }}"}}
        - run: await go $(cat number); exit $(cat status)
    deploy:
      environment: production
      steps: [{uses: actions/checkout@v4}, {run: mark deploy; exit $(cat status)}]
    publish:
      permissions: {contents: write}
      steps: [{uses: actions/checkout@v4}, {run: mark publish; exit $(cat status)}]
"""


def bisections(server):
    with server.store() as store:
        return store.bisections.of_project(server.name)


def results(server, count=1):
    """Wait until so many bisections have ended, and return them, newest first."""

    def ended():
        assert server.running, server.started.text()[-4000:]
        found = bisections(server)
        return len(found) >= count and all(one.result for one in found) and found

    return until(ended, "the bisections to end")


def test_a_new_failure_is_bisected_across_a_restart_and_nothing_else_is_repeated_or_reported(box, site):
    box.jobs(JOBS, "name: CI\non: push")
    box.steps("- run: mark chained", head="on: {workflow_run: {workflows: [CI], types: [completed]}}", name="next.yml")
    commits = []

    def write(number):
        box.write("number", str(number))
        box.write("status", str(int(number >= 2)))

    repo = f'[repos."{site.name}".environments.production]\nbranches = ["main"]'
    for number in (0, 3):
        box.mark(f"go {number}")
    with site.served(config=f"{BUDGET}\n{repo}") as server:
        write(0)
        site.push()
        site.settle()
        for number in (1, 2):
            write(number)
            commits.append(box.commit(f"change {number}"))
        write(3)
        site.push()

        def waits_between_the_ends():
            with server.store() as store:
                return any(run.sha in commits and run.status == "in_progress" for run in store.runs.unfinished())

        until(waits_between_the_ends, "a try between the ends")
        running = server.http.get("/bisections/1").text
        assert "is running" in running and "data-live" in running
        assert "in progress" in server.http.get(link(running, "Run #")).text
        server.kill()
        box.mark("go 1")
        box.mark("go 2")
        server.start()
        (found,) = results(server)
        site.settle()
        page = server.http.get(f"/api/v1/runs/{server.runs()[2]['id']}", headers=server.token()).json()
        bisection = settled(server, "/bisections/1")
        assert f"confirmed cause: the commit The commit {commits[1][:10]}" in words(bisection)
        assert (
            "confirmed cause: the commit" in settled(server, link(bisection, "Run #")).partition('id="bisections"')[0]
        )
        assert "This is a try of bisection 1" in words(settled(server, link(bisection, "Try 1")))
        assert "a try of bisection 1" in settled(server, link(bisection, commits[1][:10]))
        tried = server.http.get("/api/v1/bisections/1").json()["runs"][0]["run"]
        assert "re-run" not in settled(server, f"/runs/{tried}").lower()
        assert "broken, confirmed" in words(tests := settled(server, "/tests"))
        assert "a try of bisection 1" in settled(server, link(tests, "Jobs at"))

    assert (found.job, found.result.verdict, found.result.commit) == ("test", "commit", commits[1])
    assert [box.marks.count(word) for word in ("deploy", "publish", "chained")] == [2, 2, 2]
    assert {check["head_sha"] for check in site.check_runs}.isdisjoint(commits)
    summary = site.checks(site.head)["CI / test (push)"]["output"]["summary"]
    assert "Confirmed by bisection 1" in summary and commits[1][:10] in summary
    assert page["jobs"][0]["likely_cause"]["bisection"] == found.id
    with server.store() as store:
        assert store.database.execute("SELECT count(*) FROM caches").fetchone() == (1,)


def test_a_slowdown_of_a_tenth_is_confirmed_on_the_check_and_on_the_pages(box, site, receiver):
    measure = (
        """awk -v seed=$GITHUB_RUN_ID '{srand(seed); printf "benchmark,value,unit\\ngemm,%f,ms\\n", $1 + rand()}'"""
    )
    box.steps(f"- uses: actions/checkout@v4\n- run: |\n    {measure} kernel > results.csv", head="name: CI\non: push")
    commits = []
    box.env["HOOK"] = receiver.url
    with site.served(
        config=f'{BUDGET}\n[[alerts]]\nurl_env = "HOOK"\non = ["regression"]', repo="public = true"
    ) as server:
        for number in range(15):
            box.write("kernel", "110" if number >= 10 else "100")
            if number == 10:  # it is pushed together with the next one, so no statistics can name it
                commits.append(box.commit("use a smaller tile"))
            else:
                site.push()
                commits.append(site.head)
        (found,) = results(server)
        site.settle()
        by_command = box.stoker("bench", "--json", "--project", site.name, status=1).json
        paths = ["/api/v1/benchmarks", "/benchmarks", "/bisections/1"]
        pages = [settled(server, path) for path in paths]
        pages.append(settled(server, link(pages[2], "Run #")))
        outside = {"X-Forwarded-For": "192.0.2.1"}
        anonymous = settled(server, "/benchmarks", headers=outside)
        assert "a try of bisection 1" in settled(server, link(pages[1], "Jobs at"))
        assert "a try of bisection 1" in settled(server, link(anonymous, "Jobs at"), headers=outside)

    assert (found.benchmark, found.result.commit) == ("gemm", commits[10])
    (alert,) = receiver.alerts
    assert (alert["event"], alert["benchmark"]) == ("regression", "gemm") and "gemm" in alert["text"]
    assert "use a smaller tile" in site.checks(found.bad)["CI / a (push)"]["output"]["summary"]
    assert [(one["commit"], one["status"]) for one in by_command["incidents"]] == [(commits[10], "confirmed")]
    assert all("use a smaller tile" in page for page in pages)
    assert "regression, confirmed" in pages[1] and "regression, confirmed" in anonymous
    assert all("confirmed cause: the commit" in page for page in pages[1:])


def test_a_moved_image_tag_is_the_environment_for_the_service_and_for_the_command(docker_box):
    box, image = docker_box, "acme/pytorch:latest"
    box.engine.image(SMALL, image, files={"/usr/bin/kernel-test": "#!/bin/sh\nexit 0"})
    box.steps("- run: kernel-test", f"container: {image}")
    with server_beside_engine(box, f'{BUDGET}\n[containers]\npull = "never"') as server:
        server.wait(*server.push())
        good = box.git("rev-parse", "HEAD")
        box.engine.image(SMALL, image, files={"/usr/bin/kernel-test": "#!/bin/sh\nexit 1"})
        (run,) = server.push("an innocent change")
        (found,) = results(server)
        page, bisection = settled(server, f"/runs/{run}"), settled(server, "/bisections/1")
        assert "environment, confirmed" in settled(server, "/tests")
        changed = settled(server, link(page, "What changed since"))

    assert (found.result.verdict, found.result.commit) == ("environment", None)
    assert [change.name for change in found.result.environment] == [image]
    assert f"the image {image} moved" in page and "now fails at the good commit" in page
    assert all(
        "confirmed cause: the environment" in shown and "likely cause" not in shown for shown in (page, bisection)
    )
    assert all(f"the image {image} moved" in shown for shown in (bisection, changed))
    box.git("remote", "add", "origin", f"https://github.com/{server.name}")
    by_command = box.stoker("bisect", "--good", good, "--job", "a", "--json").json
    assert (by_command["verdict"], by_command["commit"]) == ("environment", None)
    assert f"the image {image} moved" in by_command["sentence"]
