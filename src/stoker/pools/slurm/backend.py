"""Takes a job through Slurm: submits it, follows it in the queue, and makes sure that it leaves the queue."""

import asyncio
import logging
import os
import re
import time
from contextlib import suppress

from msgspec import Struct, field
from msgspec.structs import replace

from stoker.config.labels import GpuRequirements
from stoker.config.pools import SlurmPoolConfig
from stoker.config.runners import ResolvedRunner
from stoker.errors import MachineError
from stoker.pools.base.backend import require_linux
from stoker.pools.base.gpu_faults import find_gpu_fault
from stoker.pools.base.lifecycle import State
from stoker.pools.base.listener import AgentListener, is_registered
from stoker.pools.base.session import AgentSession
from stoker.pools.pool import WAITING_WHILE_PAUSED, PoolContext
from stoker.pools.slurm import commands, draining, sbatch_flags
from stoker.pools.slurm.batch_script import batch_script, explain_end
from stoker.pools.slurm.commands import ControllerUnavailableError, SlurmJob, SlurmNode, SubmitLimitError
from stoker.pools.slurm.exclusions import NodesBarredError, submit_with_exclusions
from stoker.pools.slurm.machines import machine_of
from stoker.pools.slurm.monitor import QueueMonitor
from stoker.protocol.choices import SweepTarget
from stoker.protocol.events import Finished, JobEvent, Waiting
from stoker.protocol.lost_jobs import SLURM_INTERVENTIONS, Loss, SlurmAgentHungUp, SlurmJobVanished
from stoker.protocol.machine_status import MachineStatus
from stoker.wording import one_line

_NODE_CACHE_SECONDS = 600
_FINAL_POLLS = 3
_TOP_PRIORITY = 20
_RECONNECT_TIMEOUT = 45
_RECONNECT_TIMEOUT_IF_COMPLETING = 5
"""Seconds for an agent that has hung up to reconnect. Slurm takes minutes to miss a node whose daemon died too."""

log = logging.getLogger(__name__)


class SlurmState(Struct, frozen=True):
    """What is stored about a launch, besides the listener's `Registration`."""

    job_id: str = field(default="", name="job")
    node: str = ""


def _job_id(session: AgentSession) -> str:
    return session.load_state(SlurmState).job_id


def _record_node(session: AgentSession, words: list[str]) -> None:
    """Store the node's name and the job's id, which the batch script sends when it registers."""
    if match := re.fullmatch(r"(\w[\w.-]*) (\d+)", " ".join(words)):
        session.set_machine(match[1])
        session.save_state(SlurmState(job_id=match[2], node=match[1]))


class SlurmBackend:
    """The `PoolBackend` of a Slurm pool. Each agent runs in a batch job, and connects to the agent listener."""

    def __init__(self, name: str, entry: SlurmPoolConfig, context: PoolContext) -> None:
        self._entry = entry
        self._context = context
        self._job_name = f"stoker-{os.urandom(3).hex()}"
        ports = range(entry.ports[0], entry.ports[1] + 1)
        self._listener = AgentListener(context.home, entry.advertise, ports, _record_node)
        self._monitor = QueueMonitor(entry.poll)
        self._submitting = asyncio.Lock()
        self._node_cache: dict[str, tuple[float, list[SlurmNode]]] = {}

    def _nodes(self, runner: ResolvedRunner, max_age: float = _NODE_CACHE_SECONDS) -> list[SlurmNode]:
        """Return the nodes of the runner's partition. This blocks."""
        partition = sbatch_flags.partition_of(runner, self._entry)
        if partition not in self._node_cache or time.monotonic() - self._node_cache[partition][0] >= max_age:
            self._node_cache[partition] = time.monotonic(), commands.list_nodes(partition, self._entry.gres)
        return self._node_cache[partition][1]

    def sweep_targets(self, runner: ResolvedRunner) -> list[SweepTarget]:
        """Return whole nodes, since Slurm chooses the GPUs."""
        nodes, places = self._nodes(runner), []
        flags = sbatch_flags.resources(runner, self._entry, nodes)
        for name in sorted({node.name for node in nodes if node.is_usable}):
            with suppress(MachineError):
                commands.call("sbatch", *flags, f"--nodelist={name}", "--time=1", "--test-only", "--wrap=true")
                places.append(SweepTarget(name))
        return places

    async def report_machines(self) -> list[MachineStatus]:
        """Return the nodes of the pool's partition, and of any other that its jobs have named."""
        own = sbatch_flags.option_value(self._entry.sbatch, "--partition", "-p") or self._entry.partition
        nodes = {}
        for partition in dict.fromkeys([own, *self._node_cache]):
            for node in await asyncio.to_thread(commands.list_nodes, partition, self._entry.gres):
                nodes[node.name] = node
        return [machine_of(node) for node in nodes.values()]

    async def run(self, session: AgentSession) -> Loss | None:
        runner = session.spec.runner
        require_linux(runner)
        if runner.requirements.optional:  # Slurm gives it no GPU, so it must take none
            session.spec = replace(session.spec, runner=replace(runner, requirements=GpuRequirements()))
        gpu_faults: list[str] = []
        outcomes: list[Finished] = []

        def on_event(event: JobEvent) -> None:
            if fault := find_gpu_fault(event):
                gpu_faults.append(fault)
            if isinstance(event, Finished):
                outcomes.append(event)

        session.on_event = on_event
        try:
            with self._listener.accepting(session):
                loss = await self._submit_and_follow(session)
        except Exception:
            self._cancel_in_slurm(session)
            raise
        if gpu_faults and self._entry.drain and (node := session.load_state(SlurmState).node):
            await self._drain_node(session, node, gpu_faults[0])
        has_passed = bool(outcomes) and outcomes[0].conclusion == "success"
        if session.state is State.RELEASED and not has_passed and not session.was_cancelled:
            loss = await self._find_intervention(session)
        self._cancel_in_slurm(session)
        if error := self._listener.install_errors.pop(session.key, None):
            raise error
        return loss

    async def _submit_and_follow(self, session: AgentSession) -> Loss | None:
        was_pending_at_restart = bool(_job_id(session)) and not is_registered(session)
        try:
            if not _job_id(session):
                await self._submit(session)
            loss = await self._follow(session)
            if loss and was_pending_at_restart and not is_registered(session):  # it gave up while the engine was away
                await self._submit(session)
                loss = await self._follow(session)
        except NodesBarredError as error:
            if not self._context.waits_for_machines:
                raise
            session.report_waiting(Waiting("a machine to be back in service", error.message))
            await session.wait_until_ended()  # the admission queue recalls it once other nodes are barred
            return None
        return loss

    async def _submit(self, session: AgentSession) -> None:
        """Submit jobs in order of arrival.

        A submit limit is waited out for as long as it takes, and an unavailable controller for the pool's patience.
        """
        deadline = None
        if self._submitting.locked():
            session.report_waiting(Waiting("its turn to be submitted to Slurm"))
        async with self._submitting:
            while not session.has_ended and not is_registered(session):
                if session.is_paused:
                    session.report_waiting(WAITING_WHILE_PAUSED)
                    await session.wait_until_ended(1)
                    continue
                script = batch_script(self._entry, self._listener.issue_token(session))
                try:
                    output = await asyncio.to_thread(self._sbatch, session, script)
                except (ControllerUnavailableError, SubmitLimitError) as error:
                    if isinstance(error, SubmitLimitError):
                        deadline = None
                    elif deadline is None:
                        deadline = time.monotonic() + session.patience
                    elif time.monotonic() > deadline:
                        raise
                    session.report_waiting(Waiting("Slurm to take it", error.message))
                    await session.wait_until_ended(2 * self._entry.poll)
                else:
                    job_id = output.strip().rpartition("\n")[2].partition(";")[0]
                    session.save_state(replace(session.load_state(SlurmState), job_id=job_id))
                    log.info("%s: submitted as Slurm job %s", session, job_id)
                    return

    def _sbatch(self, session: AgentSession, script: str) -> str:
        """Run sbatch, which blocks, and return its output."""
        spec, nodes = session.spec, self._nodes(session.spec.runner)
        resources = sbatch_flags.resources(spec.runner, self._entry, nodes)
        flags = ["--chdir=/", "--output=/dev/null", sbatch_flags.time_limit(spec.timeout + spec.cancel_timeout, nodes)]
        if self._context.lowers_queue_priority:
            flags.append(f"--nice={50 * min(max(0, _TOP_PRIORITY - spec.priority), 1000)}")
        flags += [*resources, "--parsable", "--no-requeue", f"--job-name={self._job_name}"]
        flags.append(f"--comment={session.key} {one_line(spec.name)[:100]}")
        if spec.machine:
            flags.append(f"--nodelist={spec.machine}")
        try:
            return submit_with_exclusions(flags, script, spec, self._entry, nodes)
        except (ControllerUnavailableError, SubmitLimitError, NodesBarredError):
            raise
        except MachineError as error:
            asked = " ".join(resources[1:])
            error.hint = f"'{', '.join(spec.runner.labels)}' asks for: {asked}; its runner's 'sbatch' can change that"
            raise

    async def _poll(self, session: AgentSession) -> SlurmJob | None:
        """Return the job as the next squeue lists it."""
        await asyncio.shield(self._monitor.next_poll())
        job_id = _job_id(session)
        return next((job for job in self._monitor.jobs_of(session.key) if job.id == job_id), None)

    async def _follow(self, session: AgentSession) -> Loss | None:
        """Report the job's progress in the queue, until it has ended for the engine or for Slurm."""
        while not session.has_ended:
            job = await session.unless_ended(self._poll(session))
            if session.has_ended:
                break
            if self._monitor.error:
                session.report_waiting(Waiting("Slurm to answer", self._monitor.error))
                continue
            if not job:
                return SlurmJobVanished(_job_id(session))
            if job.has_ended:
                return explain_end(job, self._listener.address_for(session))
            timeout = _RECONNECT_TIMEOUT_IF_COMPLETING if job.state == "COMPLETING" else _RECONNECT_TIMEOUT
            if session.seconds_since_hang_up > timeout:
                return SlurmAgentHungUp(job.id, job.node)
            if job.state == "PENDING":
                reason = "" if job.reason == "None" else job.reason
                session.report_waiting(Waiting(f"Slurm to start job {job.id}", reason))
            elif not session.has_agent:
                address = self._listener.address_for(session)
                session.report_waiting(Waiting(f"{job.node} to reach this machine at {address}"))
        return None

    async def _find_intervention(self, session: AgentSession) -> Loss | None:
        """Return a loss if Slurm ended the job. It signals all processes at once, which looks like a step's failure."""
        for _ in range(_FINAL_POLLS):
            job = await self._poll(session)
            if job is None or job.has_ended:
                break
        if job and job.state == "OUT_OF_MEMORY":
            session.annotate("warning", explain_end(job).describe())
        return explain_end(job) if job and job.state in SLURM_INTERVENTIONS else None

    async def _drain_node(self, session: AgentSession, node: str, reason: str) -> None:
        try:
            partition = await asyncio.to_thread(self._nodes, session.spec.runner, 0)
            await asyncio.to_thread(draining.drain, node, reason, partition)
            message = f"The node {node} is drained; 'scontrol update NodeName={node} State=RESUME' returns it"
        except MachineError as error:
            message = f"The node {node} is not drained in Slurm: {error.message}"
        session.annotate("warning", message)

    def _cancel_in_slurm(self, session: AgentSession) -> None:
        """Cancel the launch's Slurm job, unless that is ending by itself, and any duplicate of it."""
        own = {_job_id(session)} - {""}
        duplicates = {job.id for job in self._monitor.jobs_of(session.key) if not job.has_ended} - own
        self._monitor.cancel(duplicates if session.state is State.RELEASED else duplicates | own)
        if session.was_cancelled and session.state is not State.TIMED_OUT:
            self._monitor.await_on_close(duplicates | own)

    async def close(self) -> None:
        await self._monitor.close()
        await self._listener.close()
