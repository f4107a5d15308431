"""Chooses the Node that runs a job's JavaScript actions. As on GitHub, what steps put on PATH has no say."""

import os
import re
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

from msgspec import Struct

from stoker.errors import MachineError, StokerError
from stoker.gpu.inventory import cpu
from stoker.worker.steps.running_step import RunningStep

# A version manager's `node` is only a shim, and would not work in the job's private home.
_ASK = ("-p", "process.versions.node + ' ' + process.execPath")
_IS_MUSL = ("sh", "-c", "ls /lib/ld-musl-* && ! ls /lib*/ld-linux*")


class _Node(Struct, frozen=True, order=True):
    major: int
    path: str


def _from_answer(answer: str) -> _Node | None:
    match = re.search(r"^(\d+)\.\S+ (/.*)$", answer, re.M)
    return _Node(int(match[1]), match[2]) if match else None


def _on_host(program: str) -> _Node | None:
    try:
        return _from_answer(os.fsdecode(subprocess.run([program, *_ASK], capture_output=True, check=False).stdout))
    except OSError:
        return None


class _Chooser:
    def __init__(self, running: RunningStep) -> None:
        self.running = running
        self.executor = executor = running.executor
        self.folder = running.job.folders.tools / "node"
        self.build = cpu()
        if not executor.has_host_programs and not executor.capture(_IS_MUSL).returncode:
            self.build += "-musl"

    def started(self, program: str | Path) -> _Node | None:
        """Try a Node program where the job's steps run. Return None if it does not start."""
        if self.executor.has_host_programs:
            return _on_host(str(program))
        files = self.executor.files
        if isinstance(program, Path):
            files.provide(program, *program.parents[1].glob("lib/*.so*"))
        return _from_answer(self.executor.capture([files.inside(program), *_ASK]).stdout)

    def cached(self, major: int) -> list[Path]:
        """Newest first."""
        versions = [mark.parent for mark in self.folder.glob(f"{major}.*/{self.build}.complete")]
        versions.sort(key=lambda version: [int(part) for part in re.findall(r"\d+", version.name)], reverse=True)
        return [version / self.build / "bin/node" for version in versions]

    def lent(self, node: _Node) -> Path:
        """A copy of the host's program in the tool cache, which containers mount."""
        status = os.stat(node.path)
        copy = self.folder.with_name("host-node") / f"{status.st_size}-{status.st_mtime_ns}/node"
        if not copy.exists():
            copy.parent.mkdir(parents=True, exist_ok=True)
            os.rename(shutil.copy(node.path, copy.with_name(f".{os.getpid()}")), copy)
        return copy

    def at_hand(self, major: int) -> Iterator[_Node | None]:
        yield from map(self.started, self.cached(major))
        if not self.executor.has_host_programs and (hosts := _on_host("node")):
            yield self.started(self.lent(hosts))
        yield self.started("node")

    def fetch(self, major: int) -> _Node | str:
        """The Node, or why there is none."""
        if not (mirror := self.running.job.spec.actions.node_mirror):
            return "'node_mirror' is empty"
        from stoker.worker.actions.node_download import UnavailableError, install

        try:
            program = install(mirror, major, self.build, self.folder, self.running.check)
        except UnavailableError as error:
            return error.message
        except StokerError as error:
            raise MachineError(error.message, error.hint) from None
        if node := self.started(program):
            self.running.log.say(f"Fetched Node {major} into {program.parents[1]}")
        return node or f"{program} does not start there, which usually means a C library older than glibc 2.28"

    def choose(self, major: int) -> str:
        others = []
        for node in filter(None, self.at_hand(major)):
            if node.major == major:
                return node.path
            others.append(node)
        if isinstance(fetched := self.fetch(major), _Node):
            return fetched.path
        others += filter(None, map(self.started, self.cached(20 if major == 24 else 24)[:1]))
        place = "on this machine" if self.executor.has_host_programs else "in the job's image"
        hint = f"install Node {major} {place}, or set 'node_mirror' under [actions] in stoker.toml"
        if not others:
            raise MachineError(f"the action needs Node {major}, and no Node runs {place}: {fetched}", hint)
        other = max(others)
        self.running.log.annotate("warning", f"Node {other.major} stands in for Node {major}: {fetched}; {hint}")
        return other.path


def node_for(running: RunningStep, major: int) -> str:
    """Its path where the job's steps run."""
    tools = running.job.action_tools
    with tools.lock:
        if major not in tools.nodes:
            tools.nodes[major] = _Chooser(running).choose(major)
        return tools.nodes[major]
