"""Takes a job through Slurm: it is submitted, watched until it dials in, and seen out."""

import asyncio
import os
import re
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from stoker.config.labels import Need
from stoker.config.runners import Runner
from stoker.config.slurm import SlurmEntry
from stoker.errors import MachineError
from stoker.pools.agent_session import AgentSession
from stoker.pools.backend import require_linux
from stoker.pools.slurm import commands, endings, exclusions, request
from stoker.pools.slurm.commands import AwayError, FullError, Job, Node
from stoker.pools.slurm.script import batch_script
from stoker.pools.slurm.watch import Watch
from stoker.pools.switchboard import Switchboard
from stoker.protocol.events import Finished, JobEvent
from stoker.protocol.spec import Place
from stoker.wording import one_line

_NODES_KEPT = 600
_LAST_LOOKS = 3
_TOP_PRIORITY = 20
_REDIAL = 45
_REDIAL_IF_COMPLETING = 5
"""Seconds for an agent that has hung up to dial again. Slurm takes minutes to miss a node whose daemon died too."""


def _arrived(passage: AgentSession, words: list[str]) -> None:
    if match := re.fullmatch(r"(\w[\w.-]*) (\d+)", " ".join(words)):
        passage.name_machine(match[1])
        passage.remember(node=match[1], job=match[2])


class SlurmBackend:
    def __init__(self, name: str, entry: SlurmEntry, home: Path) -> None:
        self._entry = entry
        self._job_name = f"stoker-{os.urandom(3).hex()}"
        self._board = Switchboard(home, entry.advertise, range(entry.ports[0], entry.ports[1] + 1), _arrived)
        self._watch = Watch(entry.poll)
        self._excluded = exclusions.Exclusions(home / "excluded" / re.sub(r"\W", "_", name))
        self._submitting = asyncio.Lock()
        self._known: dict[str, tuple[float, list[Node]]] = {}
        self._pending: dict[AgentSession, list[str]] = {}
        """Submitted jobs, with the nodes that each avoids for reasons of its own."""

    def _nodes(self, runner: Runner, age: float = _NODES_KEPT) -> list[Node]:
        """It blocks."""
        partition = request.partition_of(runner, self._entry)
        if partition not in self._known or time.monotonic() - self._known[partition][0] >= age:
            self._known[partition] = time.monotonic(), commands.nodes(partition, self._entry.gres)
        return self._known[partition][1]

    def places(self, runner: Runner) -> list[Place]:
        """Slurm chooses the GPUs, so a sweep tells only nodes apart."""
        nodes, found = self._nodes(runner), []
        flags = request.resources(runner, self._entry, nodes)
        for name in sorted({one.name for one in nodes if one.is_usable} - {*self._excluded.current()}):
            with suppress(MachineError):
                commands.call("sbatch", *flags, f"--nodelist={name}", "--time=1", "--test-only", "--wrap=true")
                found.append(Place(name))
        return found or [Place("")]

    def _sbatch(self, passage: AgentSession, script: str, avoided: list[str]) -> tuple[str, bool]:
        """It blocks. Gives the job's id, and whether it had to do with nodes that it was to avoid."""
        spec, nodes = passage.spec, self._nodes(passage.spec.runner)
        flags = ["--chdir=/", "--output=/dev/null", request.time_limit(spec.timeout + spec.cancel_timeout, nodes)]
        if spec.options.served:
            flags.append(f"--nice={50 * min(max(0, _TOP_PRIORITY - spec.priority), 1000)}")
        flags += request.resources(spec.runner, self._entry, nodes)
        flags += ["--parsable", "--no-requeue", f"--job-name={self._job_name}"]
        flags += [f"--comment={passage.key} {one_line(spec.name)[:100]}"]
        flags += [f"--nodelist={spec.machine}"] * bool(spec.machine)
        if shunned := [] if spec.machine else [*avoided, *self._excluded.current()]:
            try:
                return commands.call("sbatch", *flags, f"--exclude={','.join(shunned)}", script=script), False
            except (AwayError, FullError):
                raise
            except MachineError:
                pass
        try:
            return commands.call("sbatch", *flags, script=script), bool(shunned or spec.machine)
        except MachineError as error:
            asked = " ".join(request.resources(spec.runner, self._entry, nodes)[1:])
            error.hint = f"'{', '.join(spec.runner.labels)}' asks for: {asked}; its runner's 'sbatch' can change that"
            raise

    async def _submit(self, passage: AgentSession) -> None:
        """In order of arrival. A full queue is waited out, and a controller that is away for the pool's patience."""
        spec, deadline = passage.spec, None
        own = request.given(request.own_flags(spec.runner, self._entry), "--exclude", "-x")
        avoided = [*filter(None, [own]), *spec.avoid_machines]
        if self._submitting.locked():
            passage.waiting("its turn to be submitted to Slurm")
        async with self._submitting:
            while not passage.over.is_set() and "secret" not in passage.notes:
                if passage.is_held:
                    passage.waiting("the service to start again")
                    await passage.rest(1)
                    continue
                script = batch_script(self._entry, self._board.invite(passage))
                try:
                    said, is_bound = await asyncio.to_thread(self._sbatch, passage, script, avoided)
                except (AwayError, FullError) as error:
                    deadline = None if isinstance(error, FullError) else deadline or time.monotonic() + passage.patience
                    if deadline and time.monotonic() > deadline:
                        raise
                    passage.waiting(f"Slurm to take it: {error.message}")
                    await passage.rest(2 * self._entry.poll)
                else:
                    passage.remember(job=said.strip().rpartition("\n")[2].partition(";")[0])
                    if not is_bound:
                        self._pending[passage] = avoided
                    return

    async def _look(self, passage: AgentSession) -> Job | None:
        """The job as Slurm now has it."""
        await asyncio.shield(self._watch.look())
        return next((one for one in self._watch.of(passage.key) if one.id == passage.notes.get("job")), None)

    def _address(self, passage: AgentSession) -> str:
        return f"{self._board.host}:{passage.notes['port']}"

    async def _follow(self, passage: AgentSession) -> str:
        """Until the job is over for the engine, or for Slurm."""
        while True:
            job = await passage.unless_over(self._look(passage))
            if passage.over.is_set():
                return ""
            if self._watch.problem:
                passage.waiting(f"Slurm to answer: {self._watch.problem}")
            elif not job:
                return f"is no longer known to Slurm (job {passage.notes['job']})"
            elif job.has_ended:
                return endings.describe(job, self._address(passage))
            elif passage.hung_up_for > (_REDIAL_IF_COMPLETING if job.state == "COMPLETING" else _REDIAL):
                return f"hung up, and did not dial again (Slurm job {job.id} on {job.node})"
            elif job.state == "PENDING":
                passage.waiting(f"Slurm to start job {job.id}" + f": {job.reason}" * (job.reason != "None"))
            elif not passage.launched:
                passage.waiting(f"{job.node} to reach this machine at {self._address(passage)}")

    async def _slurms_part(self, passage: AgentSession) -> str:
        """Slurm signals all of a job's processes at once, so its doing can look like a step's failure."""
        for _ in range(_LAST_LOOKS):
            if (job := await self._look(passage)) is None or job.has_ended:
                break
        if job and job.state == "OUT_OF_MEMORY":
            passage.annotate("warning", f"The job {endings.describe(job, '')}")
        return endings.describe(job, "") if job and job.state in endings.NOT_THE_CODE else ""

    async def _shun(self, passage: AgentSession, node: str, why: str) -> None:
        """Also by the jobs that are already in the queue, or a node that fails at once would eat them all."""
        self._excluded.add(node, why)
        told = f"Jobs avoid the node {node} for {exclusions.MINUTES} minutes"
        if self._entry.drain:
            try:
                peers = await asyncio.to_thread(self._nodes, passage.spec.runner, 0)
                await asyncio.to_thread(exclusions.drain, node, why, peers)
                self._excluded.remove(node)
                told = f"The node {node} is drained; 'scontrol update NodeName={node} State=RESUME' returns it"
            except MachineError as error:
                told += f". It is not drained: {error.message}"
        passage.annotate("warning", told)
        alike = defaultdict(list)
        for other, avoided in self._pending.items():
            if "secret" not in other.notes:
                alike[",".join([*avoided, *self._excluded.current()])].append(other.notes["job"])
        for nodes, ids in alike.items():
            with suppress(MachineError):  # some have started, or fit nowhere else
                change = f"JobId={','.join(ids)}", f"ExcNodeList={nodes}"
                await asyncio.to_thread(commands.call, "scontrol", "update", *change)

    async def _run(self, passage: AgentSession) -> str:
        was_waiting = "job" in passage.notes and "secret" not in passage.notes
        if "job" not in passage.notes:
            await self._submit(passage)
        loss = await self._follow(passage) if not passage.over.is_set() else ""
        if loss and was_waiting and "secret" not in passage.notes:  # it gave up on an engine that was away
            await self._submit(passage)
            loss = await self._follow(passage) if not passage.over.is_set() else ""
        return loss

    async def carry(self, passage: AgentSession) -> str:
        runner = passage.spec.runner
        require_linux(runner)
        if runner.need.optional:  # it is given no GPU, and must take none
            passage.spec = replace(passage.spec, runner=replace(runner, need=Need()))
        faults: list[str] = []
        outcomes: list[Finished] = []

        def watch(event: JobEvent) -> None:
            faults.extend(filter(None, [exclusions.fault_in(event)]))
            outcomes.extend([event] if isinstance(event, Finished) else [])

        passage.watch = watch
        try:
            with self._board.expecting(passage):
                loss = await self._run(passage)
        except Exception:
            self._let_go(passage)
            raise
        finally:
            self._pending.pop(passage, None)
        if faults and "node" in passage.notes:
            await self._shun(passage, passage.notes["node"], faults[0])
        conclusion = outcomes[0].conclusion if outcomes else "failure"
        if passage.released and conclusion != "success" and not passage.was_cancelled:
            loss = await self._slurms_part(passage)
        self._let_go(passage)
        if trouble := self._board.troubles.pop(passage.key, None):
            raise trouble
        return loss

    def _let_go(self, passage: AgentSession) -> None:
        own = {passage.notes["job"]} if "job" in passage.notes else set()
        doubles = {one.id for one in self._watch.of(passage.key) if not one.has_ended} - own
        self._watch.cancel(doubles if passage.released else doubles | own)
        if passage.was_cancelled and not passage.silent:
            self._watch.see_out(doubles | own)

    async def close(self) -> None:
        await self._watch.close()
        await self._board.close()


def open_carrier(name: str, entry: SlurmEntry, home: Path) -> SlurmBackend:
    return SlurmBackend(name, entry, home)
