"""Rewrites one call of a container engine so that it affects the job's own containers and no others."""

import json
import os
import re
from collections.abc import Mapping, Sequence

from msgspec import Struct

from stoker.containers import engine_records, logins, runner_containers
from stoker.containers.arguments import CommandLine, CommandOption, split
from stoker.containers.creation import SWITCHES, confine
from stoker.containers.engine import ContainerEngine
from stoker.containers.gpu_devices import given_variables
from stoker.containers.gpu_numbers import gpus_inside, renumbered
from stoker.containers.job_scope import ContainerScope
from stoker.containers.names import BUILT_IN_NETWORKS, NameResolver
from stoker.containers.sandboxed import MountTranslator
from stoker.gpu.visibility import CUDA, NVIDIA, ROCR


class RewrittenCall(Struct):
    """The arguments to run in place of a step's call, and the warnings to show."""

    args: list[str] | None
    """None if nothing is left to do."""
    warnings: list[str] = []
    shows_names: bool = False
    """Whether the output is the engine's own, so that the job's suffix must be removed from it."""


class VerbRules(Struct, frozen=True):
    """How to treat a subcommand whose operands are containers, networks or pods."""

    switches: str = ""
    """Its options that take no value, in Docker or Podman."""
    changes: bool = False
    first_only: bool = False
    shows_names: bool = True


_VERBS = {
    "attach": VerbRules("--no-stdin --sig-proxy", shows_names=False),
    "commit": VerbRules("-p --pause --no-pause -q --quiet -s --squash --include-volumes", first_only=True),
    "diff": VerbRules(),
    "exec": VerbRules("-d --detach -i --interactive --privileged -t --tty", first_only=True, shows_names=False),
    "export": VerbRules(shows_names=False),
    "exists": VerbRules("--external"),
    "inspect": VerbRules("-s --size -v --verbose"),
    "kill": VerbRules(changes=True),
    "logs": VerbRules("--color --details -f --follow --names -t --timestamps", shows_names=False),
    "pause": VerbRules(changes=True),
    "port": VerbRules(first_only=True),
    "rename": VerbRules(changes=True, first_only=True),
    "restart": VerbRules("--running", changes=True),
    "rm": VerbRules("--depend -f --force -i --ignore --link --storage -v --volumes", changes=True),
    "start": VerbRules("--attach -i --interactive --sig-proxy", changes=True),
    "stats": VerbRules("--no-reset --no-stream --no-trunc"),
    "stop": VerbRules("-i --ignore", changes=True),
    "top": VerbRules(first_only=True),
    "unpause": VerbRules(changes=True),
    "update": VerbRules(changes=True),
    "wait": VerbRules("--ignore"),
}
_RUNNERS_NETWORK = re.compile(r"github_network_[0-9a-f]{32}")
"""A network of GitHub's runner keeps its name, which is unique already, since `job.container.network` gives it out."""
_GROUPS = ("container", "image", "network", "pod", "system", "volume")
_ALIASES = {"list": "ls", "ps": "ls", "remove": "rm"}
_LATEST = ("-l", "--latest")
_LISTING_SWITCHES = """-a --all --cluster --ctr-ids --ctr-names --ctr-status --external -l --latest
    --namespace --no-trunc --noheading --ns -p --pod -q --quiet -s --size --stream --sync""".split()
_PRUNE_SWITCHES = "-a --all --build --build-cache --external -f --force --volumes".split()
_NETWORK_SWITCHES = "--attachable --config-only --disable-dns --ignore --ingress --internal --ipv4 --ipv6".split()
_RMI_SWITCHES = "-a --all -f --force -i --ignore --no-prune".split()
_LOGIN_SWITCHES = "-a --all --get-login --password-stdin --tls-verify -v --verbose".split()


class CommandRewriter:
    """Rewrites Docker's and Podman's subcommands for one job."""

    def __init__(self, scope: ContainerScope, engine: ContainerEngine, env: Mapping[str, str] = os.environ) -> None:
        """`env` is the caller's environment, from which a bare `-e NAME` takes its value."""
        self.env = env
        self.scope = scope
        self.engine = engine
        self.names = NameResolver(scope, engine)
        self.own = CommandOption("--filter", f"label={scope.label}")

    def rewrite(self, args: Sequence[str]) -> RewrittenCall:
        """Rewrite a call. `args` start at the subcommand."""
        grouped = args[0] in _GROUPS and len(args) > 1
        length = 2 if grouped else 1
        head, rest = list(args[:length]), args[length:]
        if head == ["system", "prune"] and self.engine.kind == "podman":  # that would prune pods past any filter
            head, rest = (
                ["container", "prune"],
                CommandLine(split(rest, _PRUNE_SWITCHES).named("-f", "--force", "--filter"), []).words(),
            )
        call = self._dispatch(head[0] if grouped else "", _ALIASES.get(head[-1], head[-1]), rest)
        call.args = None if call.args is None else head + call.args
        call.warnings += self.names.warnings
        return call

    def _dispatch(self, group: str, verb: str, args: Sequence[str]) -> RewrittenCall:
        kind = group or "container"
        match kind, verb:
            case ("container", "run" | "create") | ("pod", "create"):
                self.scope.register(self.engine)
                confined, warnings = confine(args, self.scope, self.engine, self.env, kind)
                translator = MountTranslator(self.engine)
                return RewrittenCall(translator.arguments(confined, SWITCHES), warnings + translator.warnings)
            case "network" | "volume", "create":
                if kind == "volume":
                    args = MountTranslator(self.engine).arguments(args, _NETWORK_SWITCHES, mixed=True)
                return self._create(kind, split(args, _NETWORK_SWITCHES, mixed=True))
            case "container" | "network" | "pod", "ls":
                switches = _LISTING_SWITCHES if kind == "container" else [*_LISTING_SWITCHES, "-n"]
                return self._list(kind, split(args, switches, mixed=True))
            case "container" | "system", "events":
                return self._events(split(args, _LISTING_SWITCHES, mixed=True))
            case _, "prune":
                return self._prune(kind, split(args, _PRUNE_SWITCHES, mixed=True))
            case "container", "login" | "logout":
                logins.bypass_keychain(self.engine, "".join(split(args, _LOGIN_SWITCHES, mixed=True).operands[:1]))
            case "container", "cp":
                return self._copy(split(args, "-a --archive -L --follow-link --overwrite -q --quiet".split(), True))
            case "container" | "image", "build":
                return RewrittenCall(self._build(list(args)))
            case "network", "connect" | "disconnect":
                return self._connect(verb, split(args, ("-f", "--force"), mixed=True))
            case "volume", "rm":
                return self._remove_volumes(split(args, ("-a", "--all", "-f", "--force"), mixed=True))
            case ("container", "rmi") | ("image", "rm") if self.engine.kind == "podman":
                return RewrittenCall(self._drop_force(split(args, _RMI_SWITCHES, mixed=True)).words())
            case "container" | "network" | "pod", _ if verb in _VERBS:
                return self._rewrite_operands(group, verb, args)
            case "system", "reset":
                return RewrittenCall(None, ["'system reset' would remove what is not this job's, so it is left out."])
        return RewrittenCall(list(args))

    def _create(self, kind: str, line: CommandLine) -> RewrittenCall:
        """Rewrite `network create` or `volume create`.

        A volume keeps its name and outlives the job, since workflows use named volumes as caches.
        """
        own = [name if _RUNNERS_NETWORK.fullmatch(name) else self.scope.adopt(kind, name) for name in line.operands]
        if kind == "network":
            self.scope.register(self.engine)
            line.operands = own
            line.options.append(CommandOption("--label", self.scope.label))
        return RewrittenCall(line.words(), shows_names=True)

    def _filter(self, kind: str, option: CommandOption) -> CommandOption:
        """Translate the names in a `--filter` option."""
        if option.name not in ("-f", "--filter") or not option.value:
            return option
        key, _, value = option.value.partition("=")
        if key == "name":  # a regular expression
            before = r"(?<!\\)(?=\$)" if "[" in value else r"(?<!\\)(?=[$-])"  # Compose puts the suffix in the middle
            value = re.sub(before, f"({self.scope.suffix})?", value)
        elif key == "label" and value.startswith("com.docker.compose.project="):
            value = self.scope.name(value)
        elif key in ("before", "since", "container"):
            value = self.names.resolve(kind, value)
        elif key in ("network", "pod"):
            value = self.names.resolve(key, value)
        else:
            return option
        return CommandOption(option.name, f"{key}={value}")

    def _list(self, kind: str, line: CommandLine) -> RewrittenCall:
        line.options = [*(self._filter(kind, option) for option in line.options), self.own]
        return RewrittenCall(line.words(), shows_names=True)

    def _events(self, line: CommandLine) -> RewrittenCall:
        line.options = [self._filter("container", option) for option in line.options]
        return RewrittenCall(line.words(), shows_names=True)

    def _prune(self, kind: str, line: CommandLine) -> RewrittenCall:
        if kind == "pod":  # it takes no filter
            return RewrittenCall(None, ["'pod prune' would remove pods that are not this job's, so it is left out."])
        if kind != "image" or line.has("-a", "--all"):  # an image with no name belongs to no job
            line.options.append(self.own)
        return RewrittenCall(line.words())

    def _copy(self, line: CommandLine) -> RewrittenCall:
        for index, operand in enumerate(line.operands):
            container, colon, path = operand.partition(":")
            if colon and not operand.startswith(("/", ".")):
                line.operands[index] = f"{self.names.resolve('container', container)}:{path}"
        return RewrittenCall(line.words())

    def _build(self, args: list[str]) -> list[str]:
        for index, word in enumerate(args):
            flag, _, name = word.partition("=") if "=" in word else ("".join(args[index - 1 : index]), "", word)
            if flag == "--network" and self.scope.has("network", name):
                args[index] += self.scope.suffix
            elif flag in ("-v", "--volume"):  # Podman's
                source = name.partition(":")[0]
                args[index] = word.replace(source, MountTranslator(self.engine).source(source), 1)
        return args

    def _connect(self, verb: str, line: CommandLine) -> RewrittenCall:
        if len(line.operands) == 2:
            network, container = line.operands
            if verb == "connect" and network not in BUILT_IN_NETWORKS and self.scope.has("container", container):
                line.options.append(CommandOption("--alias", container))
            line.operands = [self.names.resolve("network", network), self.names.resolve("container", container, True)]
        return RewrittenCall(line.words(), shows_names=True)

    def _remove_volumes(self, line: CommandLine) -> RewrittenCall:
        if line.has("-a", "--all"):
            line.operands = self.engine.list_words("volume", "ls", "--quiet")
            line.options = line.named("-f", "--force")
        elif not line.operands:
            return RewrittenCall(line.words())
        others = [
            name
            for name in line.operands
            if not self.scope.has("volume", name)
            and (found := self.names.find("volume", name))
            and not self.names.is_own("volume", found)
        ]
        line.operands = [name for name in line.operands if name not in others]
        warnings = [f"The volume {name} is not this job's, so it is left alone." for name in others]
        return RewrittenCall(self._drop_force(line).words() if line.operands else None, warnings)

    def _drop_force(self, line: CommandLine) -> CommandLine:
        """Drop Podman's `--force`, which would also remove other people's containers that use the image or volume."""
        if self.engine.kind == "podman" and line.has("-f", "--force") and self.names.has_others("container"):
            line.options = [option for option in line.options if option not in line.named("-f", "--force")]
        return line

    def _rewrite_operands(self, group: str, name: str, args: Sequence[str]) -> RewrittenCall:
        """Rewrite one of the subcommands in `_VERBS`."""
        kind, verb = group or "container", _VERBS[name]
        podman = self.engine.kind == "podman"
        switches = [*verb.switches.split(), "--all", *_LATEST]
        if podman and name == "logs":
            switches.append("-n")
        line = split(args, switches if name == "commit" else [*switches, "-a"], mixed=name not in ("exec", "top"))
        if (name == "stats" and not line.operands) or (podman and self._selector_options(name, line)):
            if not self._expand_selectors(kind, name, line):
                return RewrittenCall(None)
        elif name == "inspect" and not group:
            line.operands = [self._resolve_any(operand, line.values("--type", "-t")) for operand in line.operands]
        else:
            count = 1 if verb.first_only else len(line.operands)
            line.operands[:count] = [self.names.resolve(kind, word, verb.changes) for word in line.operands[:count]]
            if name == "exec" and line.operands:
                line.options = logins.without_host_logins(line.options, self.scope, self.env)
                self._renumber(line)
                runner_containers.adapt_exec(line, self.scope, self.engine, self.env)
            if name == "commit" and line.operands:
                line.options[:0] = self._commit_changes(line.operands[0])
            if name == "rename":
                line.operands[1:] = [self.scope.adopt(kind, new) for new in line.operands[1:]]
        attached = name == "start" and line.has("-a", "--attach", "-i", "--interactive")
        return RewrittenCall(line.words(), shows_names=verb.shows_names and not attached)

    def _renumber(self, line: CommandLine) -> None:
        """Translate the host's GPU numbers for `exec`, since the container numbers its own GPUs from 0."""
        given = given_variables(line, self.env)
        if self.scope.gpus and given.keys() & {CUDA, ROCR}:
            inspected = self.engine.run("container", "inspect", line.operands[0])
            if (
                inspected.returncode == 0
                and not (description := json.loads(inspected.stdout)[0])["HostConfig"]["Privileged"]
            ):
                variables = renumbered(given, self.env, self.scope.gpus, gpus_inside(description, self.scope.gpus))
                line.options += (CommandOption("--env", f"{name}={value}") for name, value in variables.items())

    def _commit_changes(self, container: str) -> list[CommandOption]:
        """Return the options for `commit` that keep the job's label and this machine's GPUs out of the image."""
        changes = [f'LABEL {engine_records.LABEL}=""']
        listing = "{{range .Config.Env}}{{println .}}{{end}}"
        image, *given = self.engine.run(
            "container", "inspect", "-f", f"{{{{.Image}}}} {listing}", container
        ).stdout.split() or [""]
        if any(entry.startswith(f"{NVIDIA}=") for entry in given):
            original = self.engine.list_words("image", "inspect", "-f", listing, image)
            changes.append(
                "ENV " + next((word for word in original if word.startswith(f"{NVIDIA}=")), f"{NVIDIA}=void")
            )
        return [CommandOption("--change", change) for change in changes]

    @staticmethod
    def _selector_options(verb: str, line: CommandLine) -> list[CommandOption]:
        """Return those of Podman's options that select containers in place of operands."""
        names = ["--all", "--filter", *_LATEST]
        if verb not in ("commit", "start"):
            names.append("-a")
        if verb in ("pause", "restart", "start", "stop", "unpause"):
            names.append("-f")
        return [option for option in line.named(*names) if option.name not in line.switches or option.is_on]

    def _expand_selectors(self, kind: str, verb: str, line: CommandLine) -> bool:
        """Replace "all" or "the latest" with the job's own containers or pods. Return whether there are any."""
        selectors = self._selector_options(verb, line)
        filters = [self._filter(kind, option) for option in selectors if option.name in ("-f", "--filter")]
        if verb == "unpause":
            filters.append(CommandOption("--filter", "status=paused"))
        running = verb in ("kill", "pause", "port", "stats") or line.has("--running")
        listing = [kind, "ps"]
        if kind == "container":
            listing = ["ps"] if running else ["ps", "--all"]
        chosen = self.engine.list_words(*listing, "--quiet", *CommandLine([*filters, self.own], []).words())
        line.operands[:0] = chosen[:1] if line.has(*_LATEST) else chosen
        line.options = [option for option in line.options if option not in selectors and option.name != "--running"]
        return bool(chosen)

    def _resolve_any(self, reference: str, types: list[str]) -> str:
        """Resolve an operand of a bare `inspect`, which also takes images, volumes and networks."""
        for kind in types or ("container", "network", "pod"):
            if kind != "volume" and self.scope.has(kind, reference):
                return self.scope.name(reference)
        return self.names.resolve("container", reference) if types in ([], ["container"]) else reference
