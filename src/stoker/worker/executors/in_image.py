"""Prepares a job whose pool has started the worker in the job's image, with any services beside it."""

import re
import socket
import threading
from functools import partial

from stoker.expressions.values import Value
from stoker.sandbox import relay
from stoker.worker.job_containers import definitions
from stoker.worker.state import JobState

_PORT = re.compile(r"(?:(?:.*:)?(?P<outer>\d*):)?(?P<inner>\d+)(?:/(?P<protocol>\w+))?")
_LOOPBACK = "127.0.0.1"


def _pass_on(port: int, connection: socket.socket) -> None:
    with socket.create_connection((_LOOPBACK, port)) as service:
        relay.join(connection, service)


def _publish(job: JobState, service: str, mapping: str) -> dict[str, Value]:
    """Make a service's port reachable under the number that the workflow gives it. Return it as `job.services` does."""
    if not (port := _PORT.fullmatch(mapping)):
        return {}
    inner, outer = port["inner"], port["outer"] or port["inner"]
    if int(outer) in (0, int(inner)) or port["protocol"] not in (None, "tcp"):
        return {inner: inner}
    try:
        listener = socket.create_server((_LOOPBACK, int(outer)))
    except (OSError, OverflowError) as error:
        job.log.annotate("warning", f"The service '{service}' is at port {inner}, and not at {outer}: {error}")
        return {inner: inner}
    threading.Thread(target=relay.serve, args=(listener, partial(_pass_on, int(inner))), daemon=True).start()
    return {inner: outer}


def _add_host_name(job: JobState, service: str) -> None:
    """Kubernetes has listed a service's name already, unless it is no valid host name, as with an underscore."""
    try:
        with open("/etc/hosts") as hosts:
            if service.lower() in hosts.read().split():
                return
        with open("/etc/hosts", "a") as hosts:
            hosts.write(f"\n{_LOOPBACK}\t{service}\n")
    except OSError:
        job.log.annotate("warning", f"The service '{service}' is only at localhost, since that is no valid host name")


def prepare_image(job: JobState) -> None:
    if definition := definitions.job_container_definition(job.spec.job.container, job.scope()):
        job.env.host |= definition.on_runner(job.env.host).variables()
    services: dict[str, Value] = {}
    for name, service in definitions.service_definitions(job.spec.job.services, job.scope()).items():
        _add_host_name(job, name)
        ports = {inner: outer for mapping in service.ports for inner, outer in _publish(job, name, mapping).items()}
        services[name] = {"id": "", "network": "", "ports": ports}
    if services:
        job.contexts.job["services"] = services
