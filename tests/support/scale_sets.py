"""A stand-in for GitHub that gives jobs to scale sets, and to the runners that they register.

    with closed_github(box) as github:  # the test, and all that it starts in the block, has only loopback
        runner = github.light_runner()  # or leave out `runner`, and the same is downloaded
        config = f'[runners.gpu]\\ngpus = 1\\n[scale_sets.gpu]\\nurl = "{github.url}"\\nrunner = "{runner}"'
        with github.served(config) as server:
            job = github.queue("gpu", workflow("echo hello"))
            github.wait(job)
            assert (job.result, job.times_run) == ("succeeded", 1) and "hello" in job.log
            assert not github.runners

`Scheduler` (scale_sets_scheduler.py) has what a test can do and see, and the faults. `requests` is the timeline, and
`asked` and `fault` work on every request. A further REST call is a function with `@route` (github_api.py), in any file.

| Machines | How they reach the stand-in |
|---|---|
| This one, SSH hosts | Start them inside the block |
| Slurm's nodes | Enter the block after `slurm_pool`, whose network is closed already |
| Pods | `closed_github(box, cluster=kubernetes)` |
| Another namespace, a job's private network | `github.listen(address)`, called in the namespace that has the address |
"""

import hashlib
import io
import json
import os
import re
import sys
import tarfile
import time
import uuid
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from support import kubernetes, scale_sets_broker, scale_sets_service
from support.github import TOKEN, Reply, serve
from support.github_api import GRANTED, Api, route
from support.github_history import stamp
from support.networks import loopback_only
from support.openapi import require_description
from support.real_runner import QUICK_START
from support.scale_sets_scheduler import Scheduler
from support.server import NAME, Server

VERSION = "2.330.0"
_ORGANISATION, _REPOSITORY = "organization_self_hosted_runners", "administration"
_OPEN_NETWORK = os.readlink("/proc/thread-self/ns/net")


def workflow(*scripts, job="test"):
    """Return a workflow whose one job has a step for each script. A dictionary is a whole step."""
    steps = [script if isinstance(script, dict) else {"run": script} for script in scripts]
    return json.dumps({"name": "CI", "on": "push", "jobs": {job: {"runs-on": "gpu", "steps": steps}}})


def _light_runner_script(version):
    """Pods and sandboxes see the system's Python, but perhaps not the one that runs the tests."""
    python = "/usr/bin/python3" if os.path.exists("/usr/bin/python3") else os.path.realpath(sys.executable)
    source = Path(__file__).with_name("scale_sets_light_runner.py").read_text()
    return f"#!{python} -IS\n{source.replace('@VERSION@', version)}".encode()


@dataclass
class Release:
    """The release of the runner that GitHub lists. A test may spoil its fields."""

    version: str
    tarball: bytes
    sha256: str | None


class ScaleSetGitHub(Scheduler, Api):
    """The organisation that owns `name`, with any repository of that owner."""

    def __init__(self, box, name=NAME):
        require_description()
        Api.__init__(self, box, name)
        Scheduler.__init__(self)
        more = dict.fromkeys((_ORGANISATION, _REPOSITORY, "actions"), "write")
        self.granted = GRANTED | more
        self.tokens[TOKEN].permissions |= more
        self.url = f"{self.host}/{self.owner}"
        self.repository_url = f"{self.host}/{name}"
        self.runner_host = self.host
        """Where runners and downloads are told to go."""
        self._more_servers = []
        self.publish(VERSION)
        box.env |= QUICK_START | {"no_proxy": "*", "NO_PROXY": "*", "LAB_TOKEN": TOKEN}

    def close(self):
        with self.changing():
            self.is_closed = True
        for server in self._more_servers:
            server.shutdown()
            server.server_close()
        super().close()

    def listen(self, address):
        """Listen on an address of this thread's network too, and send runners there from now on."""
        self._more_servers.append(server := serve(self._answer, self.problems, address=address))
        self.runner_host = f"http://{address}:{server.server_port}"

    def served(self, config, login="app", server=""):
        """Return the service, for a `with` block. `config` has its tables besides [server] and [github]."""
        service = Server(self.box)
        service.file.write_text(f'[server]\nlisten = "127.0.0.1:{service.port}"\n{server}\n{self.table(login)}{config}')
        return service

    def light_runner(self, version=VERSION):
        """Return a folder with a runner that costs a hundredth of the real one (scale_sets_light_runner.py)."""
        folder = self.box.top / f"light-runner-{version}"
        self.box.write("bin/Runner.Listener", _light_runner_script(version), folder).chmod(0o755)
        (folder / "externals").mkdir(exist_ok=True)
        return folder

    def publish(self, version):
        """Make the light runner of that version the one that is listed for download."""
        script, packed = _light_runner_script(version), io.BytesIO()
        with tarfile.open(fileobj=packed, mode="w:gz") as archive:
            for name in ("./bin", "./externals"):
                folder = tarfile.TarInfo(name)
                folder.type, folder.mode = tarfile.DIRTYPE, 0o755
                archive.addfile(folder)
            member = tarfile.TarInfo("./bin/Runner.Listener")
            member.size, member.mode = len(script), 0o755
            archive.addfile(member, io.BytesIO(script))
        self.release = Release(version, packed.getvalue(), hashlib.sha256(packed.getvalue()).hexdigest())

    def has_repository(self, name):
        return name.lower().startswith(f"{self.owner.lower()}/")

    def _answer(self, request):
        if request.path.startswith("/runner/"):
            handle = scale_sets_broker.answer
        elif request.path.endswith("/runnerresolve/actions"):
            handle = scale_sets_broker.resolve_actions
        elif request.path.startswith("/releases/"):
            handle = ScaleSetGitHub._download
        elif re.match(r"/(service|queue)/|/api/v3/actions/runner-registration$", request.path):
            handle = scale_sets_service.answer
        else:
            return super()._answer(request)
        request.path = request.path.removeprefix("/api/v3")
        self.requests.append(request)
        reply = self._with_faults(request, lambda: handle(self, request))
        request.status = reply.status
        return reply

    def _download(self, request):
        assert "Authorization" not in request.headers, "a token was sent with a download"
        return Reply(200, self.release.tarball) if f"/v{self.release.version}/" in request.path else Reply(404, b"")

    @route("POST", "/orgs/{org}/actions/runners/registration-token", f"{_ORGANISATION}:write")
    @route("POST", "~/actions/runners/registration-token", f"{_REPOSITORY}:write")
    def _create_registration_token(self, request):
        token = uuid.uuid4().hex.upper()
        self.registration_tokens[token] = _target(request)
        return Reply(201, {"token": token, "expires_at": stamp(time.time() + 3600)})

    @route("GET", "/orgs/{org}/actions/runners", f"{_ORGANISATION}:read")
    @route("GET", "~/actions/runners", f"{_REPOSITORY}:read")
    def _list_runners(self, request):
        listed = [
            {"id": runner.id, "name": runner.name, "os": "Linux", "status": runner.status, "busy": runner.is_busy}
            for runner in self.runners.values()
            if runner.scale_set.target == _target(request)
        ]
        return self._page(request, listed, "runners")

    @route("GET", "/orgs/{org}/actions/runners/downloads", f"{_ORGANISATION}:read")
    @route("GET", "~/actions/runners/downloads", f"{_REPOSITORY}:read")
    def _list_downloads(self, request):
        builds, version = [], self.release.version
        checksum = {"sha256_checksum": self.release.sha256} if self.release.sha256 else {}
        for system, cpu in (("osx", "x64"), ("linux", "x64"), ("linux", "arm64"), ("win", "x64")):
            name = f"actions-runner-{system}-{cpu}-{version}.{'zip' if system == 'win' else 'tar.gz'}"
            url = f"{self.runner_host}/releases/v{version}/{name}"
            builds.append({"os": system, "architecture": cpu, "download_url": url, "filename": name} | checksum)
        return Reply(200, builds)


def _target(request):
    """Return the organisation or the repository that a REST call is about."""
    return re.fullmatch(r"/(?:orgs|repos)/(.+)/actions/runners.*", request.path)[1].lower()


@contextmanager
def closed_github(box, name=NAME, cluster=None):
    """Run the block, and the stand-in, in a network with no way out. A test that is in one already stays there."""
    with ExitStack() as stack:
        if os.readlink("/proc/thread-self/ns/net") == _OPEN_NETWORK:
            stack.enter_context(loopback_only())
        github = stack.enter_context(closing(ScaleSetGitHub(box, name)))
        if cluster:
            stack.enter_context(cluster.reached_from_here())
            with cluster.network():
                github.listen(kubernetes.NODES["east"])
        yield github
