"""A server that takes pull requests from forks, in the namespaces of a container engine."""

from concurrent.futures import ThreadPoolExecutor

import httpx
from support.engines import SMALL
from support.networks import enter
from support.server import Server

from stoker.server import control

FORK = "stranger/kernels"


class _EngineNetworkTransport(httpx.HTTPTransport):
    """Connects from inside the container engine's network namespace, which it enters on a separate thread."""

    def __init__(self, engine):
        super().__init__(verify=False)
        self._network = engine.network_namespace

    def _send(self, request):
        with open(self._network) as namespace:
            enter(namespace)
        return super().handle_request(request)

    def handle_request(self, request):
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(self._send, request).result()


def fork_server(box, image=SMALL, entry="", config="", **options):
    """Return a server whose `ubuntu-*` runner takes forks' jobs in `image`.

    `entry` holds extra keys for that runner.
    """
    engine = getattr(box, "engine", None)
    runners = f'[runners."ubuntu-*"]\ngpus = 0\nforks = true\nimage = "{image}"\n{entry}'
    config += f'\n[containers]\npull = "never"\nengine = "{engine.name if engine else "docker"}"'
    return server_beside_engine(box, config, runners=runners, **options)


def server_beside_engine(box, config, **options):
    """Return a server that the tests can reach, although it may run in a container engine's namespaces."""
    server = Server(box, config, **options)
    if engine := getattr(box, "engine", None):
        server.http.close()
        server.http = httpx.Client(
            base_url=server.url, transport=_EngineNetworkTransport(engine), trust_env=False, timeout=90
        )
    return server


def propose(server, files=None, **options):
    """Open a pull request from a fork, approve it, and return the ids of its runs."""
    payload = server.pull_payload(files or {"proposal": "x"}, fork=FORK, **options)
    runs = server.send("pull_request", payload)
    control.send_request(
        server.box.store, control.ApproveRequest("acme", runs[0], payload["pull_request"]["head"]["sha"])
    )
    return runs


def logs(server, run_id):
    """Return the whole log of each job of a run, by the job's name."""
    with server.store() as store:
        return {
            job.name: b"".join(
                part
                for step in {0, *(step.number for step in store.runs.steps(job.id))}
                for part in store.logs.read(job, step)
            ).decode()
            for job in store.runs.jobs(run_id)
        }


def finished(server, run_id, *failing):
    """Wait for a run, and return its jobs by name, each with its `log`. Exactly the `failing` jobs must have failed."""
    jobs, job_logs = server.wait(run_id)["jobs"], logs(server, run_id)
    for job in jobs:
        job["log"] = job_logs[job["name"]]
        assert job["conclusion"] == ("failure" if job["name"] in failing else "success"), (
            f"{job['reason']}\n{job['log']}"
        )
    return {job["name"]: job for job in jobs}


def printed_lines(job):
    """Return the lines that a job's steps printed after the marker `told`."""
    return [line.removeprefix("told ") for line in job["log"].splitlines() if line.startswith("told ")]
