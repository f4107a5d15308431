"""What an operator can do to a machine, by command, page or API: drain, resume, quarantine, release."""

import logging
import os
import time
from typing import Literal

import msgspec
from msgspec import Struct

from stoker.config.pools import SshPoolConfig
from stoker.errors import MachineError, StokerError, suggest
from stoker.fleet.fleet import Fleet, FleetMachine
from stoker.pools.host_commands import run_on_host
from stoker.pools.ssh.login import SshAddress
from stoker.protocol.machine_status import MachineStatus
from stoker.store.scheduling.withdrawals import Withdrawal
from stoker.wording import one_line, strip_escapes

Action = Literal["drain", "resume", "quarantine", "release"]
MAX_REASON_LENGTH = 500
_MAX_GPU_NAME_LENGTH = 200
_RELEASE_REMEMBERED_SECONDS = 30 * 86_400

log = logging.getLogger(__name__)


class UnknownTargetError(StokerError):
    """The fleet has no such machine, or the machine has no such GPU."""


class FleetChange(Struct, frozen=True):
    action: Action
    machine: str
    gpus: tuple[str, ...] = ()
    """With none, a quarantine or a release applies to all of the machine's GPUs."""
    reason: str = ""
    pool: str = ""
    """Without it, the change applies in each pool that has a machine of this name."""


class ChangeResult(Struct):
    messages: list[str] = []
    released: list[str] = []
    """The ids of the GPUs whose quarantine has ended, on a host."""


class _HostAnswer(Struct):
    """The part of `stoker quarantine --json` that matters here."""

    released: list[str] = []


async def _find_machines(fleet: Fleet, change: FleetChange) -> list[FleetMachine]:
    """The configuration names the hosts, so one that is down can be drained without waiting for it.

    Clusters are asked even so, since a host may also be one of their nodes.
    """
    pools = fleet.settings.pools
    hosts = {name: entry.hosts for name, entry in pools.items() if isinstance(entry, SshPoolConfig)}
    names = [("local", os.uname().nodename), *((pool, host) for pool in hosts for host in hosts[pool])]
    known = [FleetMachine(pool, MachineStatus(name=name)) for pool, name in names]

    def matching() -> list[FleetMachine]:
        named = (one for one in known if change.machine in (one.status.name, one.stored_name))
        return list({one.pool: one for one in named if change.pool in ("", one.pool)}.values())

    if change.machine != "local":
        clusters = [name for name in pools if name not in hosts and change.pool in ("", name)]
        # A node that has left its cluster can still be resumed.
        withdrawn = (one for one in fleet.store.withdrawals.current() if one.kind != "release")
        known += [FleetMachine(one.pool, MachineStatus(name=one.machine)) for one in withdrawn]
        known += await fleet.look(clusters)
    if not matching():
        hint = suggest(change.machine, [one.status.name for one in known if change.pool in ("", one.pool)])
        if change.pool not in ("", "local", *pools):
            hint = suggest(change.pool, ["local", *pools])
        if not pools:
            hint = "this configuration has no pools, so name a stoker.toml that has them with --config"
        where = f"the pool '{change.pool}'" if change.pool else "the fleet"
        raise UnknownTargetError(f"{where} has no machine '{one_line(change.machine)[:255]}'", hint)
    return matching()


def _drain_or_resume(fleet: Fleet, machine: FleetMachine, change: FleetChange, actor: str) -> str:
    withdrawals, name = fleet.store.withdrawals, machine.status.name
    earlier = withdrawals.find(machine.pool, machine.stored_name, "drain")
    if change.action == "drain":
        if change.reason or not earlier:
            withdrawals.add(Withdrawal(machine.pool, machine.stored_name, "drain", change.reason, actor))
        return f"{name} gets no new jobs, and those that it has may finish"
    withdrawals.remove(machine.pool, machine.stored_name, "drain")
    if machine.status.drained:
        return f"{name} is not drained in Stoker, but its cluster keeps jobs off it: {machine.status.drained}"
    return f"{name} is resumed" if earlier else f"{name} was not drained"


def _change_node(fleet: Fleet, machine: FleetMachine, change: FleetChange, actor: str) -> str:
    """A cluster cannot be asked to avoid one GPU, so a quarantine applies to the whole node."""
    withdrawals, pool, name = fleet.store.withdrawals, machine.pool, machine.status.name
    if change.action == "quarantine":
        reason = ": ".join(filter(None, [", ".join(change.gpus), change.reason or "taken out by hand"]))
        withdrawals.add(Withdrawal(pool, name, "quarantine", reason, actor))
        return f"{name} is quarantined as a whole, since its pool chooses a job's GPUs"
    earlier = withdrawals.find(pool, name, "quarantine")
    withdrawals.remove(pool, name, "quarantine")
    withdrawals.add(Withdrawal(pool, name, "release", user=actor, expires_at=time.time() + _RELEASE_REMEMBERED_SECONDS))
    return f"{name} is released" if earlier else f"{name} was not quarantined"


async def _change_host(fleet: Fleet, machine: FleetMachine, change: FleetChange, result: ChangeResult) -> None:
    """The host keeps the record, so a quarantine applies to everybody who uses the host."""
    name, entry = machine.status.name, fleet.settings.pools.get(machine.pool)
    arguments = ["add", f"--reason={change.reason}"] if change.action == "quarantine" else ["release"]
    arguments += ["--json", *(["--", *change.gpus] if change.gpus else ["--all"])]
    address = SshAddress.for_host(name, entry) if isinstance(entry, SshPoolConfig) else None
    try:
        status, output, errors = await run_on_host(address, fleet.store.home, ["stoker", "quarantine", *arguments])
    except MachineError as error:
        raise MachineError(f"{name}: {error.message}", error.hint) from None
    lines = [line.strip().removeprefix("error: ") for line in strip_escapes(errors).splitlines() if line.strip()]
    if status:
        error_class = UnknownTargetError if status == StokerError.status else MachineError
        raise error_class(f"{name}: {'; '.join(lines)}")
    result.messages += [f"{name}: {line}" for line in lines]
    result.released += msgspec.json.decode(output, type=_HostAnswer).released


async def apply_change(fleet: Fleet, change: FleetChange, actor: str) -> ChangeResult:
    if len(change.reason) > MAX_REASON_LENGTH:
        raise StokerError(f"the reason is longer than {MAX_REASON_LENGTH} characters", "shorten it")
    if any(len(gpu) > _MAX_GPU_NAME_LENGTH or not gpu.isprintable() for gpu in change.gpus):
        raise UnknownTargetError("no GPU has such a name", "'stoker fleet' lists the GPUs")
    change = msgspec.structs.replace(change, reason=one_line(change.reason))
    result = ChangeResult()
    machines, refusals = await _find_machines(fleet, change), []
    for machine in machines:
        if change.action in ("drain", "resume"):
            result.messages.append(_drain_or_resume(fleet, machine, change, actor))
        elif machine.pool == "local" or isinstance(fleet.settings.pools.get(machine.pool), SshPoolConfig):
            try:
                await _change_host(fleet, machine, change, result)
            except UnknownTargetError as error:  # another pool may know the GPU by that name
                refusals.append(error)
        else:
            result.messages.append(_change_node(fleet, machine, change, actor))
        fleet.handle_change(machine.pool)
    if len(refusals) == len(machines):
        raise refusals[0]
    result.messages = list(dict.fromkeys(result.messages))
    log.info("%s asked to %s %s: %s", actor, change.action, change.machine, "; ".join(result.messages))
    return result
