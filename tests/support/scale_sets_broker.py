"""The side of the stand-in for GitHub that runners talk to: the broker, and the run and results services.

Each runner has an address of its own, which tells the stand-in whose request it is.
"""

import base64
import io
import json
import tarfile
import time
import uuid

from support.github import Reply
from support.github_api import private_key

_POLL_SECONDS = 30
_JSON = {"Content-Type": "application/json"}


def _base64(data):
    return base64.b64encode(data if isinstance(data, bytes) else json.dumps(data).encode()).decode()


def runner_config(runner, github_url, work_folder):
    """Return a runner's JIT config. All runners share one key, since making one is slow."""
    key = private_key().private_numbers()
    numbers = {"modulus": (key.public_numbers.n, 256), "exponent": (key.public_numbers.e, 3), "d": (key.d, 256)}
    numbers |= {"p": (key.p, 128), "q": (key.q, 128), "dp": (key.dmp1, 128), "dq": (key.dmq1, 128)}
    numbers["inverseQ"] = key.iqmp, 128
    settings = {"agentId": runner.id, "agentName": runner.name, "poolId": 1, "workFolder": work_folder}
    settings |= {"serverUrl": runner.url, "serverUrlV2": runner.url, "useV2Flow": True, "gitHubUrl": github_url}
    login = {"clientId": str(uuid.uuid4()), "authorizationUrl": f"{runner.url}token"}
    files = {
        ".runner": settings | {"ephemeral": True, "disableUpdate": runner.scale_set.updates_disabled},
        ".credentials": {"scheme": "OAuth", "data": login},
        ".credentials_rsaparams": {name: _base64(number.to_bytes(size)) for name, (number, size) in numbers.items()},
    }
    return _base64({name: _base64(content) for name, content in files.items()})


def _broker_error(status, kind, message):
    body = {"source": "actions-broker-listener", "errorKind": kind, "statusCode": status, "errorMessage": message}
    return Reply(status, body, _JSON)


def _version(text):
    return tuple(map(int, text.split(".")))


def _was_deregistered(runner):
    """A runner that GitHub has removed after its job may still say goodbye."""
    return runner.removed_by and not runner.job


def _poll(github, request, runner):
    runner.version = request.query["runnerVersion"]

    def message(kind, content):
        return Reply(200, {"messageId": next(github.ids), "messageType": kind, "body": json.dumps(content)}, _JSON)

    def find_reply():
        runner.seen_at = time.monotonic()
        if _was_deregistered(runner):
            return _broker_error(404, "RunnerNotFound", "The runner was not found.")
        if not runner.job and _version(runner.version) < _version(github.oldest_version):
            problem = f"Runner version v{runner.version} is deprecated and cannot receive messages."
            return _broker_error(403, "RunnerVersionTooOld", problem)
        if runner.job and runner.job.must_cancel:
            runner.job.must_cancel = False
            return message("JobCancellation", {"jobId": runner.job.uuid, "timeout": "00:05:00"})
        if job := github.offer_job(runner):
            return message("RunnerJobRequest", {"runner_request_id": job.uuid, "run_service_url": runner.url})
        return None

    return github.hold(request, find_reply, _POLL_SECONDS) or Reply(202)


def _acquire_job(github, request, runner):
    job = runner.job
    if not job or job.state != "offered" or json.loads(request.data)["jobMessageId"] != job.uuid:
        body = {"source": "actions-run-service", "statusCode": 404, "errorMessage": "The job was not found."}
        return Reply(404, body, _JSON)
    message = job.runner_message(github.runner_host)
    if "light" in request.query:
        message["light"] = job.light_message(github.runner_host)
    github.start(job)
    return Reply(200, message, _JSON)


def resolve_actions(github, request):
    """`uses: OWNER/NAME@REF` is the box's remote of that name, as it is now. This address names only the job."""
    (runner,) = (job.runner for job in github.jobs if f"/jobs/{job.uuid}/" in request.path)
    resolved = {}
    for action in json.loads(request.data)["actions"]:
        name, version = action["action"], action["version"]
        about = {"name": name, "resolved_name": name, "version": version, "resolved_sha": "1" * 40}
        resolved[f"{name}@{version}"] = about | {"tar_url": f"{runner.url}action/{name}"}
    return Reply(200, {"actions": resolved}, _JSON)


def _pack(folder):
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w:gz") as archive:
        archive.add(folder, folder.name)
    return packed.getvalue()


def answer(github, request):
    _, _, number, *call = request.path.rstrip("/").split("/")
    with github.changing():
        runner, body = github.all_runners[int(number)], {"ok": True}
        runner.seen_at = time.monotonic()
        match call:
            case ["token"] if _was_deregistered(runner):
                return Reply(400, {"error": "invalid_client"}, _JSON)
            case ["token"]:
                body = {"access_token": uuid.uuid4().hex, "token_type": "JWT", "expires_in": 3000}
            case ["session"]:
                runner.connected_at = runner.connected_at or time.monotonic()
                body = {"sessionId": str(uuid.uuid4())}
            case ["message"]:
                return _poll(github, request, runner)
            case ["acquirejob"]:
                return _acquire_job(github, request, runner)
            case ["renewjob"]:
                body = {"lockedUntil": "2099-01-01T00:00:00Z"}
            case ["completejob"] if runner.is_busy:
                runner.job.report = json.loads(request.data)
                github.complete(runner.job, runner.job.report["conclusion"].lower())
            case ["action", owner, name]:
                body = _pack(github.box.top / "remotes" / owner / name)
            case [*_, name] if name.endswith("SignedBlobURL"):
                url = runner.url + ("log" if "JobLogs" in name else "ignored")
                body = {"logs_url": url, "summary_url": url, "soft_size_limit": 1 << 20}
                body["blob_storage_type"] = "BLOB_STORAGE_TYPE_UNSPECIFIED"
            case ["log"]:
                runner.job.raw_log += request.data
        return Reply(200, body, _JSON)
