"""The part of `stoker github-app` that is about an App for GitHub's own runners."""

from pathlib import Path

from msgspec import Struct

from stoker.config.additions import format_tables
from stoker.errors import StokerError
from stoker.github.registration.manifest import Manifest, build_runner_manifest
from stoker.github.scale_sets.permissions import option_permissions
from stoker.github.scale_sets.target import Target, parse_target
from stoker.wording import one_line


class RunnerApp(Struct, frozen=True):
    """An App that only manages the runners of an organisation or a repository."""

    target: Target
    rerun_lost: bool
    comment: bool

    def manifest(self, name: str, added_permissions: tuple[str, ...]) -> Manifest:
        needed = {**self.target.permissions, **option_permissions(self.rerun_lost, self.comment)}
        return build_runner_manifest(name, self.target.url, needed, added_permissions)

    def next_steps(self, install_url: str, path: Path) -> list[str]:
        options = {"rerun_lost": self.rerun_lost, "comment": self.comment}
        keys: dict[str, str | int] = {"url": self.target.url}
        keys |= {name: True for name, is_wanted in options.items() if is_wanted}
        table = format_tables({"scale_sets.gpu": keys})
        return [
            f"Install the App on {self.target.name}: {one_line(install_url)}",
            f"Add a table like this to {path} for each 'runs-on' label. "
            f"Then check it with 'stoker doctor', and start 'stoker serve'.\n\n{table}",
        ]


def runner_target(server_url: str, organisation: str, repository: str) -> Target:
    """Return whose runners the App will manage. A private App can be installed only where its owner is."""
    if not (organisation or repository):
        raise StokerError("--runners needs to know whose runners they are", "add --org NAME or --repo OWNER/NAME")
    if repository and repository.strip("/").count("/") != 1:
        raise StokerError(f"--repo: {repository[:100]!r} is not a repository's name", "write it as OWNER/NAME")
    target = parse_target(f"{server_url}/{repository or organisation}")
    if organisation and target.owner.lower() != organisation.lower():
        raise StokerError(f"an App of {organisation} cannot be installed on {target.name}", "give its owner as --org")
    return target
