"""Runs a single command that a pool was given, inside the worker process. It is reported as a job with one step."""

from stoker.errors import StokerError
from stoker.masking.inherited import find_credentials, inherited_credentials
from stoker.processes import reaping
from stoker.protocol.events import Finished, StepFinished, StepStarted
from stoker.protocol.spec import CommandSpec
from stoker.worker import environment, process
from stoker.worker.cancellation import JobCancellation
from stoker.worker.connection import EngineConnection
from stoker.worker.output.line_reader import LineReader
from stoker.worker.output.step_log import StepLog
from stoker.worker.runner_env import runner_variables
from stoker.worker.state import JobResources


def _prepare_environment(spec: CommandSpec, resources: JobResources, log: StepLog) -> dict[str, str]:
    """Install the same shims as for a job's step, and return the command's variables."""
    folders = resources.folders
    environment.install_job_shims(spec, folders, resources.token, resources.gpus)
    env = environment.JobEnvironment(folders.bin, environment.gpu_variables(spec.runner, resources.gpus))
    env.host = resources.variables | environment.inherited_variables(folders, spec.inherited_variables)
    env.host |= runner_variables(spec.runner) | spec.options.env | env.gpu
    return env.for_host_process({reaping.MARK: resources.token}, log)


def _run(spec: CommandSpec, resources: JobResources, log: StepLog, cancellation: JobCancellation) -> Finished:
    env = _prepare_environment(spec, resources, log)
    stdout, stderr = LineReader(log, lambda line: False), LineReader(log, lambda line: False)
    folder, grace = str(resources.folders.workspace), spec.runner.entry.cancel_grace
    try:
        status = process.run(spec.command, env, folder, (stdout, stderr), cancellation.requested, grace)
    except StokerError as error:
        return Finished("failure", reason=str(error))
    if cancellation.timed_out:
        return Finished.after_timeout(spec.timeout, {})
    if cancellation.requested():
        return Finished("cancelled", reason=cancellation.reason)
    if status:
        return Finished("failure", reason=f"the command exited with status {status}")
    return Finished("success")


def run_command(spec: CommandSpec, connection: EngineConnection, resources: JobResources) -> None:
    """Run the command, and report its output and its result to the engine."""
    for credential in inherited_credentials() | find_credentials(spec.runner.entry.env):
        connection.masker.add(credential)
    cancellation = JobCancellation(spec.timeout, spec.cancel_timeout)
    connection.start(cancellation.request, cancellation.is_responsive)
    log = StepLog(1, connection.masker, connection.emit)
    connection.emit(StepStarted(log.number, spec.name))
    finished = _run(spec, resources, log, cancellation)
    connection.emit(StepFinished(log.number, spec.name, finished.conclusion, finished.conclusion))
    connection.emit(finished)
