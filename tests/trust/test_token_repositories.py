"""A token that is limited to one repository, on every route of a service that has two."""

import inspect
import re
from unittest.mock import MagicMock, patch

from starlette.routing import Route
from support.box import until
from support.server import NAME, Server

from stoker.config.settings import Settings
from stoker.server.web import app
from stoker.store.results.bisections import BisectionRecord

OTHER = "acme/unreleased"
WORKFLOW = """
name: WORD
on: workflow_dispatch
jobs:
  WORD:
    runs-on: ubuntu-latest
    steps:
      - run: echo "<testsuite name='t'><testcase name='test_WORD'/></testsuite>" | tee t.xml
      - run: echo '::warning::WORD'
      - {uses: actions/upload-artifact@v4, with: {name: WORD, path: t.xml}}
"""
OF_THE_SERVICE = re.compile(r"/(api/v1/)?(fleet|queue|metrics|gpus|machines)\b")


def all_routes(store):
    """Return the method and the path's template of each route that the application has."""
    given = {name: MagicMock() for name in inspect.signature(app.make_app).parameters}
    with patch.object(app, "Starlette") as starlette:
        app.make_app(**given | {"store": store, "settings": Settings(), "open_routes": []})
    routes = [route for route in starlette.call_args.kwargs["routes"] if isinstance(route, Route)]
    return [(method, route.path) for route in routes for method in route.methods - {"HEAD"}]


def run_once(server, writer, repository):
    """Run the repository's workflow, and return what may fill the parameters of a path."""
    body = {"repository": repository, "workflow": "ci.yml"}
    run = server.wait(server.http.post("/api/v1/dispatches", json=body, headers=writer).raise_for_status().json()["id"])
    owner, name = repository.split("/")
    with server.store() as store:
        ((job,), (artifact,)) = store.runs.jobs(run["id"]), store.artifacts.list_all(run["id"])
        (result,) = store.observations.latest(repository)
        bisection = BisectionRecord(
            project=repository,
            file=result.workflow,
            job=name,
            good=result.commit,
            bad=result.commit,
            served=True,
            owner="serve",
        )
        store.bisections.create(bisection, b"{}")
    records = {"run": run["id"], "job": job.id, "artifact": artifact.id, "result": result.id, "bisection": bisection.id}
    return records | {"owner": owner, "name": name, "file": "ci.yml", "test": 0, "annotation": 1}


def fill(path, values):
    return re.sub(r"\{(\w+)[^}]*\}", lambda parameter: str(values.get(parameter[1], "any")), path)


def test_a_limited_token_reaches_nothing_outside_its_repositories(box):
    box.workflow(WORKFLOW.replace("WORD", "kernels"), "ci.yml")
    box.commit()
    folder = box.remote(OTHER, {".github/workflows/ci.yml": WORKFLOW.replace("WORD", "unreleased")})
    broken = f'[repos."{OTHER}-too"]\nurl = "{box.top / "missing"}"'
    with Server(box, f'[repos."{OTHER}"]\nurl = "{folder}"\n{broken}') as server:
        writer = server.token()
        own, other = run_once(server, writer, NAME), run_once(server, writer, OTHER)
        until(lambda: server.http.get("/api/v1/events").json()["fetch_problems"], "a fetch to fail")
        created = server.stoker("token", "create", "team", "--write", "--repo", NAME.upper(), "--json").json
        assert created["repositories"] == [NAME]
        with server.store() as store:
            routes = [route for route in all_routes(store) if not route[1].startswith("/sign-")]
            job = store.runs.find_job(own["job"])
            job.status, job.reason, job.public_reason = "queued", f"a GPU: {OTHER} holds it", "a GPU"
            store.runs.save_job(job)
        assert len(routes) > 40
        bearer = {"Authorization": f"Bearer {created['token']}"}
        server.http.post("/sign-in", data={"token": created["token"]})
        form_key = re.search(r'name="key" value="(\w+)"', server.http.get("/").text)[1]

        def ask(method, path, headers=None, repository="", **query):
            if method == "GET":
                return server.http.get(path, params=query, headers=headers)
            fields = {"repository": repository, "workflow": "ci.yml"}
            if path.startswith("/api/"):
                return server.http.post(path, json=fields, headers=bearer)
            return server.http.post(path, data=fields | {"key": form_key})

        for method, path in routes:
            if OF_THE_SERVICE.match(path):
                for headers in (bearer, None):
                    refused = ask(method, fill(path, own), headers)
                    assert refused.status_code == 403 and "is limited to" in refused.text, path
                continue
            if fill(path, own) != fill(path, other) or ("dispatch" in path and method == "POST"):
                for headers in (bearer, None):
                    assert ask(method, fill(path, other), headers, OTHER).status_code == 404, path
            if method == "POST":
                continue
            sides = {"before": own["run"], "after": own["run"]} if path == "/diff" else {}
            allowed = ask(method, fill(path, own), **sides)
            assert allowed.status_code in (200, 303) and "unreleased" not in allowed.text, path
            if fill(path, own) == path or "{test}" in path:
                query = {"project": OTHER, "before": other["run"] + bool(not sides), "after": other["run"]}
                asked = server.http.get(fill(path, own), params=query | {"repository": OTHER}, headers=bearer)
                assert "unreleased" not in re.sub(r"acme(/|%2F|%252F)unreleased", "", asked.text), path

        assert not server.http.get("/api/v1/events", params={"repository": OTHER}).json()["events"]
        assert not server.http.get("/api/v1/runs", params={"search": "unreleased"}).json()["runs"]
        started = server.http.post("/api/v1/dispatches", json={"workflow": "ci.yml"}, headers=bearer)
        assert started.status_code == 201 and started.json()["workflow"] == "kernels"
        assert [run["attempt"] for run in server.runs()] == [1, 1, 1]
        assert "unreleased" in server.http.get("/", headers=writer).text
