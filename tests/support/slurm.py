"""A real Slurm of two nodes, without accounting, in namespaces of its own: a network with no way out, and no /run.

`halo` has the feature gfx1151 and `navi` gfx1201, and both have `rocm`. Each has two GPUs, which are gres entries on
device files and nothing more. All of it ends with the pytest process, however that ends.
"""

import os
import shutil
import signal
import socket
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest
from support.box import PATIENCE, until
from support.networks import entered

ADDRESS = "192.0.2.1"
NODES = {"halo": "gfx1151", "navi": "gfx1201"}
CPUS = 4
COMMANDS = "sbatch squeue sinfo scancel scontrol sacct".split()
SETTINGS = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
TaskProlog={folder}/prolog
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1
SlurmdParameters=config_overrides
ReturnToService=2
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
GresTypes=gpu
NodeName=halo NodeHostname={host} NodeAddr=127.0.0.1 Port=7001 CPUs={cpus} Gres=gpu:2 Features=gfx1151,rocm
NodeName=navi NodeHostname={host} NodeAddr=127.0.0.1 Port=7002 CPUs={cpus} Gres=gpu:2 Features=gfx1201,rocm
PartitionName=ci Nodes=ALL MaxTime=120
PartitionName=main Nodes=ALL Default=YES
PartitionName=urgent Nodes=ALL PriorityTier=2
"""
# A test gives a node GPUs that Stoker can find by filling its folder under roots/.
PROLOG = '#!/bin/sh\necho "export STOKER_SYSROOT={folder}/roots/$SLURMD_NODENAME"\n'
# Standard input is a pipe from pytest, so `read` returns when pytest has gone.
SERVE = f"""
mount -t tmpfs tmpfs /run
mount --bind var-tmp /var/tmp
ip link set lo up
ip link add host type veth peer name nowhere
ip address add {ADDRESS}/24 dev host
ip link set host up
ip link set nowhere up
mungekey --create --keyfile munge.key
munged --force --socket "$PWD/munge.socket" --key-file "$PWD/munge.key" --pid-file "$PWD/munge.pid" \
    --log-file "$PWD/munge.log" --seed-file "$PWD/munge.seed"
slurmctld
touch ready
while read -r command; do eval "$command"; done
scancel --user root --signal KILL --full || true
kill $(cat slurmctld.pid munge.pid {" ".join(f"{node}.pid" for node in NODES)}) || true
"""


class Cluster:
    def __init__(self):
        self.folder = folder = Path(tempfile.mkdtemp(prefix="stoker-slurm-"))
        self.env = {"PATH": f"{os.environ['PATH']}:/usr/sbin", "SLURM_CONF": str(folder / "slurm.conf")}
        for name in ("state", "var-tmp", "roots"):
            (folder / name).mkdir()
        host = socket.gethostname().partition(".")[0]
        (folder / "slurm.conf").write_text(SETTINGS.format(host=host, folder=folder, cpus=CPUS))
        (folder / "gres.conf").write_text("".join(f"NodeName={n} Name=gpu File={folder}/{n}[0-1]\n" for n in NODES))
        for number, name in enumerate(f"{node}{gpu}" for node in NODES for gpu in "01"):
            os.mknod(folder / name, 0o20666, os.makedev(240, number))
        (folder / "prolog").write_text(PROLOG.format(folder=folder))
        (folder / "prolog").chmod(0o755)
        namespaces = "unshare --net --mount --propagation private".split()
        with (folder / "log").open("w") as log:
            streams = {"stdin": subprocess.PIPE, "stdout": log, "stderr": log, "bufsize": 0}
            self._holder = subprocess.Popen([*namespaces, "sh", "-ec", SERVE], cwd=folder, env=self.env, **streams)
        until(lambda: self._holder.poll() is not None or (folder / "ready").exists(), "Slurm to start")
        assert self._holder.poll() is None, (folder / "log").read_text()
        self._down = set(NODES)

    def network(self):
        """Move this thread, and all that it starts, into the cluster's network."""
        return entered(f"/proc/{self._holder.pid}/ns/net")

    def __call__(self, *command):
        with self.network():
            return subprocess.check_output(command, env=self.env, text=True, timeout=PATIENCE, cwd="/").strip()

    def queue(self, columns="%i"):
        return self("squeue", "--noheader", f"--format={columns}").splitlines()

    def processes(self, node):
        """Return the node's daemon, and every process that it has started."""
        found = []
        for folder in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                own = {f"SLURMD_NODENAME={node}", f"SLURM_CONF={self.env['SLURM_CONF']}"}
                if own <= set((folder / "environ").read_text("latin-1").split("\0")):
                    found.append(int(folder.name))
        return found

    def kill(self, node, spared=""):
        self._down.add(node)
        for pid in self.processes(node):
            with suppress(OSError):
                if Path(f"/proc/{pid}/comm").read_text().strip() != spared:
                    os.kill(pid, signal.SIGKILL)

    def reset(self):
        """Make both nodes idle, with no GPU that Stoker can find."""
        for node in self._down:  # or its jobs would be completing until Slurm missed it
            self("scontrol", "update", f"NodeName={node}", "State=DOWN", "Reason=killed")
        for node in self._down:
            self._holder.stdin.write(f"SLURMD_NODENAME={node} slurmd -c -N {node}\n".encode())
        self._down.clear()

        def is_idle():
            if jobs := self.queue():
                self("scancel", "--quiet", *jobs)
            states = dict(map(str.split, self("sinfo", "--noheader", "--Node", "--format=%N %T").splitlines()))
            for node in (node for node, state in states.items() if state.startswith(("drain", "down"))):
                with suppress(subprocess.CalledProcessError):  # it may have come back by itself
                    self("scontrol", "update", f"NodeName={node}", "State=RESUME")
            return not jobs and set(states.values()) == {"idle"}

        until(is_idle, "the nodes to be idle")
        for path in self.remains():
            shutil.rmtree(path)
        for node in NODES:
            shutil.rmtree(self.root(node), ignore_errors=True)
            self.root(node).mkdir()

    def root(self, node):
        return self.folder / "roots" / node

    def remains(self):
        found = (path for kind in ("work", "agents") for path in self.folder.glob(f"var-tmp/*/*/{kind}/*"))
        return [*self.queue(), *filter(Path.is_dir, found)]

    def stop(self):
        self._holder.communicate(timeout=PATIENCE)
        shutil.rmtree(self.folder, ignore_errors=True)


def cluster():
    if os.geteuid() != 0 or subprocess.run(["unshare", "--net", "--mount", "true"]).returncode:
        pytest.skip("starting Slurm needs root and namespaces")
    for program in ("sbatch", "slurmctld", "slurmd", "munged", "ip"):
        if not shutil.which(program, path=f"{os.environ['PATH']}:/usr/sbin"):
            pytest.skip(f"{program} is not installed; see .ci/setup/debian.sh")
    started = Cluster()
    yield started
    started.stop()
