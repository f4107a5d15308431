"""A made-up history on GitHub Actions, in the shapes that the REST API gives."""

import hashlib
import io
import itertools
import time
import zipfile
from datetime import UTC, datetime

DAY = 86_400
_REPOSITORY_LINKS = """archive assignees blobs branches collaborators comments commits compare contents contributors
    deployments downloads events forks git_commits git_refs git_tags hooks html issue_comment issue_events issues keys
    labels languages merges milestones notifications pulls releases stargazers statuses subscribers subscription tags
    teams trees"""
_USER_LINKS = "avatar events followers following gists html organizations received_events repos starred subscriptions"


def stamp(seconds):
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def seconds(text):
    return datetime.fromisoformat(text).timestamp()


def zipped(files):
    with zipfile.ZipFile(data := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return data.getvalue()


def junit(**outcomes):
    """Return a JUnit report with one test for each keyword, whose value annotations whether it passed."""
    failure = '<failure message="wrong sum"/>'
    cases = (f'<testcase name="{name}" time="0.1">{"" if ok else failure}</testcase>' for name, ok in outcomes.items())
    return f'<testsuite name="unit" tests="{len(outcomes)}">{"".join(cases)}</testsuite>'


def _links(base, names):
    return {"url": base} | {f"{name}_url": f"{base}/{name}" for name in names.split()}


def _repository(api, full_name):
    login, name = full_name.split("/")
    owner = {"login": login, "id": 1, "node_id": "U_1", "gravatar_id": "", "type": "Organization", "site_admin": False}
    about = {"id": 7, "node_id": "R_7", "name": name, "full_name": full_name, "private": False, "fork": False}
    owner |= _links(f"{api}/users/{login}", _USER_LINKS)
    return about | {"description": None, "owner": owner} | _links(f"{api}/repos/{full_name}", _REPOSITORY_LINKS)


class Run:
    """A workflow run, to which tests add jobs and artifacts. Times are given in seconds after the attempt's start."""

    def __init__(self, history, created, commit, workflow, branch, head, status, conclusion):
        self._ids, self._base = history.ids, f"{history.api}/repos/{history.name}"
        self.id, self.created, self.start = next(self._ids), created, created
        self.jobs, self.artifacts, self.annotations, self.contents = [], [], {}, {}
        self.sha = hashlib.sha1(str(commit or self.id).encode()).hexdigest()
        url = f"{self._base}/actions/runs/{self.id}"
        self.body = _links(url, "html jobs logs check_suite cancel rerun artifacts workflow") | {
            "id": self.id,
            "node_id": f"WFR_{self.id}",
            "name": "CI",
            "display_title": "A change",
            "path": f".github/workflows/{workflow}",
            "workflow_id": 3,
            "run_number": len(history.runs) + 1,
            "run_attempt": 1,
            "event": "pull_request" if head else "push",
            "status": status,
            "conclusion": conclusion if status == "completed" else None,
            "head_branch": branch,
            "head_sha": self.sha,
            "head_commit": {
                "id": self.sha,
                "tree_id": self.sha,
                "message": "A change",
                "timestamp": stamp(created - 60),
                "author": None,
                "committer": None,
            },
            "pull_requests": [],
            "created_at": stamp(created),
            "updated_at": stamp(created),
            "repository": _repository(history.api, history.name),
            "head_repository": _repository(history.api, head or history.name),
        }

    def _identity(self):
        number = next(self._ids)
        url = f"{self._base}/actions/jobs/{number}"
        links = {"url": url, "html_url": f"{url}/page", "check_run_url": f"{self._base}/check-runs/{number}"}
        attempt = {"run_attempt": self.body["run_attempt"], "created_at": stamp(self.start)}
        return {"id": number, "node_id": f"CR_{number}"} | links | attempt

    def job(self, name="test", runner="gpu-1", conclusion="success", labels=("self-hosted", "gfx1201"), start=0,
            end=300, last_step="Upload results", annotations=()):  # fmt: skip
        """Add a job, whose last step takes its last 10 seconds."""
        start, end, hosted = self.start + start, self.start + end, (runner or "").startswith("GitHub Actions")
        steps = [("Run the tests", conclusion, start, end - 10), (last_step, "success", end - 10, end)]
        job = self._identity() | {
            "run_id": self.id,
            "run_url": self.body["url"],
            "workflow_name": "CI",
            "head_branch": self.body["head_branch"],
            "head_sha": self.sha,
            "name": name,
            "status": "completed" if conclusion else "in_progress",
            "conclusion": conclusion,
            "started_at": stamp(start),
            "completed_at": stamp(end) if conclusion else None,
            "labels": list(labels),
            "runner_id": 5 if runner else None,
            "runner_name": runner,
            "runner_group_id": int(not hosted) if runner else None,
            "runner_group_name": ("GitHub Actions" if hosted else "Default") if runner else None,
            "steps": [
                {"number": number, "name": title, "status": "completed", "conclusion": outcome}
                | {"started_at": stamp(began), "completed_at": stamp(ended)}
                for number, (title, outcome, began, ended) in enumerate(steps if runner and conclusion else [], 1)
            ],
        }
        place = {"path": ".github", "blob_href": self._base, "start_line": 1, "end_line": 1}
        blank = dict.fromkeys(("start_column", "end_column", "title", "raw_details"))
        self.annotations[job["id"]] = [
            place | blank | {"annotation_level": "failure", "message": text} for text in annotations
        ]
        self.jobs.append(job)
        return job

    def artifact(self, name, content, at=295, expired=False, size=None):
        """Add an artifact. `content` is bytes, or the files of a zip."""
        number, content = next(self._ids), zipped(content) if isinstance(content, dict) else content
        url = f"{self._base}/actions/artifacts/{number}"
        self.contents[number] = content
        self.artifacts.append(
            {"id": number, "node_id": f"A_{number}", "name": name, "url": url, "archive_download_url": f"{url}/zip"}
            | {"size_in_bytes": size or len(content), "expired": expired}
            | dict.fromkeys(("created_at", "updated_at"), stamp(self.start + at))
            | {"expires_at": stamp(self.start + 90 * DAY)}
        )
        return self.artifacts[-1]

    def rerun(self, keep=()):
        """Start the next attempt. As on GitHub, the kept jobs are listed again, with new ids and their old times."""
        self.start += 1000
        self.body["run_attempt"] += 1
        kept = [job | self._identity() for job in keep]
        self.jobs += kept
        return kept

    def finish(self):
        self.body |= {"status": "completed", "conclusion": "success"}


class History:
    """The runs of one repository."""

    def __init__(self, api, name):
        self.api, self.name, self.runs = api, name, []
        self.ids = itertools.count(20_000_000_001)
        self.now = int(time.time())

    def run(self, days_ago=1, commit=None, workflow="ci.yml", branch="main", head=None, status="completed",
            conclusion="success"):  # fmt: skip
        self.runs.append(
            Run(self, round(self.now - days_ago * DAY), commit, workflow, branch, head, status, conclusion)
        )
        return self.runs[-1]
