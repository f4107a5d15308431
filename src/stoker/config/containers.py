"""The `[containers]` table of `stoker.toml`."""

import re
from typing import Annotated, Literal

from msgspec import Meta

from stoker.config.table import ConfigTable

DOCKER_HUB = "docker.io"


class ContainersConfig(ConfigTable, frozen=True):
    """The `[containers]` table: the container engine, the pull policy and image replacements."""

    engine: Literal["docker", "podman"] | None = None
    pull: Literal["always", "missing", "never"] = "always"
    socket: bool = True
    images: dict[str, Annotated[str, Meta(pattern=r"^[^\s-]\S*$")]] = {}

    def image_for(self, name: str) -> str:
        """Return the image to use in place of `name`, which is `name` itself if no key of `images` matches.

        The exact name wins over its repository, the repository over a pattern, and a closer pattern over a looser one.
        """
        full = qualify_image_name(name)
        repository = re.sub(r":[^/]*$", "", full.partition("@")[0])
        exact = {qualify_image_name(key): value for key, value in self.images.items() if "*" not in key}
        for spelling in (full, f"{full}:latest", repository):
            if spelling in exact:
                return exact[spelling]
        short = full.removeprefix(f"{DOCKER_HUB}/")
        matches = []
        for key, target in self.images.items():
            if "*" not in key:
                continue
            pattern = "(.*)".join(map(re.escape, key.split("*")))
            for spelling in (full, short, name):
                if match := re.fullmatch(pattern, spelling):
                    matches.append((match.groups(), target))
        parts, target = min(matches, key=lambda found: sum(map(len, found[0])), default=((), name))
        for part in parts:
            target = target.replace("*", part, 1)
        return target


def qualify_image_name(name: str) -> str:
    """Expand an image name as Docker does: `ubuntu` becomes `docker.io/library/ubuntu`."""
    first, slash, rest = name.partition("/")
    if not slash or not ("." in first or ":" in first or first == "localhost"):
        first, rest = DOCKER_HUB, name
    return f"{first}/library/{rest}" if first == DOCKER_HUB and "/" not in rest else f"{first}/{rest}"
