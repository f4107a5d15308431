"""The real `stoker serve` in a box. The box's repository is the remote that it serves as `acme/kernels`."""

import hashlib
import hmac
import json
import os
import signal
import socket
import uuid
from textwrap import dedent

import httpx
import msgspec
from prometheus_client.parser import text_string_to_metric_families
from support.box import until

from stoker.store.history import documents
from stoker.store.service.events import EventLog
from stoker.store.service.tokens import AccessTokens
from stoker.store.store import Store

NAME = "acme/kernels"
SECRET = "a secret of the webhook"
NO_COMMIT = "0" * 40
RUNNERS = '[runners."ubuntu-*"]\ngpus = 0\n'


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def signature(body, secret=SECRET):
    return "sha256=" + hmac.new(secret.encode(), body, hashlib.sha256).hexdigest()


class Server:
    """A running service, to be used in a `with` block.

    `repo` and `server` are extra lines for those tables of its configuration, and `config` holds extra tables.
    """

    def __init__(self, box, config="", repo="", server="", runners=RUNNERS, name=NAME, url=None, webhooks=True):
        self.box, self.name, self.port = box, name, free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.http = httpx.Client(base_url=self.url, trust_env=False, timeout=90, verify=False)
        self.file = box.top / "server.toml"
        self.env = {"KERNELS_WEBHOOK": SECRET}
        self.started = None
        hook = 'webhook_secret_env = "KERNELS_WEBHOOK"' if webhooks else ""
        tables = [
            f'[server]\nlisten = "127.0.0.1:{self.port}"',
            server,
            f'[repos."{name}"]\nurl = "{url or box.repo}"\n{hook}',
            repo,
            runners,
            config,
        ]
        self.file.write_text("\n".join(map(dedent, tables)))

    def __enter__(self):
        return self.start()

    def __exit__(self, kind, *_):
        try:
            if self.running:
                self.cancel_all()
                self.stop()
        finally:
            self.http.close()
            if kind and self.started:
                print(self.started.text()[-6000:])

    @property
    def running(self):
        return self.started is not None and self.started.process.poll() is None

    def launch(self):
        self.started = self.box.start("serve", "--config", self.file, env=self.box.env | self.env, cwd=self.box.top)

    def start(self):
        def ready():
            assert self.running, self.started.text()[-4000:]
            try:
                return self.http.get("/healthz").status_code == 200
            except httpx.TransportError:
                return False

        self.launch()
        until(ready, "the server")
        return self

    def stop(self):
        self.started.process.send_signal(signal.SIGTERM)
        return self.finish()

    def finish(self):
        result = self.started.finish()
        errors = (self.box.store / "agents.log").read_text()
        assert "Traceback" not in errors, errors[-4000:]
        return result

    def cancel_all(self):
        def none_left():
            unfinished = store.runs.unfinished()
            for run in unfinished:
                store.runs.request_cancel(run.id, "the test is over", force=True)
            return not unfinished or not self.running

        with self.store() as store:
            until(none_left, "the runs to be cancelled")

    def kill(self):
        self.started.process.kill()
        self.started.finish(-signal.SIGKILL)

    def store(self):
        return Store(self.box.store)

    def stoker(self, *args, **options):
        """Run a command as the operator would, outside the checkout."""
        return self.box.stoker(*args, cwd=self.box.top, **options)

    def token(self, scope="write"):
        """Create a token, and return the header that carries it."""
        with self.store() as store:
            return {"Authorization": f"Bearer {AccessTokens(store.database).create(uuid.uuid4().hex, scope)}"}

    def put_secret(self, name, value, *flags):
        with self.box.write("value", value, self.box.top).open() as given:
            self.stoker("secret", "set", name, "--repo", self.name, *flags, stdin=given)
        os.unlink(given.name)

    def metric(self, name, **labels):
        """Return the value of the one sample in `/metrics` that has this name and exactly these labels."""
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples]
        (value,) = (sample.value for sample in samples if (sample.name, sample.labels) == (name, labels))
        return value

    def repository(self, name=None):
        owner, _, short = (name or self.name).partition("/")
        return {"full_name": f"{owner}/{short}", "name": short, "owner": {"login": owner}}

    def post(self, event, body, delivery=None, secret=SECRET, **headers):
        """Send a signed webhook, and return the response."""
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        default_headers = {"X-GitHub-Event": event, "X-GitHub-Delivery": delivery or str(uuid.uuid4())}
        default_headers |= {"X-Hub-Signature-256": signature(body, secret), "Content-Type": "application/json"}
        return self.http.post("/webhooks/github", content=body, headers=default_headers | headers)

    def deliver(self, event, payload):
        """Send a webhook with `repository` and `sender` filled in, and return its delivery id."""
        response = self.post(event, {"repository": self.repository(), "sender": {"login": "acme"}} | payload)
        assert response.status_code == 202, response.text
        return response.json()["delivery"]

    def events(self):
        """Return the stored events, oldest first."""
        with self.store() as store:
            return EventLog(store.database).latest(None, 100_000)[::-1]

    def outcomes(self, delivery):
        """Wait until an event is handled, and return its outcomes."""

        def handled():
            assert self.running, self.started.text()[-4000:]
            return [event for event in self.events() if event.delivery == delivery and event.handled_at]

        return until(handled, f"the delivery {delivery} to be handled")[0].outcomes

    def send(self, event, payload):
        """Send an event, and return the ids of the runs that it starts."""
        return [outcome.run for outcome in self.outcomes(self.deliver(event, payload)) if outcome.run]

    def push_payload(self, message="change"):
        """Commit the working tree to the current branch, and return the payload of that push."""
        before = self.box.git("log", "-1", "--format=%H", "--ignore-missing", "HEAD") or NO_COMMIT
        after = self.box.commit(message)
        return {"ref": self.box.git("symbolic-ref", "HEAD"), "before": before, "after": after}

    def push(self, message="change", **more):
        """Commit and push, and return the ids of the runs that start."""
        return self.send("push", self.push_payload(message) | more)

    def pull_payload(self, files, number=1, fork="", base="main", branch="topic", message="proposal"):
        """Commits `files` to a pull request, which is `opened` the first time. A fork's commit is on no branch here."""
        git, ref = self.box.git, f"refs/pull/{number}/head"
        earlier, original_branch = (
            git("for-each-ref", "--format=%(objectname)", ref),
            git("symbolic-ref", "--short", "HEAD"),
        )
        git("checkout", "-q", "--detach", earlier or base)
        for name, text in files.items():
            self.box.write(name, text)
        head = self.box.commit(message)
        for name in [ref] if fork else [ref, f"refs/heads/{branch}"]:
            git("update-ref", name, head)
        git("checkout", "-q", original_branch)
        sides = {
            "head": {"ref": branch, "sha": head, "repo": self.repository(fork)},
            "base": {"ref": base, "sha": git("rev-parse", base), "repo": self.repository()},
        }
        author = {"login": (fork or self.name).partition("/")[0]}
        pull = {"number": number, "title": message, "state": "open", "user": author} | sides
        return {
            "action": "synchronize" if earlier else "opened",
            "number": number,
            "pull_request": pull,
            "sender": author,
        }

    def pull_request(self, files, **options):
        """Add a commit to a pull request, and return the ids of the runs that start."""
        return self.send("pull_request", self.pull_payload(files, **options))

    def run(self, run_id):
        """Return a run as `stoker runs --json` shows it."""
        with self.store() as store:
            return msgspec.to_builtins(documents.run_document(store, store.runs.get(run_id), {}))

    def runs(self):
        """Return all runs, oldest first."""
        with self.store() as store:
            runs = store.runs.latest(None, 100_000)[::-1]
            return [msgspec.to_builtins(documents.run_document(store, run, {})) for run in runs]

    def wait(self, run_id, status="completed"):
        def reached():
            assert self.running, self.started.text()[-4000:]
            run = self.run(run_id)
            return run["status"] == status and run

        return until(reached, f"run {run_id} to be {status}")

    def settle(self):
        """Wait until every event is handled and every run that is not held has ended. Return all runs."""

        def is_idle():
            assert self.running, self.started.text()[-4000:]
            with self.store() as store, store.database.transaction():
                return not EventLog(store.database).waiting() and all(run.held for run in store.runs.unfinished())

        until(is_idle, "the server to have nothing left to do")
        return self.runs()
