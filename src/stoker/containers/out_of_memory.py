"""Asks an engine what it knows of out-of-memory kills in a job's containers."""

import re
import time
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from stoker.containers.engine import PING_TIMEOUT, ContainerEngine
from stoker.containers.job_scope import ContainerScope
from stoker.processes import reaping

_EVENT_DELAY = 0.3
"""Docker hears of a kill a moment after the process has ended."""
_KILLED = 137
_ROW = re.compile(r"^(\w+) (\S+) (\{.*\})$", re.M)


class ContainerState(NamedTuple):
    id: str
    name: str
    """As the job knows it."""
    cgroup: Path | None
    """Its memory cgroup, if it is running and that can be found from here."""
    was_killed: bool
    """Whether the engine has noted an out-of-memory kill in it."""


def _jobs_name(name: str, scope: ContainerScope) -> str:
    return name.removeprefix("/").replace(scope.suffix, "")


def _find_cgroup(id: str, state: dict[str, Any]) -> Path | None:
    """Podman names the cgroup. Docker names only a process, which in a sandbox is another process, or none."""
    if path := state.get("CgroupPath"):
        folders = (Path(f"{hierarchy}/{path}") for hierarchy in ("/sys/fs/cgroup/memory", "/sys/fs/cgroup"))
        return next(filter(Path.is_dir, folders), None)
    cgroup = reaping.find_cgroup("memory", state["Pid"]) if state.get("Pid") else None
    return cgroup if id in str(cgroup) else None


def list_containers(engine: ContainerEngine, scope: ContainerScope) -> list[ContainerState]:
    """Return those of the job's containers that still exist."""
    ids = engine.list_words("ps", "--all", "--quiet", "--filter", f"label={scope.label}", timeout=PING_TIMEOUT)
    if not ids:
        return []
    fields = "{{.Id}} {{.Name}} {{json .State}}"
    listing = engine.run("container", "inspect", "--format", fields, *ids, timeout=PING_TIMEOUT).stdout
    containers = []
    for id, name, encoded in _ROW.findall(listing):
        state = msgspec.json.decode(encoded)
        was_killed = bool(state.get("OOMKilled"))
        containers.append(ContainerState(id, _jobs_name(name, scope), _find_cgroup(id, state), was_killed))
    return containers


def _events(engine: ContainerEngine, scope: ContainerScope, kind: str, *period: str) -> list[dict[str, Any]]:
    filters = ("--filter", f"label={scope.label}", "--filter", f"event={kind}")
    listing = engine.run("events", *period, *filters, "--format", "{{json .}}", timeout=PING_TIMEOUT).stdout
    return [msgspec.json.decode(line) for line in listing.splitlines() if line.startswith("{")]


def reported_kills(engine: ContainerEngine, scope: ContainerScope, since: float) -> dict[str, str]:
    """Return the names, by id, of the containers in which Docker has seen a kill since that time of day.

    This includes those that it has removed.
    """
    if engine.kind != "docker":
        return {}
    events = _events(engine, scope, "oom", f"--since={since:.3f}", f"--until={time.time() + _EVENT_DELAY:.3f}")
    return {event["Actor"]["ID"]: _jobs_name(event["Actor"]["Attributes"]["name"], scope) for event in events}


def ended_by_sigkill(engine: ContainerEngine, scope: ContainerScope, since: float) -> dict[str, str]:
    """Return the names, by id, of the containers that Podman saw end as if by a SIGKILL that it did not send.

    Podman keeps no cause for the end of a container that it has removed.
    """
    if engine.kind != "podman":
        return {}
    period = (f"--since={since:.3f}", "--stream=false")
    asked = {event["ID"] for event in _events(engine, scope, "kill", *period)}
    deaths = (event for event in _events(engine, scope, "died", *period) if event["ID"] not in asked)
    return {
        event["ID"]: _jobs_name(event["Name"], scope) for event in deaths if event.get("ContainerExitCode") == _KILLED
    }
