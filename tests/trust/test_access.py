"""Who may read the pages and the API, and who may act through them."""

import json
import os
import re
import socket
import subprocess
import sys

import pytest
from support.box import Box, until
from support.forks import finished, printed_lines
from support.hosts import amd_host
from support.networks import loopback_only
from support.server import NAME, Server

from stoker.containers.engine_records import file_lock_limit
from stoker.results.model import JobObservation
from stoker.server.web.auth.peers import is_own_user

VIA_PROXY = {"X-Forwarded-For": "192.0.2.7"}
ACTIONS = ["runs/1/cancel", "runs/1/rerun", "runs/1/approve", "fleet/drain", "fleet/release"]
PAGES = ["/fleet", "/events", "/metrics", "/dispatch", *(f"/api/v1/{path}" for path in ("queue", "fleet", "events"))]
RUN_PAGES = ["/runs/{0}", "/jobs/{0}", "/jobs/{0}/log", "/jobs/{0}/lines", "/api/v1/runs/{0}", "/api/v1/jobs/{0}/log"]

NOBODY = 65534
REQUEST_AS_USER = """
import http.client, encodings.idna, json, os, socket, sys
user, host, port, headers, paths = json.loads(sys.argv[1])
os.setuid(user)
for path in paths:
    connection = http.client.HTTPConnection(host, port)
    connection.request("GET", path, headers=headers)
    print(connection.getresponse().status)
"""
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to be two users")


@pytest.fixture(scope="module")
def server(tmp_path_factory, preloaded):
    """Run 1 is of a public repository, run 2 of a private one, and run 3 of unpublished work on the public one."""
    box = Box(tmp_path_factory.mktemp("access"), preloaded)
    box.steps("- run: echo said")
    box.commit()
    box.git("remote", "add", "origin", f"https://github.com/{NAME}")
    private = f'[repos."acme/private"]\nurl = "{box.repo}"\nwebhook_secret_env = "KERNELS_WEBHOOK"'
    try:
        with Server(box, private, repo="public = true") as server:
            server.wait(*server.push())
            server.wait(*server.push(repository=server.repository("acme/private")))
            box.run()
            yield server
    finally:
        box.close()


def statuses(server, paths, method="GET", **options):
    return {server.http.request(method, path, **options).status_code for path in paths}


def statuses_for(user, port, paths, host="127.0.0.1", headers=None):
    """Return the HTTP statuses that a process of that user gets for these paths."""
    arguments = json.dumps([user, host, port, headers or {}, paths])
    return set(map(int, subprocess.check_output([sys.executable, "-c", REQUEST_AS_USER, arguments]).split()))


def test_it_listens_on_loopback_unless_told_otherwise(box):
    with loopback_only():
        started = box.start("serve")
    started.wait_for_output("at http://127.0.0.1:8470")
    with open(f"/proc/{started.process.pid}/net/tcp") as table:
        assert [line.split()[1] for line in table][1:] == [f"0100007F:{8470:04X}"]


def test_an_anonymous_viewer_can_read_only_a_public_repositorys_served_runs(server):
    public, private, local = ([path.format(number) for path in RUN_PAGES] for number in (1, 2, 3))
    assert statuses(server, [*public, "/", f"/badges/{NAME}/w.yml.svg"], headers=VIA_PROXY) == {200}
    hidden = [*private, *local, *PAGES, "/runs/99", "/badges/acme/private/w.yml.svg"]
    assert statuses(server, hidden, headers=VIA_PROXY) == {401}
    assert [run["id"] for run in server.http.get("/api/v1/runs", headers=VIA_PROXY).json()["runs"]] == [1]
    assert "acme/private" not in "".join(server.http.get(path, headers=VIA_PROXY).text for path in ("/", "/tests"))
    assert statuses(server, [*private, *local, *PAGES], headers=VIA_PROXY | server.token("read")) == {200}
    assert statuses(server, [*private, *local, *PAGES]) == {200}


@needs_root
@pytest.mark.parametrize("host", ["127.0.0.1", "::ffff:127.0.0.1"])
def test_another_user_of_the_machine_is_anonymous(server, host):
    public, private, by_hand = ([path.format(number) for path in RUN_PAGES] for number in (1, 2, 3))
    hidden = [*private, *by_hand, *PAGES, "/runs/2/artifacts/1", "/api/v1/blame?project=acme/private"]
    named = {"Host": "localhost"}
    assert statuses_for(NOBODY, server.port, hidden, host, named) == {401}
    assert statuses_for(NOBODY, server.port, [*public, "/healthz", f"/badges/{NAME}/w.yml.svg"], host, named) == {200}
    assert statuses_for(NOBODY, server.port, private, host, named | server.token("read")) == {200}
    assert statuses_for(os.geteuid(), server.port, private, host, named) == {200}


@needs_root
def test_users_are_told_apart_over_ipv6(box):
    with loopback_only():
        box.start("serve", "--listen", "[::1]:8470").wait_for_output("at http://[::1]:8470")
        assert statuses_for(NOBODY, 8470, ["/", "/metrics"], "::1") == {401}
        assert statuses_for(os.geteuid(), 8470, ["/", "/metrics"], "::1") == {200}


@needs_root
def test_a_connection_is_known_by_its_addresses_and_only_while_it_is_held():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        ours = listener.getsockname()
        with socket.create_connection(ours) as client, listener.accept()[0]:
            theirs = client.getsockname()
            assert is_own_user(theirs, ours)
            assert not is_own_user(("127.0.0.2", theirs[1]), ours)
            client.close()  # The kernel lists a closed socket as root's, whoever had it.
            assert not is_own_user(theirs, ours)


def test_a_process_with_the_mark_of_a_jobs_container_needs_a_token(server):
    mark = f"--locks={file_lock_limit('0' * 32)}"
    arguments = json.dumps([os.geteuid(), "127.0.0.1", server.port, {}, ["/runs/2"]])
    assert subprocess.check_output(["prlimit", mark, sys.executable, "-c", REQUEST_AS_USER, arguments]).split() == [
        b"401"
    ]


def test_an_anonymous_viewer_sees_only_the_results_of_served_runs(server):
    def tested_jobs(headers):
        return server.http.get("/api/v1/blame", params={"project": NAME}, headers=headers).json()["jobs"]

    rows = "".join(f"unreleased_kernel,3,ms,{commit:040x}\n" for commit in range(12))
    table = server.box.write("times.csv", f"benchmark,value,unit,commit\n{rows}", server.box.top)
    server.stoker("ingest", table, "--project", NAME, "--branch", "main", "--job", "lab")
    with server.store() as store:  # the result of a hand run, which has since been removed
        store.observations.save(
            JobObservation(project=NAME, source="stoker:9999", run="9999", time=1, conclusion="success")
        )
    assert "unreleased_kernel" in server.http.get("/api/v1/benchmarks", params={"project": NAME}).text
    assert "unreleased_kernel" not in server.http.get("/api/v1/benchmarks", headers=VIA_PROXY).text
    assert tested_jobs(VIA_PROXY) == 1


def test_an_anonymous_viewer_is_not_told_who_holds_the_gpu_that_a_job_waits_for(box):
    amd_host(box.host, 1)
    box.steps("- run: mark holds; await go", job="name: unannounced\nruns-on: gpu", head="on: watch", name="hold.yml")
    box.steps("- run: 'true'", job="runs-on: gpu")
    box.commit()
    with Server(box, repo="public = true", runners="[runners.gpu]\ngpus = 1") as server:
        server.send("watch", {})
        box.marked("holds")
        (run,) = server.push()
        until(lambda: "leased by" in server.run(run)["jobs"][0]["reason"], "the job to wait")
        job = server.run(run)["jobs"][0]["job_id"]
        for path in ("/", f"/runs/{run}", f"/jobs/{job}", f"/api/v1/runs/{run}", f"/api/v1/jobs/{job}"):
            assert "leased by" in server.http.get(path).text
            assert "leased by" not in server.http.get(path, headers=VIA_PROXY).raise_for_status().text


def test_every_change_needs_a_token_that_may_write(server):
    paths = [*(f"/{prefix}{path}" for prefix in ("", "api/v1/") for path in ACTIONS), "/dispatch", "/api/v1/dispatches"]
    paths.append("/api/v1/gpus/0/release")
    assert statuses(server, paths, "POST") == {401}
    assert statuses(server, paths, "POST", headers={"Authorization": "Bearer guessed"}) == {401}
    assert statuses(server, paths, "POST", headers=server.token("read")) == {403}
    secret = server.stoker("token", "create", "brief", "--write", "--json").json["token"]
    assert secret.encode() not in b"".join(path.read_bytes() for path in server.box.store.glob("stoker.db*"))
    assert statuses(server, ["/api/v1/runs/1/cancel"], "POST", headers={"Authorization": f"Bearer {secret}"}) == {409}
    server.stoker("token", "revoke", "brief")
    assert statuses(server, paths, "POST", headers={"Authorization": f"Bearer {secret}"}) == {401}
    assert server.run(1)["attempt"] == 1


def test_another_site_cannot_send_a_form(server):
    token = {"token": server.token()["Authorization"].split()[1]}
    assert statuses(server, ["/sign-in"], "POST", data=token, headers={"Origin": "http://other.example"}) == {403}
    signed = server.http.post("/sign-in?next=//other.example", data=token)
    try:
        assert signed.headers["location"] == "/" and "HttpOnly" in signed.headers["set-cookie"]
        key = {"key": re.search(r'name="key" value="(\w+)"', server.http.get("/runs/2").text)[1]}
        for form, headers in [
            ({}, {}),
            ({"key": "guessed"}, {}),
            (key, {"Origin": "http://127.0.0.1:1"}),
            (key, {"Sec-Fetch-Site": "same-site"}),
        ]:
            assert statuses(server, ["/runs/2/rerun"], "POST", data=form, headers=headers) == {403}
        assert statuses(server, ["/api/v1/runs/2/rerun"], "POST") == {401}
        assert server.run(2)["attempt"] == 1
        assert statuses(server, ["/runs/2/rerun"], "POST", data=key, headers={"Origin": server.url}) == {303}
        assert server.wait(2)["attempt"] == 2
    finally:
        server.http.cookies.clear()


@pytest.mark.parametrize("host", ["other.example", "127.0.0.1.other.example", "other.example@127.0.0.1", ""])
def test_a_foreign_host_header_is_refused(server, host):
    assert statuses(server, ["/", "/api/v1/runs", "/metrics"], headers={"Host": host} | server.token()) == {400}


def test_a_job_cannot_read_the_api_without_a_token_nor_the_pages_reach_the_job_api(box):
    server = Server(box)
    ask = "import os, sys, urllib.request as u\nopener = u.build_opener(u.ProxyHandler({}))\n"
    ask += "try: print('told', opener.open(sys.argv[1]).status)\nexcept u.HTTPError as e: print('told', e.code)"
    box.command("ask", f'exec {sys.executable} {box.write("ask.py", ask, box.top)} "$@"')
    disguised = f"env -i setsid -w $(command -v ask) {server.url}/"
    box.steps(f"- run: ask {server.url}/healthz; ask {server.url}/api/v1/runs; {disguised}")
    box.commit()
    with server:
        assert printed_lines(finished(server, *server.push())["a"]) == ["200", "401", "401"]
        assert statuses(server, ["/_apis/artifactcache/cache", "/twirp/any"]) == {404}
