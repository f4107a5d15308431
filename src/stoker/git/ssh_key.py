"""The files and the ssh command with which git uses a key that a checkout step gives."""

from pathlib import Path

from msgspec import Struct

_GITHUB_HOST_KEY = "github.com ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIOMqqnkVzrm0SdG6UOoqKLsabgH5C9okWi0dh2l9GKJl"
"""GitHub publishes this key, and actions/checkout trusts github.com without being told to."""
_OPTIONS = "BatchMode=yes CheckHostIP=no ControlPath=none IdentitiesOnly=yes IdentityAgent=none".split()


class SshKey(Struct, frozen=True):
    """A private key, and the hosts to trust with it. Unless it is `strict`, any host is trusted."""

    text: str
    known_hosts: str
    strict: bool

    def write(self, folder: Path) -> None:
        (folder / "key").touch(0o600)
        (folder / "key").write_text(f"{self.text.strip()}\n")
        (folder / "known_hosts").write_text(f"{self.known_hosts}\n{_GITHUB_HOST_KEY}\n")

    def command(self, folder: str) -> str:
        """Return the shell command for ssh. `folder` names the files' folder, as it is written in double quotes."""
        options = [*_OPTIONS, f"StrictHostKeyChecking={'yes' if self.strict else 'no'}"]
        options.append(f'''"UserKnownHostsFile='{folder}/known_hosts' ~/.ssh/known_hosts"''')
        return f'ssh -i "{folder}/key" ' + " ".join(f"-o {option}" for option in options)
