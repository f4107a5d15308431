"""A job that GitHub's runner has received: what it is given before its first step, and what is kept of it."""

import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

import msgspec
from msgspec.structs import replace

from stoker.containers.job_scope import ContainerScope
from stoker.installed.search import VARIABLES
from stoker.masking.inherited import find_credentials
from stoker.protocol import wire
from stoker.protocol.github_runner import GitHubJob
from stoker.worker import environment, sudo
from stoker.worker.cancellation import Interrupted
from stoker.worker.connection import PendingReply
from stoker.worker.executors.host import find_on_host
from stoker.worker.github_runner.hook_output import add_variables, gpu_variables_for, mask_command, workflow_command
from stoker.worker.github_runner.hooks import HookCall
from stoker.worker.github_runner.job_message import JobMessage
from stoker.worker.github_runner.state import RunnerState
from stoker.worker.recording.recorder import JobRecorder
from stoker.worker.recording.report import RecordedJob, send_environment
from stoker.worker.warm_caches import in_containers, job_caches
from stoker.worker.warm_caches.tools import CACHE_VARIABLES, RESTORES_CACHE, TOOLS, CachingTool
from stoker.workflow.sudo_usage import script_calls_sudo

_SAVES_NOTHING = ("", "false", "auto")
_ASSIGNMENT = re.compile(r"^(\w+)(?:=|<<.*\n)(.*)$", re.M)
"""Matches a variable in a file that GITHUB_ENV named, with the first line of its value."""


def _text_of(reply: PendingReply, check: Callable[[], None]) -> str:
    return msgspec.msgpack.decode(reply.wait(check), type=str)


def tools_cached_by_job(message: JobMessage) -> Iterator[CachingTool]:
    """Yield the tools whose cache the job may save on GitHub and restore. It must not do that with a shared one."""
    steps = list(message.written_steps())
    for action, inputs in steps:
        if rule := RESTORES_CACHE.get(action):
            name, _, tool = rule
            if inputs.get(name, "") not in _SAVES_NOTHING:  # which an expression may or may not come to
                yield tool
    if any(action == "actions/cache" for action, _ in steps):
        written = " ".join(text for _, inputs in steps for text in inputs.values())
        yield from (tool for tool in TOOLS if re.search(rf"\b{tool.name}3? cache dir|{tool.variable}", written))


class RunnerJob:
    def __init__(self, runner: RunnerState, job: GitHubJob, message: JobMessage) -> None:
        self.description = job
        self.message = message
        self.recorder = JobRecorder(runner.env, job.repository)
        self.started_ns = runner.folders.hooks.stat().st_ctime_ns
        """By the clock of the job's disk."""
        self._started_at = time.time()
        self._runner = runner
        runner.folders.set_repository(job.repository)

    def prepare(self, hook: HookCall) -> str:
        """Give an admitted job all that depends on its repository. Return what its first hook is to print."""
        runner, job, message = self._runner, self.description, self.message
        spec, folders = runner.spec, runner.folders
        if workspace := hook.variables.get("GITHUB_WORKSPACE"):
            folders.workspace = Path(workspace)
        (folders.work / "_actions").mkdir(parents=True, exist_ok=True)  # Podman mounts no folder that does not exist
        is_trusted, scope = job.origin == "served", None
        if is_trusted and not spec.options.in_pod:
            cache_mode = message.system_variable("actions_cache_mode")
            scope = spec.warm_caches.scope_for(job.repository.lower(), job.origin, cache_mode)
        output = "".join(map(mask_command, find_credentials(runner.env.host)))
        output += _text_of(runner.connection.ask(lambda number: wire.PrepareForJob(number, job, scope)), runner.check)
        if is_trusted:
            environment.link_kept_folders(folders, spec.runner.entry.keep)
        variables, warnings = gpu_variables_for(message, runner.env.gpu, runner.env.host)
        job_caches.start_using(scope, folders.store, spec.runner.entry.keep, (message.steps, message.container))
        if caches := job_caches.current():
            variables |= self._offer(caches)
        elif scope:
            output += workflow_command("notice", job_caches.UNAVAILABLE)
        add_variables(hook.variables.get("GITHUB_ENV", os.devnull), variables)
        warnings.append(sudo.make_configured_root(spec, runner.sandbox))
        sudo.make_root_if_needed(spec, runner.sandbox, self._calls_sudo)
        return output + "".join(workflow_command("warning", warning) for warning in warnings if warning)

    def _calls_sudo(self) -> bool:
        scripts = (inputs for _, inputs in self.message.written_steps() if "script" in inputs)
        return not self.message.has_container and any(
            script_calls_sudo(inputs["script"], inputs.get("shell", "")) for inputs in scripts
        )

    def _offer(self, caches: job_caches.JobCaches) -> dict[str, str]:
        """Return the variables that lead to the warm caches, and tell the shims how to show those to a container."""
        runner, folders = self._runner, self._runner.folders
        for tool in tools_cached_by_job(self.message):
            caches.withdraw(tool, folders.home)
        settings = [name for tool in TOOLS for name in tool.settings]
        given = runner.env.host | {
            name: value or "" for name, value in self.message.variables([*CACHE_VARIABLES, *settings]).items()
        }
        if scope := ContainerScope.load(folders.containers):
            replace(scope, runner_caches=in_containers.for_runners_containers(caches)).save()
        return caches.offer(caches.own, None if self.message.has_container else folders.home, given)

    def conclude(self, hook: HookCall, has_passed: bool) -> str:
        """Record the environment while the job's temporary files still exist. Return what the last hook is to print."""
        runner = self._runner
        reply = runner.connection.ask(wire.ConcludeJob)
        if not self.message.has_container:
            self._learn_variables(hook)
        self.record_environment(has_passed)
        with suppress(Interrupted):
            return _text_of(reply, runner.check)
        return ""

    def _learn_variables(self, hook: HookCall) -> None:
        """Find the variables by which the steps chose their software. Of those, the hook itself gets only PATH."""
        env, folder = self._runner.env, Path(hook.variables.get("GITHUB_ENV", os.devnull)).parent
        env.workflow = {name: value for name, value in self.message.variables(VARIABLES).items() if value}
        with suppress(OSError):
            for path in sorted(filter(Path.is_file, folder.glob("set_env_*")), key=os.path.getmtime):
                assigned = _ASSIGNMENT.findall(path.read_text(errors="replace"))
                env.workflow |= {name: value for name, value in assigned if name in VARIABLES}
        added = hook.variables.get("PATH", "").removesuffix(env.search_path(env.host["PATH"]))
        env.path = [folder for folder in reversed(added.split(os.pathsep)) if folder]

    def record_environment(self, has_passed: bool) -> None:
        """The shims record what a job's container holds, as they do for any container in which a command has run."""
        runner = self._runner
        on_host = partial(find_on_host, runner.folders, runner.env, self._started_at)
        recorded = RecordedJob(
            self.recorder,
            runner.folders,
            runner.connection,
            self.description.sha,
            runner.spec.image_digests,
            has_passed,
            list if self.message.has_container else on_host,
        )
        send_environment(recorded, runner.cancellation)
