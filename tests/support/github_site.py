"""Simulates what people do on GitHub: pushes, pull requests, labels and the buttons of checks.

Commits are real, and each webhook is one that GitHub really sent, with this repository's details filled in.
"""

import json
import re
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache

import httpx
import pytest
from support.box import until
from support.github import TOKEN
from support.github_api import APP, BOT, INSTALLATION, REPOSITORY, SLUG, Api
from support.github_history import stamp
from support.openapi import require_description
from support.server import NAME, NO_COMMIT, Server
from support.shared import ROOT

from stoker.store.service.outbox import Outbox

_VERSION = re.search(r"^examples=(.+)", (ROOT / ".ci/setup/github.sh").read_text(), re.M)[1]
_EXAMPLES = ROOT / f".tools/github-webhooks-{_VERSION}.json"


@cache
def examples():
    """Return GitHub's example webhook payloads, by event name."""
    if not _EXAMPLES.exists():
        pytest.skip("GitHub's example webhooks are missing: run 'sh -eu .ci/setup/github.sh'")
    return {event["name"]: event["examples"] for event in json.loads(_EXAMPLES.read_bytes())}


def merged(real, fields):
    if isinstance(real, dict) and isinstance(fields, dict):
        return real | {key: merged(real.get(key), value) for key, value in fields.items()}
    return fields


class Site(Api):
    """GitHub, hosting the box's repository. Each simulated action returns the ids of the runs that it starts."""

    def __init__(self, box, name=NAME, tls=None):
        require_description()
        examples()  # skips the test if they are missing
        super().__init__(box, name, tls)
        self.server, self.sends_webhooks = None, False
        self._background_sender = ThreadPoolExecutor(1)
        box.env = {name: value for name, value in box.env.items() if not name.startswith(("GH_", "GITHUB_"))}
        box.env |= {"no_proxy": "*", "NO_PROXY": "*"}

    def close(self):
        self._background_sender.shutdown()
        super().close()

    @contextmanager
    def served(self, login="app", github="", config="", private=False, **options):
        """Run the service. `login` is "app", "token" or None. `github` has further lines for its [github] table."""
        table = "\n".join([self.table(login), github, config])
        url = f"{self.host}/{self.name}.git" if private else None
        self.server = Server(self.box, table, name=self.name, url=url, **options)
        self.server.env["LAB_TOKEN"] = TOKEN
        self.sends_webhooks = options.get("webhooks", True)
        with self.server:
            try:
                yield self.server
            finally:
                self.sends_webhooks = False
                self._background_sender.submit(int).result()

    def unsent(self):
        with self.server.store() as store:
            return Outbox(store.database).unsent()

    def settle(self):
        """Wait until the service has nothing left to run or to report. Return all runs."""
        self.server.settle()
        until(lambda: not any(report.is_due for report in self.unsent()), "the reports to be sent")
        self._background_sender.submit(int).result()
        return self.server.settle()

    def repository(self, name=None):
        owner, short = (name or self.name).split("/")
        about = {
            "id": REPOSITORY + 1 if name else REPOSITORY,
            "name": short,
            "full_name": f"{owner}/{short}",
            "fork": bool(name),
        }
        branch = self.box.git("symbolic-ref", "--short", "HEAD")
        return about | {"owner": {"login": owner}, "default_branch": branch}

    def _post(self, event, body, guid):
        """As on GitHub, a delivery that fails is not tried again."""
        try:
            code = self.server.post(event, body, guid).status_code
        except httpx.TransportError:
            code = 502
        about = {"guid": guid, "event": event, "status_code": code, "redelivery": False, "duration": 0.1}
        about |= {"delivered_at": stamp(time.time()), "installation_id": INSTALLATION, "repository_id": REPOSITORY}
        with self.lock:
            self.deliveries.append((about | {"id": next(self.ids), "status": "OK" if code < 400 else "failed"}, body))
        return code

    def _payload(self, event, by, fields):
        real = [example for example in examples()[event] if example.get("action") == fields.get("action")]
        real = next((example for example in real if example.get("commits")), real[-1])
        common = {"repository": self.repository(), "sender": {"login": by}, "installation": {"id": INSTALLATION}}
        return merged(real, common | fields)

    def webhook(self, event, by=None, **fields):
        if not self.sends_webhooks:
            return None
        guid = str(uuid.uuid4())
        code = self._post(event, self._payload(event, by or self.owner, fields), guid)
        assert code == 202 or not self.server.running
        return [outcome.run for outcome in self.server.outcomes(guid) if outcome.run] if code == 202 else None

    def _send_in_background(self, event, by, fields):
        """Send, in the background, a webhook that a request to the API has caused."""
        if self.sends_webhooks:
            self._background_sender.submit(self._post, event, self._payload(event, by, fields), str(uuid.uuid4()))

    @property
    def head(self):
        return self.box.git("rev-parse", "HEAD")

    def push(self, message="change", by=None):
        """Commit the working tree, and push it."""
        fields = self.server.push_payload(message)
        commit = {"id": fields["after"], "message": message}
        created = fields["before"] == NO_COMMIT
        return self.webhook("push", by, created=created, head_commit=commit, commits=[commit], **fields)

    def _pull_payload(self, number):
        """Return the part of a webhook's payload that describes a pull request."""
        return {"number": number, "pull_request": json.loads(json.dumps(self.pulls[number]))}

    def propose(self, number, files=None, by="colleague", fork=False):
        """Open a pull request, or push to it. GitHub's merge commit is made too."""
        git, base, branch = self.box.git, self.repository()["default_branch"], f"topic-{number}"
        source = f"{by}/{self.name.partition('/')[2]}" if fork else None
        made = self.server.pull_payload(files or {}, number, source or "", base, branch)["pull_request"]
        head = made["head"]["sha"]
        tree = git("merge-tree", "--write-tree", base, head)
        git("update-ref", f"refs/pull/{number}/merge", git("commit-tree", "-m", "Merge", "-p", base, "-p", head, tree))
        made["head"]["repo"], made["base"]["repo"] = self.repository(source), self.repository()
        with self.lock:
            now, known = stamp(time.time()), self.pulls.get(number)
            new = made | {"user": {"login": by}, "labels": [], "merged": False, "created_at": now}
            self.pulls[number] = (known or new) | {"head": made["head"], "updated_at": now}
            if not fork:
                self.activity.append({"ref": f"refs/heads/{branch}", "after": head, "actor": {"login": by}})
        pushed = {"action": "synchronize", "before": known["head"]["sha"], "after": head} if known else {}
        return self.webhook("pull_request", by, **{"action": "opened"} | pushed | self._pull_payload(number))

    def tip(self, number):
        return self.pulls[number]["head"]["sha"]

    def _record_issue_event(self, number, action, by, changes, **about):
        with self.lock:
            self.pulls[number] = self.pulls[number] | changes | {"updated_at": stamp(time.time())}
            issue = {"number": number, "pull_request": {}}
            self.issue_events.append(
                {"id": next(self.ids), "event": action, "actor": {"login": by}, "issue": issue} | about
            )
            return {"action": action} | about | self._pull_payload(number)

    def label(self, number, name, by):
        labels = [{"name": label} for label in {*self.labels(number), name}]
        return self.webhook(
            "pull_request",
            by,
            **self._record_issue_event(number, "labeled", by, {"labels": labels}, label={"name": name}),
        )

    def label_removed(self, number, name, by):
        labels = [{"name": label} for label in self.labels(number) if label != name]
        self._send_in_background(
            "pull_request",
            by,
            self._record_issue_event(number, "unlabeled", by, {"labels": labels}, label={"name": name}),
        )

    def close_pull(self, number, by):
        return self.webhook("pull_request", by, **self._record_issue_event(number, "closed", by, {"state": "closed"}))

    def _check_payload(self, check):
        app = {"app": {"id": APP, "slug": SLUG}}
        return {"check_run": self._described(check) | app | {"check_suite": app | {"head_sha": check["head_sha"]}}}

    def check_created(self, check):
        self._send_in_background("check_run", BOT, {"action": "created"} | self._check_payload(check))

    def rerun(self, check, by):
        self.webhook("check_run", by, action="rerequested", **self._check_payload(check))

    def rerun_all(self, sha, by):
        self.webhook("check_suite", by, action="rerequested", check_suite={"head_sha": sha, "app": {"id": APP}})

    def press(self, check, label, by):
        (button,) = (action for action in check["actions"] if action["label"] == label)
        pressed = {"action": "requested_action", "requested_action": {"identifier": button["identifier"]}}
        self.webhook("check_run", by, **pressed, **self._check_payload(check))
