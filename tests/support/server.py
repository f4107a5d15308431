"""The real `stoker serve` in a sandbox. The sandbox's repository is the remote that it serves as `acme/kernels`."""

import hashlib
import hmac
import json
import os
import signal
import socket
import uuid
from textwrap import dedent

import httpx
from support.sandbox import until

from stoker.store.history import documents
from stoker.store.service.events import Events
from stoker.store.service.tokens import Tokens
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
    """`repo` and `server` are further lines of their tables, and `config` further tables. Use it with `with`."""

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
        assert "Traceback" not in (errors := (self.box.store / "agents.log").read_text()), errors[-4000:]
        return result

    def cancel_all(self):
        def none_left():
            for run in (going := store.runs.unfinished()):
                store.runs.ask_to_cancel(run.id, "the test is over", force=True)
            return not going or not self.running

        with self.store() as store:
            until(none_left, "the runs to be cancelled")

    def kill(self):
        self.started.process.kill()
        self.started.finish(-signal.SIGKILL)

    def store(self):
        return Store(self.box.store)

    def stoker(self, *args, **options):
        """A command of the operator's, outside the checkout."""
        return self.box.stoker(*args, cwd=self.box.top, **options)

    def token(self, scope="write"):
        """The header that carries a new token."""
        with self.store() as store:
            return {"Authorization": f"Bearer {Tokens(store.database).create(uuid.uuid4().hex, scope)}"}

    def put_secret(self, name, value, *flags):
        with self.box.write("value", value, self.box.top).open() as given:
            self.stoker("secret", "set", name, "--repo", self.name, *flags, stdin=given)
        os.unlink(given.name)

    def repository(self, name=None):
        owner, _, short = (name or self.name).partition("/")
        return {"full_name": f"{owner}/{short}", "name": short, "owner": {"login": owner}}

    def post(self, event, body, delivery=None, secret=SECRET, **headers):
        """The response to a signed webhook."""
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        own = {"X-GitHub-Event": event, "X-GitHub-Delivery": delivery or str(uuid.uuid4())}
        own |= {"X-Hub-Signature-256": signature(body, secret), "Content-Type": "application/json"}
        return self.http.post("/webhooks/github", content=body, headers=own | headers)

    def deliver(self, event, payload):
        """The delivery's id. `repository` and `sender` are filled in."""
        response = self.post(event, {"repository": self.repository(), "sender": {"login": "acme"}} | payload)
        assert response.status_code == 202, response.text
        return response.json()["delivery"]

    def events(self):
        """Oldest first."""
        with self.store() as store:
            return Events(store.database).latest(None, 100_000)[::-1]

    def outcomes(self, delivery):
        """Waits until the event is handled."""

        def handled():
            assert self.running, self.started.text()[-4000:]
            return [one for one in self.events() if one.delivery == delivery and one.handled_at]

        return until(handled, f"the delivery {delivery} to be handled")[0].outcomes

    def send(self, event, payload):
        """The ids of the runs that the event starts."""
        return [one.run for one in self.outcomes(self.deliver(event, payload)) if one.run]

    def push_payload(self, message="change"):
        """Commits the working tree to the branch that is checked out."""
        before = self.box.git("log", "-1", "--format=%H", "--ignore-missing", "HEAD") or NO_COMMIT
        after = self.box.commit(message)
        return {"ref": self.box.git("symbolic-ref", "HEAD"), "before": before, "after": after}

    def push(self, message="change", **more):
        """The ids of the runs that a new commit starts."""
        return self.send("push", self.push_payload(message) | more)

    def pull_payload(self, files, number=1, fork="", base="main", branch="topic", message="proposal"):
        """Commits `files` to a pull request, which is `opened` the first time. A fork's commit is on no branch here."""
        git, ref = self.box.git, f"refs/pull/{number}/head"
        earlier, back = git("for-each-ref", "--format=%(objectname)", ref), git("symbolic-ref", "--short", "HEAD")
        git("checkout", "-q", "--detach", earlier or base)
        for name, text in files.items():
            self.box.write(name, text)
        head = self.box.commit(message)
        for name in [ref] if fork else [ref, f"refs/heads/{branch}"]:
            git("update-ref", name, head)
        git("checkout", "-q", back)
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
        """The ids of the runs that a new commit of a pull request starts."""
        return self.send("pull_request", self.pull_payload(files, **options))

    def run(self, run_id):
        """As `stoker runs --json` has it."""
        with self.store() as store:
            return documents.of_run(store, store.runs.get(run_id), {})

    def runs(self):
        """Oldest first."""
        with self.store() as store:
            return [documents.of_run(store, run, {}) for run in store.runs.latest(None, 100_000)[::-1]]

    def wait(self, run_id, status="completed"):
        def reached():
            assert self.running, self.started.text()[-4000:]
            return (run := self.run(run_id))["status"] == status and run

        return until(reached, f"run {run_id} to be {status}")

    def settle(self):
        """Waits until every event is handled and every run that is not held has ended. Gives all runs."""

        def quiet():
            assert self.running, self.started.text()[-4000:]
            with self.store() as store, store.database.transaction():
                return not Events(store.database).waiting() and all(run.held for run in store.runs.unfinished())

        until(quiet, "the server to have nothing left to do")
        return self.runs()
