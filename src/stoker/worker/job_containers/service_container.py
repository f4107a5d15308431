"""The containers for a job's `services:`."""

import re
import time

from stoker.errors import StokerError
from stoker.expressions.values import Value
from stoker.worker.cancellation import Interrupted
from stoker.worker.job_containers.definitions import ContainerDefinition
from stoker.worker.job_containers.runtime import ContainerRuntime
from stoker.worker.output.step_log import StepLog

_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 1.0
_DEFAULT_INTERVAL = 30.0
_SHOWN_LINES = 1000


class ServiceContainer:
    """One service container, which is created and started by the constructor."""

    def __init__(self, runtime: ContainerRuntime, log: StepLog, name: str, definition: ContainerDefinition) -> None:
        self._runtime = runtime
        self.name = name
        self._description = f"the service '{name}'"
        options = [f"--name=service-{re.sub(r'[^A-Za-z0-9_.-]', '_', name)}"]
        if not definition.values("--network", "--net"):
            options += (f"--network={runtime.network}", f"--network-alias={name}")
        options += definition.engine_options()
        if definition.entrypoint:
            options.append(f"--entrypoint={definition.entrypoint}")
        self.id = runtime.create(
            log, self._description, options, definition.env, [definition.image, *definition.command]
        )
        runtime.start(self.id, self._description)

    def context(self) -> dict[str, Value]:
        """Return the service's entry in the `job.services` context."""
        published = self._runtime.inspect(self.id).get("NetworkSettings", {}).get("Ports") or {}
        ports = {port.partition("/")[0]: places[0]["HostPort"] for port, places in published.items() if places}
        return {"id": self.id, "network": self._runtime.network, "ports": ports}

    def show_log(self, log: StepLog) -> None:
        log.say(f"##[group]Log of {self._description}")
        args = ["logs", f"--tail={_SHOWN_LINES}", self.id]
        self._runtime.stream(self._runtime.engine, args, log, self._runtime.cancellation.forced)
        log.say("##[endgroup]")

    def await_health(self, log: StepLog) -> None:
        """Wait until the service is healthy.

        As on GitHub, a service with no health check is not waited for, and it is only a warning if it has exited.
        """
        runtime, pause, due = self._runtime, _FIRST_PAUSE, 0.0
        while True:
            found = runtime.inspect(self.id)
            state, check = found.get("State", {}), found.get("Config", {}).get("Healthcheck") or {}
            health = state.get("Health") or state.get("Healthcheck") or {}
            is_checked = (check.get("Test") or ["NONE"])[0] != "NONE"
            if not (state.get("Running") and is_checked) or health.get("Status") in ("healthy", "unhealthy"):
                break
            if runtime.cancellation.requested():
                raise Interrupted
            if pause == _FIRST_PAUSE:
                log.say(f"Waiting for {self._description} to be healthy")
            if runtime.engine.kind == "podman" and time.monotonic() >= due:  # without systemd, nothing else runs it
                runtime.engine.run("healthcheck", "run", self.id)
                due = time.monotonic() + ((check.get("Interval") or 0) / 1e9 or _DEFAULT_INTERVAL)
            time.sleep(pause)
            pause = min(1.5 * pause, _LONGEST_PAUSE)
        if not state.get("Running"):
            ended = f"{self._description} has ended with exit code {state.get('ExitCode', 'unknown')}"
            if is_checked:
                raise StokerError(ended, "see its log")
            log.annotate("warning", ended[0].upper() + ended[1:])
        elif is_checked and health["Status"] == "unhealthy":
            output = " ".join((health.get("Log") or [{}])[-1].get("Output", "").split())[:500]
            detail = f": {output}" if output else ""
            raise StokerError(f"{self._description} is unhealthy{detail}", "see its log")
