"""Machines in network namespaces, connected to a hub with no way out. The namespaces end with their processes."""

import os
import shutil
import subprocess

import pytest

needs_namespaces = pytest.mark.skipif(
    os.geteuid() != 0 or not shutil.which("ip", path=f"{os.environ['PATH']}:/usr/sbin"),
    reason="network namespaces need root and iproute2",
)


class Namespace:
    def __init__(self):
        command = ["unshare", "--net", "sh", "-c", "echo; read -r _"]
        self.holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self.holder.stdout.readline(), "cannot make a network namespace"
        self.launcher = ["nsenter", f"--net=/proc/{self.holder.pid}/ns/net"]
        self.ip("link set lo up")

    def ip(self, *commands):
        env = os.environ | {"PATH": f"{os.environ['PATH']}:/usr/sbin"}
        subprocess.run([*self.launcher, "ip", "-batch", "-"], input="\n".join(commands), text=True, check=True, env=env)

    def close(self):
        self.holder.communicate()


class Network:
    def __init__(self):
        self.hub = Namespace()
        self.spokes = {}

    def add(self, name):
        """Return the machine's address, and a command that runs another there."""
        spoke = self.spokes[name] = Namespace()
        near, far = (f"192.0.2.{4 * len(self.spokes) + end}" for end in (1, 2))
        self.hub.ip(
            f"link add to-{name} type veth peer name uplink netns {spoke.holder.pid}",
            f"address add {near}/30 dev to-{name}",
            f"link set to-{name} up",
        )
        spoke.ip(f"address add {far}/30 dev uplink", "link set uplink up")
        return far, spoke.launcher

    def cut(self, name):
        """Packets are lost, and no connection is told."""
        self.spokes[name].ip("link set uplink down")

    def restore(self, name):
        self.spokes[name].ip("link set uplink up")

    def close(self):
        for namespace in (self.hub, *self.spokes.values()):
            namespace.close()
