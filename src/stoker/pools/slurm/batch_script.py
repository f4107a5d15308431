"""The batch script, and what its exit status means.

The script holds a registration token and the engine's fingerprint, but none of the job's secrets.
"""

import shlex
from pathlib import Path

from stoker.config.pools import SlurmPoolConfig
from stoker.pools.slurm.commands import SlurmJob
from stoker.protocol.lost_jobs import BootstrapFailure, SlurmJobEnded
from stoker.remote_install import bootstrap, bundle

_FAILURE_BY_STATUS = {
    bundle.NO_PYTHON: BootstrapFailure.NO_PYTHON,
    bootstrap.CANNOT_INSTALL: BootstrapFailure.CANNOT_INSTALL,
    bootstrap.UNREACHABLE: BootstrapFailure.UNREACHABLE,
    bootstrap.NOT_LISTENING: BootstrapFailure.UNREACHABLE,
    bootstrap.WRONG_CERTIFICATE: BootstrapFailure.WRONG_CERTIFICATE,
    bootstrap.REFUSED: BootstrapFailure.TOKEN_USED,
}

# If the engine is gone for good, this cancels its other pending jobs, each of which would hold a node in turn.
_PROGRAM = """
import subprocess
node, number = os.environ["SLURMD_NODENAME"], os.environ["SLURM_JOB_ID"]
others = ["scancel", "--state=PENDING", f"--user={os.getuid()}", f"--name={os.environ['SLURM_JOB_NAME']}"]
version, archive = fetch(f"{node} {number}", is_installed, platform(), lambda: subprocess.call(others))
try:
    if archive:
        install(version, archive)
    start(version, "stoker.agent.dial")
except OSError as error:
    print(error, file=sys.stderr)
    sys.exit(CANNOT_INSTALL)
"""
# Another user may have made the folder first, to plant code in it.
_SCRIPT = """#!/bin/sh
folder={folder}
mkdir -p -m 700 "$folder" && [ -O "$folder" ] && {{ [ ! -L "$folder" ] || {trusted}; }} || exit {status}
export STOKER_HOME="$folder/$SLURMD_NODENAME" {variable}={registration}
{python}"""


def batch_script(entry: SlurmPoolConfig, registration: str) -> str:
    return _SCRIPT.format(
        folder=bundle.shell_path(entry.folder) if entry.folder else "/var/tmp/stoker-$(id -u)",
        trusted="true" if entry.folder else "false",
        status=bootstrap.CANNOT_INSTALL,
        variable=bootstrap.VARIABLE,
        registration=shlex.quote(registration),
        python=bundle.python_command(Path(bootstrap.__file__).read_text("utf-8") + _PROGRAM, entry.python),
    )


def explain_end(job: SlurmJob, engine_address: str = "") -> SlurmJobEnded:
    signal, status = job.status & 0x7F, job.status >> 8
    return SlurmJobEnded(job.id, job.node, job.state, signal, status, _FAILURE_BY_STATUS.get(status), engine_address)
