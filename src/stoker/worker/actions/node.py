"""Chooses the Node that runs a job's JavaScript actions. As on GitHub, what steps put on PATH does not affect it."""

import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from stoker.errors import MachineError, StokerError
from stoker.gpu.inventory import cpu_architecture
from stoker.protocol import job_api
from stoker.worker.steps.running_step import RunningStep

# A version manager's `node` is only a shim, and would not work in the job's private home.
_PROBE_ARGS = ("-p", "process.versions.node + ' ' + process.execPath")
_IS_MUSL = ("sh", "-c", "ls /lib/ld-musl-* && ! ls /lib*/ld-linux*")


class _Node(Struct, frozen=True, order=True):
    """A Node program that is known to start."""

    major: int
    path: str


def _parse_probe(output: str) -> _Node | None:
    match = re.search(r"^(\d+)\.\S+ (/.*)$", output, re.M)
    return _Node(int(match[1]), match[2]) if match else None


def _probe_on_host(program: str) -> _Node | None:
    try:
        return _parse_probe(
            os.fsdecode(subprocess.run([program, *_PROBE_ARGS], capture_output=True, check=False).stdout)
        )
    except OSError:
        return None


class _NodeChooser:
    """Looks for a Node in the tool cache, on the host and in the job's image, and downloads one if necessary."""

    def __init__(self, running: RunningStep) -> None:
        self.running = running
        self.executor = executor = running.executor
        self.folder = running.job.folders.tools / "node"
        self.build = cpu_architecture()
        if not executor.has_host_programs and not executor.capture(_IS_MUSL).returncode:
            self.build += "-musl"

    def probe(self, program: str | Path) -> _Node | None:
        """Try a Node program where the job's steps run. Return None if it does not start."""
        if self.executor.has_host_programs:
            return _probe_on_host(str(program))
        files = self.executor.files
        if isinstance(program, Path):
            files.provide(program, *program.parents[1].glob("lib/*.so*"))
        return _parse_probe(self.executor.capture([files.inside(program), *_PROBE_ARGS]).stdout)

    def cached(self, major: int) -> list[Path]:
        """Return the Node programs of one major version in the tool cache, the newest first."""
        versions = [marker.parent for marker in self.folder.glob(f"{major}.*/{self.build}.complete")]
        versions.sort(key=lambda version: [int(part) for part in re.findall(r"\d+", version.name)], reverse=True)
        return [version / self.build / "bin/node" for version in versions]

    def copy_to_tool_cache(self, node: _Node) -> Path:
        """Copy the host's Node into the tool cache, which containers mount. Return the copy."""
        status = os.stat(node.path)
        copy = self.folder.with_name("host-node") / f"{status.st_size}-{status.st_mtime_ns}/node"
        if not copy.exists():
            copy.parent.mkdir(parents=True, exist_ok=True)
            os.rename(shutil.copy(node.path, copy.with_name(f".{os.getpid()}")), copy)
        return copy

    def installed(self, major: int) -> Iterator[_Node | None]:
        """Try each Node that needs no download."""
        yield from map(self.probe, self.cached(major))
        if not self.executor.has_host_programs and (host_node := _probe_on_host("node")):
            yield self.probe(self.copy_to_tool_cache(host_node))
        yield self.probe("node")

    def fetch(self, major: int) -> _Node | str:
        """Download a Node. Return it, or the reason why there is none."""
        if not (mirror := self.running.job.spec.actions.node_mirror):
            return "'node_mirror' is empty"
        from stoker.worker.actions.node_download import install
        from stoker.worker.files.downloads import UnavailableError

        try:
            program = install(mirror, major, self.build, self.folder, self.running.check)
        except UnavailableError as error:
            return error.message
        except StokerError as error:
            raise MachineError(error.message, error.hint) from None
        if node := self.probe(program):
            self.running.log.say(f"Fetched Node {major} into {program.parents[1]}")
        return node or f"{program} does not start there, which usually means a C library older than glibc 2.28"

    def fetch_from_engine(self) -> _Node | None:
        """The engine's Node brings its own C library, so it starts in any image."""
        from stoker.worker.files.archives import untar

        api = self.running.api
        if not (blob := api.call(job_api.GetNode(os.uname().machine), job_api.Blob)).size:
            return None
        folder = self.folder.with_name("engine-node") / str(blob.size)
        if not folder.exists():
            folder.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=folder.parent) as scratch, open(f"{scratch}/tar", "w+b") as archive:
                api.download(blob, archive)
                archive.seek(0)
                untar(archive, draft := Path(scratch, "node"), self.running.check)
                with suppress(OSError):  # another job was first
                    draft.rename(folder)
        return self.probe(folder / "run")

    def choose(self, major: int) -> str:
        others = []
        for node in filter(None, self.installed(major)):
            if node.major == major:
                return node.path
            others.append(node)
        if isinstance(fetched := self.fetch(major), _Node):
            return fetched.path
        if self.running.job.spec.options.in_pod and (sent := self.fetch_from_engine()):
            if sent.major == major:
                return sent.path
            others.append(sent)
        others += filter(None, map(self.probe, self.cached(20 if major == 24 else 24)[:1]))
        place = "on this machine" if self.executor.has_host_programs else "in the job's image"
        hint = f"install Node {major} {place}, or set 'node_mirror' under [actions] in stoker.toml"
        if not others:
            raise MachineError(f"the action needs Node {major}, and no Node runs {place}: {fetched}", hint)
        other = max(others)
        self.running.log.annotate("warning", f"Node {other.major} stands in for Node {major}: {fetched}; {hint}")
        return other.path


def node_for(running: RunningStep, major: int) -> str:
    """Return the path of the Node for a major version, as the job's steps see it."""
    tools = running.job.action_tools
    with tools.lock:
        if major not in tools.nodes:
            tools.nodes[major] = _NodeChooser(running).choose(major)
        return tools.nodes[major]
