"""A real sshd for the user who runs the tests, with keys, a home folder and a stand-in machine of its own."""

import getpass
import os
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from support.box import until

SSHD = shutil.which("sshd", path=f"{os.environ['PATH']}:/usr/sbin")
PATH = "/usr/bin:/bin"
needs_sshd = pytest.mark.skipif(not (SSHD and shutil.which("ssh")), reason="OpenSSH's server or client is missing")


def keygen(path):
    """Create a key pair, and return the public key."""
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", "", "-f", path], check=True)
    return Path(f"{path}.pub").read_text().strip()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


class Sshd:
    """Logins get `home` as HOME and `host` as STOKER_SYSROOT, a bare Python before `path`, and whatever `env` adds.

    `authorized` is a public key that may log in besides `key`. `launcher` is a command that runs the daemon. With
    `versions`, a folder, the machine shares its installations of Stoker with others, which saves a second.
    """

    def __init__(
        self, top, env=None, authorized="", address="127.0.0.1", port=None, launcher=(), versions=None, path=PATH
    ):
        self.top, self.address, self.port, self.launcher = top, address, port or free_port(), launcher
        self.home, self.host, self.bin, self.key = (top / name for name in ("home", "host", "bin", "key"))
        self.store = self.home / ".local/share/stoker"
        for folder in (self.home, self.host, self.bin):
            folder.mkdir(parents=True, exist_ok=True)
        if versions:
            self.store.mkdir(parents=True)
            (self.store / "versions").symlink_to(versions)
        (self.bin / "python3").symlink_to(os.path.realpath(sys.executable))
        self.host_key = keygen(top / "host_key")
        (top / "authorized").write_text(f"{keygen(self.key)}\n{authorized}\n")
        (top / "known_hosts").write_text(f"[{address}]:{self.port} {self.host_key}\n")
        env = {"HOME": self.home, "STOKER_SYSROOT": self.host, "PATH": f"{self.bin}:{path}"} | (env or {})
        self.env = {name: str(value) for name, value in env.items()}
        (top / "sshd_config").write_text(
            f"ListenAddress {address}:{self.port}\nHostKey {top}/host_key\n"
            f"AuthorizedKeysFile {top}/authorized {self.home}/.ssh/authorized_keys\n"
            "PidFile none\nStrictModes no\nUsePAM no\nPermitUserRC no\nPasswordAuthentication no\n"
            "KbdInteractiveAuthentication no\nKexAlgorithms curve25519-sha256\n"
            f"""SetEnv {" ".join(f'"{name}={value}"' for name, value in env.items())}\n"""
        )
        self.start()

    def start(self):
        if os.geteuid() == 0:
            os.makedirs("/run/sshd", exist_ok=True)
        with (log := self.top / "log").open("w") as errors:
            command = [*self.launcher, SSHD, "-D", "-e", "-f", self.top / "sshd_config"]
            self.process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=errors, stderr=errors)
        until(lambda: "Server listening" in log.read_text() or self.process.poll() is not None, "sshd")
        assert self.process.poll() is None, log.read_text()

    @property
    def logins(self):
        return (self.top / "log").read_text().count("Accepted publickey")

    def entry(self, name):
        """Return this host's entry for an ssh_config file."""
        return (
            f"Host {name}\nHostName {self.address}\nPort {self.port}\nUser {getpass.getuser()}\n"
            f"IdentityFile {self.key}\nIdentitiesOnly yes\nUserKnownHostsFile {self.top}/known_hosts\n"
        )

    def processes(self):
        """Return the running processes that its logins have started."""
        found, mark = [], f"STOKER_SYSROOT={self.host}".encode()
        for path in Path("/proc").glob("[0-9]*/environ"):
            with suppress(OSError):
                if mark in path.read_bytes().split(b"\0"):
                    found.append(int(path.parent.name))
        return found

    def named(self, name):
        """Return its processes of that name, such as stoker-agent."""
        found = []
        for pid in self.processes():
            with suppress(OSError):
                if Path(f"/proc/{pid}/comm").read_text().strip() == name:
                    found.append(pid)
        return found

    def freeze(self):
        """Stop the daemon, its logins and all that they started, which to a client looks like a cut cable."""
        for pid in [self.process.pid, *self.processes()]:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGSTOP)

    def stop(self):
        """Kill, as a power cut would, the daemon, its logins, and all that they started."""
        self.process.kill()
        self.process.wait()
        while left := self.processes():
            for pid in left:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)


def know_hosts(box, hosts):
    """Give the box's user an ssh_config that names these. ssh itself looks for one in the real home alone."""
    path = box.write(".ssh/config", "".join(sshd.entry(name) for name, sshd in hosts.items()), box.home)
    box.command("ssh", f'exec {shutil.which("ssh")} -F {path} "$@"')
    return path
