"""Obtains the images that a job names: from the engine's store, a registry or a Dockerfile."""

import hashlib
import re
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from stoker.config.containers import qualify_image_name
from stoker.containers import engine as engines
from stoker.containers import logins
from stoker.containers.usage import ContainerUsage
from stoker.errors import MachineError, StokerError
from stoker.files import read_text
from stoker.worker.job_containers.engine_errors import engine_error
from stoker.worker.job_containers.runtime import ContainerRuntime
from stoker.worker.output.step_log import StepLog

_NAME = re.compile(
    r"([A-Za-z0-9.-]+(:\d+)?/|\[[0-9a-f:]+\](:\d+)?/)?[a-z0-9][a-z0-9._/-]*(:\w[\w.-]{0,127})?(@\w+:[0-9a-f]{32,})?"
)
_FROM = re.compile(r"^([ \t]*FROM[ \t]+(?:--\S+[ \t]+)*)(\S+)(?=(?:[ \t]+AS[ \t]+(\S+))?)", re.I | re.M)
_RETRY_DELAYS = (1, 3)


class ImageProvider:
    """Pulls and builds images, and writes the progress to one step's log."""

    def __init__(self, runtime: ContainerRuntime, log: StepLog, stop: Callable[[], object]) -> None:
        self._runtime = runtime
        self._log = log
        self._stop = stop

    def _map_name(self, written: str) -> str:
        """Apply `[containers.images]` to an image's name, and validate the result."""
        name = self._runtime.settings.image_for(written)
        if name != written:
            self._log.say(f"The image {written} is {name} here, by [containers.images]")
        if not _NAME.fullmatch(name):
            hint = "it is [registry/]name[:tag], in lower case; is an expression in it empty?"
            raise StokerError(f"'{name}' is not an image's name", hint)
        return name

    def _for_registry(self, name: str) -> str:
        """Return the name to pull. Podman has no default registry, so it needs the full name."""
        return qualify_image_name(name) if self._runtime.engine.kind == "podman" else name

    def get(self, written: str, login: tuple[str, str] | None = None, platform: str = "") -> str:
        """Pull an image if necessary, and return the name under which the engine has it."""
        known = self._runtime.images
        key = f"{written} {platform}"
        if key not in known:
            known[key] = self._obtain(
                self._map_name(written), qualify_image_name(written).partition("/")[0], login, platform
            )
            ContainerUsage(self._runtime.scope).note_image(self._runtime.engine, known[key])
        return known[key]

    def _obtain(self, name: str, original_registry: str, login: tuple[str, str] | None, platform: str) -> str:
        policy, local = self._runtime.settings.pull, self._runtime.inspect(name, "image")
        # An image that was built here has no digest, except under Podman's own stand-in for a registry.
        from_registry = any(not digest.startswith("localhost/") for digest in local.get("RepoDigests") or ())
        if local and (policy != "always" or "@" in name or not from_registry):
            return name
        if policy == "never":
            raise MachineError(
                f'the image {name} is not on this machine, and pull = "never" is set', "pull or build it"
            )
        registry = qualify_image_name(name).partition("/")[0]
        try:
            # A password for one registry is not sent to its mirror.
            self._pull(name, registry, login if registry == original_registry else None, platform, retry=not local)
        except StokerError as error:
            if not local:
                raise
            self._log.annotate("warning", f"The copy of {name} that this machine has is used: {error.message}")
            return name
        return self._for_registry(name)

    def _pull(self, name: str, registry: str, login: tuple[str, str] | None, platform: str, retry: bool) -> None:
        runtime = self._runtime
        args = ["pull", f"--platform={platform}"] if platform else ["pull"]
        args.append(self._for_registry(name))
        credentials = login or (runtime.github_login if registry == "ghcr.io" else None)
        with tempfile.TemporaryDirectory(dir=runtime.scope.folder) as folder:
            engine = runtime.engine
            if credentials:  # they apply to this pull only, as on GitHub
                temporary_scope = replace(runtime.scope, folder=folder, home=None)
                engine = logins.with_private_logins(
                    engines.ContainerEngine(engine.kind, engine.program), temporary_scope
                )
                try:
                    logins.login(engine, registry, *credentials)
                except logins.LoginError as error:
                    if login and isinstance(engine_error("", error.engine_output, StokerError), MachineError):
                        raise MachineError(error.message) from None
                    if login:
                        raise
                except StokerError:
                    if login:  # a failed login with the job's own token is ignored, since a public image needs none
                        raise
            delays = list(_RETRY_DELAYS) if retry and engine.kind == "docker" else []  # Podman tries again by itself
            while (output := runtime.stream(engine, args, self._log, self._stop)) is not None:
                failure = engine_error(f"cannot pull {name}", output, StokerError)
                if not delays or not isinstance(failure, MachineError):
                    raise failure
                time.sleep(delays.pop(0))

    def _map_base_images(self, text: str) -> str:
        """Return a Dockerfile's text with its base images mapped to this machine's names for them."""
        stages = {"scratch"}

        def base(match: re.Match[str]) -> str:
            name = match[2]
            if name.lower() not in stages and _NAME.fullmatch(name):
                name = self._map_name(name)
                if name != self._for_registry(name) and not self._runtime.inspect(name, "image"):
                    name = self._for_registry(name)
                ContainerUsage(self._runtime.scope).note_image(self._runtime.engine, name)
            stages.add((match[3] or "").lower())
            return match[1] + name

        return _FROM.sub(base, text)

    def build(self, dockerfile: Path, action: str) -> str:
        """Build an action's image and return its id.

        The tag is the same in every run, so that the engine keeps the layers.
        """
        runtime = self._runtime
        tag = f"localhost/stoker-action:{hashlib.sha256(action.encode()).hexdigest()[:16]}"
        with tempfile.TemporaryDirectory(dir=runtime.scope.folder) as folder:
            file, text = dockerfile, read_text(dockerfile)
            mapped = self._map_base_images(text)
            if mapped != text:
                file = Path(folder, "Dockerfile")
                file.write_text(mapped, encoding="utf-8")
            args = ["build", "--force-rm", f"--tag={tag}", f"--iidfile={folder}/id", f"--file={file}"]
            self._log.say(f"##[group]Building {dockerfile.name}")
            output = runtime.stream(runtime.engine, [*args, str(dockerfile.parent)], self._log, self._stop)
            self._log.say("##[endgroup]")
            if output is not None:
                raise engine_error("cannot build the action's image", output, StokerError)
            return Path(folder, "id").read_text().strip()
