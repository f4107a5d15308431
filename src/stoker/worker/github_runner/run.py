"""Runs one of GitHub's runners from its registration to the end of its job, inside the worker process."""

import base64
import json
import time
from contextlib import suppress
from pathlib import Path

import msgspec

from stoker.errors import MachineError, StokerError, describe_bug
from stoker.masking.masker import Masker
from stoker.protocol import job_api
from stoker.protocol.events import Finished
from stoker.protocol.spec import GitHubRunnerSpec
from stoker.worker.cancellation import Interrupted
from stoker.worker.connection import EngineConnection
from stoker.worker.github_runner.hooks import Hooks
from stoker.worker.github_runner.session import RunnerSession
from stoker.worker.github_runner.state import RunnerState
from stoker.worker.state import JobResources

REGISTRATION_SECONDS = 60.0
"""How long the GPUs are held for a runner that the service has not registered."""
_SHORTEST_KEY_PART = 100


def _register(runner: RunnerState) -> str:
    """Return the runner's just-in-time configuration, or an empty string if no runner is wanted any more."""
    deadline = time.monotonic() + REGISTRATION_SECONDS

    def check() -> None:
        runner.check()
        if time.monotonic() > deadline:
            raise Interrupted

    return msgspec.msgpack.decode(runner.connection.send_request(job_api.RegisterRunner()).wait(check), type=str)


def _mask(masker: Masker, configuration: str) -> None:
    """Mask the configuration, and the private key in it as the runner's files hold it."""
    masker.add(configuration)
    with suppress(ValueError, TypeError, LookupError, AttributeError):
        key = json.loads(base64.b64decode(configuration))[".credentials_rsaparams"]
        masker.add(key)
        for part in json.loads(base64.b64decode(key)).values():
            if len(part) >= _SHORTEST_KEY_PART:
                masker.add(part)


def _run(runner: RunnerState, source: Path) -> Finished:
    runner.set_up(source)
    hooks = Hooks(runner.folders.hooks)
    try:
        runner.check()
        configuration = _register(runner)
    except Interrupted:
        silence = f"the service did not register the runner within {REGISTRATION_SECONDS:g} seconds"
        return runner.cancelled() if runner.cancellation.requested() else Finished("cancelled", reason=silence)
    if not configuration:
        return Finished("cancelled")
    _mask(runner.connection.masker, configuration)
    return RunnerSession(runner, hooks).run(configuration)


def run_github_runner(
    spec: GitHubRunnerSpec, connection: EngineConnection, resources: JobResources, source: Path
) -> None:
    """Run the runner whose files are in `source`, and report what becomes of it to the engine."""
    runner = RunnerState(spec, connection, resources)
    if resources.sandbox is None:
        runner.cancellation.request_on_signals()
    connection.start(runner.cancellation.request, runner.cancellation.is_responsive)
    try:
        finished = _run(runner, source)
    except (StokerError, OSError) as error:
        is_machines = isinstance(error, MachineError | OSError)
        finished = Finished("failure", reason=connection.masker.text(str(error)), machine_fault=is_machines)
    except Exception as error:
        finished = Finished("failure", reason=connection.masker.text(describe_bug(error)), internal_error=True)
    connection.emit(finished)
