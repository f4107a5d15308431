"""Which jobs a runner's machine admits, and what it reads from the runner's log of a job."""

import json

import msgspec
import pytest
from support.scale_sets_jobs import pull_request_event

from stoker.masking.masker import Masker
from stoker.protocol.events import StepFinished
from stoker.worker.environment import JobEnvironment
from stoker.worker.github_runner.folders import RunnerFolders
from stoker.worker.github_runner.job import tools_cached_by_job
from stoker.worker.github_runner.job_message import JobMessage
from stoker.worker.github_runner.steps import StepFollower
from stoker.worker.github_runner.trust import OfferedJob
from stoker.worker.output.step_log import StepLog
from stoker.worker.recording.recorder import JobRecorder
from stoker.worker.workspace import JobFolders

NAME, MAIN, MERGE = "acme/kernels", "refs/heads/main", "refs/pull/1/merge"
OWN, FORKS = pull_request_event(NAME), pull_request_event(NAME, "stranger/kernels")
DELETED = {"pull_request": {"head": {"repo": None}}}
MERGED = {"pull_request": FORKS["pull_request"] | {"merged": True}}
RULES = (False, "own-workflows", True)


def offered(event, ref, payload):
    variables = {"GITHUB_REPOSITORY": NAME, "GITHUB_EVENT_NAME": event, "GITHUB_REF": ref, "GITHUB_RUN_ID": "7"}
    return OfferedJob(variables, payload)


def context_data(value):
    is_object = isinstance(value, dict)
    return {"t": 2, "d": [{"k": key, "v": context_data(item)} for key, item in value.items()]} if is_object else value


def logged(message, secret):
    return JobMessage(f"[now INFO Worker] Job message:\n {json.dumps(message, indent=2).replace(secret, '***')}\n")


def run_from(repository):
    return {"workflow_run": {"head_repository": repository and {"full_name": repository}}}


@pytest.mark.parametrize(
    ("event", "ref", "payload", "origin", "least_rule"),
    [
        ("push", MAIN, {}, "served", False),
        ("push", "refs/tags/v1", {}, "served", False),
        ("push", MAIN, {"sender": {"login": "dependabot[bot]"}}, "fork", False),
        ("schedule", MAIN, {"schedule": "0 0 * * *"}, "served", False),
        ("pull_request", MERGE, OWN, "served", False),
        ("pull_request", MERGE, FORKS, "fork", True),
        ("pull_request", MERGE, DELETED, "fork", True),
        ("pull_request", MERGE, {}, "fork", True),
        ("pull_request_review_comment", MERGE, FORKS, "fork", True),
        ("pull_request_target", MAIN, OWN, "served", False),
        ("pull_request_target", MAIN, MERGED, "served", False),
        ("pull_request_target", MAIN, FORKS, "fork_event", "own-workflows"),
        ("pull_request_target", MAIN, DELETED, "fork_event", "own-workflows"),
        ("workflow_run", MAIN, run_from(NAME), "served", False),
        ("workflow_run", MAIN, run_from("stranger/kernels"), "fork_event", "own-workflows"),
        ("workflow_run", MAIN, run_from(None), "fork_event", "own-workflows"),
        ("workflow_run", MAIN, {}, "fork_event", "own-workflows"),
        ("dynamic", "refs/pull/1/head", {}, "fork", True),
        ("deployment", "", {}, "served", True),
    ],
)
def test_a_public_repository_runs_only_what_the_rule_allows(event, ref, payload, origin, least_rule):
    for about in ({}, {"repository": {"private": False}}, {"repository": {"private": "true"}}, {"repository": 1}):
        job = offered(event, ref, payload | about)
        assert [rule for rule in RULES if not job.refusal(rule)] == list(RULES[RULES.index(least_rule) :])
        assert job.describe(JobMessage("")).origin == origin
    private = offered(event, ref, payload | {"repository": {"private": True}})
    assert (private.refusal(False), private.describe(JobMessage("")).origin) == ("", origin)


def test_a_forks_main_is_not_taken_for_ours_whatever_the_event():
    pull = pull_request_event(NAME, "stranger/kernels", branch="main")
    run = {"workflow_run": {"head_branch": "main", "head_repository": {"full_name": "stranger/kernels"}}}
    for event, ref, payload in (
        ("pull_request", MERGE, pull),
        ("pull_request_target", MAIN, pull),
        ("workflow_run", MAIN, run),
    ):
        assert offered(event, ref, payload).describe(JobMessage("")).branch == "stranger:main"
    assert offered("pull_request_target", MAIN, OWN).describe(JobMessage("")).branch == "topic"


def test_a_pull_request_and_a_merge_group_name_their_base():
    group = {"merge_group": {"base_ref": MAIN, "base_sha": "1" * 40}}
    for job in (offered("pull_request", MERGE, OWN), offered("merge_group", "refs/heads/queue", group)):
        found = job.describe(JobMessage(""))
        assert (found.base_branch, found.base_sha) == ("main", "1" * 40)


def test_what_cannot_be_read_is_refused_under_any_rule():
    for job in (offered("push", MAIN, None), offered("push", MAIN, []), offered("", MAIN, {}), OfferedJob({}, {})):
        assert "cannot be read" in job.refusal(True)


@pytest.mark.parametrize("secret", ["unused", "{", "acme", "true", "false", "head", "full", "repo", "name", "v"])
def test_no_secret_gets_a_job_refused_before_its_hook(secret):
    def as_logged(event, private):
        github = {"repository": NAME, "event_name": "pull_request", "ref": MERGE, "run_id": "7"}
        github["event"] = event | {"repository": {"full_name": NAME, "private": private}}
        return OfferedJob.in_message(logged({"contextData": {"github": context_data(github)}}, secret))

    assert not as_logged(OWN, private=False).is_surely_a_forks
    assert not as_logged(FORKS, private=True).is_surely_a_forks
    if secret in ("unused", "{", "true"):
        assert as_logged(FORKS, private=False).is_surely_a_forks
        assert as_logged(DELETED, private=False).is_surely_a_forks


@pytest.mark.parametrize("secret", ["unused", "{", "}", "[", "]", '"', "map", "k"])
def test_the_message_is_read_as_far_as_secrets_leave_it(secret):
    script = {"type": 3, "expr": "format('sudo echo ''{0}''', matrix.size)"}
    message = {
        "jobDisplayName": "test (8)",
        "contextData": {"matrix": {"t": 2, "d": [{"k": "size", "v": 8.0}]}, "needs": {"t": 2, "d": []}},
        "steps": [{"inputs": {"type": 2, "map": [{"key": "script", "value": script}]}}, {"inputs": {"map": []}}],
    }
    job = logged(message, secret)
    found = job.text("jobDisplayName"), job.context("matrix"), [step.inputs for step in job.written_steps()]
    if secret == "unused":
        assert found == ("test (8)", {"size": 8}, [{"script": "sudo echo '{0}'"}, {}])
    assert json.loads(json.dumps(found)) == list(found)


def test_a_matrix_with_a_huge_number_can_be_sent():
    message = logged({"contextData": {"matrix": context_data({"seed": 1e20})}}, "unused")
    job = offered("push", MAIN, {}).describe(message)
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(job))["matrix"] == {"seed": 1e20}


@pytest.fixture
def folders(tmp_path):
    folders = RunnerFolders(JobFolders(tmp_path, NAME, tmp_path))
    folders.pages.mkdir(parents=True)
    return folders


def follow(folders):
    sent, recorder = [], JobRecorder(JobEnvironment(folders.bin, {}), NAME)
    follower = StepFollower(folders, StepLog(0, Masker(), sent.append), sent.append)
    follower.log_text()
    follower.begin(recorder, "test")
    return follower, sent, recorder


def test_the_commits_of_actions_are_recorded_however_they_are_downloaded(folders):
    (folders.logs / "Worker_1.log").write_text("[now INFO JobRunner] Job ID 7\n")
    (folders.pages / "job_one_1.log").write_text(
        "Download action repository 'acme/plain@main' (SHA:aa11)\n"
        "##[group]Download immutable action package 'acme/packed@v4'\n"
        "Version: 4.2.2\nDigest: sha256:00\nSource commit SHA: bb22\n"
    )
    _, _, recorder = follow(folders)
    assert recorder.commits["action"] == {"acme/plain": "aa11", "acme/packed": "bb22"}


def test_output_that_the_runner_writes_out_after_it_has_logged_the_steps_id_is_kept(folders):
    follower, sent, _ = follow(folders)
    with (folders.logs / "Worker_1.log").open("w") as log, (folders.pages / "job_one_1.log").open("w") as page:
        print('  "stepId": "one",', file=log, flush=True)
        follower.advance()
        print("the last words", file=page, flush=True)
        print("[now INFO StepsRunner] Update job result with current step result 'Failed'.", file=log, flush=True)
        follower.advance()
    _, output, end = sent
    assert (output.step, output.lines, end.conclusion) == (1, b"the last words\n", "failure")


@pytest.mark.parametrize(
    ("result", "conclusion", "blamed"), [("Failed", "failure", "Serve"), ("Canceled", "cancelled", "")]
)
def test_a_background_step_gets_its_own_result(folders, result, conclusion, blamed):
    follower, sent, _ = follow(folders)
    (folders.logs / "Worker_1.log").write_text(
        "[now INFO StepsRunner] Processing step: DisplayName='Serve'\n"
        "[now INFO BackgroundStepCoordinator] Background step 'server' waiting for slot.\n"
        "[now INFO StepsRunner] No need for updating job result with current step result ''.\n"
        "[now INFO StepsRunner] Processing step: DisplayName='Ask'\n"
        "[now INFO StepsRunner] Starting the step.\n"
        f"[now INFO BackgroundStepCoordinator] Background step 'server' completed with result: {result}\n"
        "[now INFO StepsRunner] No need for updating job result with current step result 'Succeeded'.\n"
    )
    follower.advance()
    ended = [(event.name, event.conclusion) for event in sent if isinstance(event, StepFinished)]
    assert (ended[1:], follower.first_failed) == ([("Serve", conclusion), ("Ask", "success")], blamed)


@pytest.mark.parametrize(
    ("steps", "tools"),
    [
        ({"actions/setup-python": {"python-version": "3.12"}, "astral-sh/setup-uv": {"enable-cache": False}}, []),
        ({"Actions/setup-python": {"cache": "pip"}, "astral-sh/setup-uv": {"enable-cache": True}}, ["pip", "uv"]),
        ({"actions/setup-python": {"cache": {"type": 3, "expr": "matrix.cache"}}}, ["pip"]),
        ({"": {"script": "pip cache dir"}}, []),
        ({"": {"script": "echo dir=$(pip cache dir)"}, "actions/cache": {}}, ["pip"]),
    ],
)
def test_a_job_that_saves_a_tools_cache_on_github_gets_no_warm_one(steps, tools):
    written = [
        {"reference": {"name": action}, "inputs": {"map": [{"key": key, "value": inputs[key]} for key in inputs]}}
        for action, inputs in steps.items()
    ]
    assert [tool.name for tool in tools_cached_by_job(logged({"steps": written}, "unused"))] == tools
