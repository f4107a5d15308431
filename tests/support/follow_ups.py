"""Adds re-runs of jobs and comments on pull requests to the stand-in for GitHub."""

import asyncio
import time
import tomllib
from contextlib import contextmanager

import msgspec
from support.github import TOKEN, Reply, refusal
from support.github_api import route
from support.github_history import History
from support.runner_records import Runners
from support.scale_sets import ScaleSetGitHub

from stoker.config.settings import Settings
from stoker.github.access import GitHubAccess
from stoker.store.store import Store


class FollowUpGitHub(ScaleSetGitHub):
    """`history` has the runs that the REST API lists. `reruns` has the names of the jobs of each accepted re-run."""

    def __init__(self, box):
        super().__init__(box)
        self.history = History(self.api, self.name)
        self.comments, self.reruns = [], []

    def _listed_run(self, run_id):
        return next((run for run in self.history.runs if run.id == int(run_id)), None)

    @route("GET", "~/actions/runs/{run_id}", "actions:read")
    def _get_listed_run(self, request, run_id):
        return (run := self._listed_run(run_id)) and Reply(200, run.body)

    @route("GET", "~/actions/runs/{run_id}/jobs", "actions:read")
    def _list_jobs_of_run(self, request, run_id):
        assert request.query["filter"] == "all"
        return (run := self._listed_run(run_id)) and self._page(request, run.jobs, "jobs")

    def _start_rerun(self, run, is_chosen):
        latest = [job for job in run.jobs if job["run_attempt"] == run.body["run_attempt"]]
        if run.body["status"] != "completed":
            return refusal(403, "The workflow run containing this job is already running")
        if not (chosen := list(filter(is_chosen, latest))):
            return refusal(403, "Only jobs from the current attempt can be re-run")
        self.reruns.append([job["name"] for job in chosen])
        run.rerun(keep=[job for job in latest if job not in chosen])
        run.body |= {"status": "queued", "conclusion": None}
        return Reply(201, {})

    @route("POST", "~/actions/jobs/{job_id}/rerun", "actions:write")
    def _rerun_job(self, request, job_id):
        (run,) = (run for run in self.history.runs if any(job["id"] == int(job_id) for job in run.jobs))
        return self._start_rerun(run, lambda job: job["id"] == int(job_id))

    @route("POST", "~/actions/runs/{run_id}/rerun-failed-jobs", "actions:write")
    def _rerun_failed_jobs(self, request, run_id):
        return self._start_rerun(self._listed_run(run_id), lambda job: job["conclusion"] in ("failure", "cancelled"))

    @route("GET", "/user", "metadata:read")
    def _get_user(self, request):
        if request.token is not self.tokens[TOKEN]:
            return refusal(403, "Resource not accessible by integration")
        return Reply(200, {"login": request.token.login})

    def add_comment(self, pull, login, body):
        self.comments.append((pull, {"id": next(self.ids), "user": {"login": login}, "body": body}))
        return self.comments[-1][1]

    @route("GET", "~/issues/{issue_number}/comments", "issues:read", "pull_requests:read")
    def _list_comments(self, request, issue_number):
        return self._page(request, [comment for pull, comment in self.comments if pull == int(issue_number)])

    @route("POST", "~/issues/{issue_number}/comments", "pull_requests:write")
    def _create_comment(self, request, issue_number):
        assert len(request.body["body"].encode()) <= 65_536
        return Reply(201, self.add_comment(int(issue_number), request.token.login, request.body["body"]))

    @route("PATCH", "~/issues/comments/{comment_id}", "pull_requests:write")
    def _update_comment(self, request, comment_id):
        (comment,) = (comment for _, comment in self.comments if comment["id"] == int(comment_id))
        assert comment["user"]["login"] == request.token.login, "somebody else's comment was edited"
        assert len(request.body["body"].encode()) <= 65_536
        comment["body"] = request.body["body"]
        return Reply(200, comment)


class Bench:
    """The records of a service with one scale set, whose follow-ups a test works off by hand."""

    def __init__(self, github, store, config):
        self.github, self.store = github, store
        self.settings = msgspec.convert(tomllib.loads(config), Settings)
        self.runners = Runners(store, self.settings)
        self.access = GitHubAccess(self.settings.github)
        self.loop = asyncio.new_event_loop()
        self.worker = None

    def work_off(self, later=0):
        """Try each follow-up once, so many seconds from now, and return how many are left."""
        count = "SELECT count(*) FROM follow_ups"
        for _ in range(self.store.database.execute(count).fetchone()[0]):
            self.loop.run_until_complete(self.worker.try_next(time.time() + later))
        self.store.database.execute("UPDATE follow_ups SET due_at = 0")
        return self.store.database.execute(count).fetchone()[0]


@contextmanager
def follow_up_bench(box, monkeypatch, options, login="app", tables=""):
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setenv("LAB_TOKEN", TOKEN)
    github = FollowUpGitHub(box)
    config = f'{tables}\n{github.table(login)}[scale_sets.gpu]\nurl = "{github.url}"\n{options}'
    with Store(box.store) as store:
        bench = Bench(github, store, config)
        try:
            yield bench
        finally:
            bench.loop.run_until_complete(bench.access.client.close())
            bench.loop.close()
            github.close()
