"""Restricts every way of asking a container engine for GPUs to the GPUs that the job has leased."""

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from stoker.containers.arguments import CommandLine, CommandOption, read_fields, write_fields
from stoker.containers.gpu_numbers import by_host_numbers, renumbered
from stoker.gpu.device_nodes import DRI, drm_nodes, other_vendors_nodes, sees_every_nvidia_gpu
from stoker.gpu.model import Gpu
from stoker.gpu.visibility import BUS_ORDER, CUDA, HIP, NVIDIA, ORDER, ROCR, cuda_names, first_indices, split_devices

_AMD = "AMD_VISIBLE_DEVICES"
_KFD = "/dev/kfd"
_DRM_MAJOR, _NVIDIA_MAJOR = "226", "195"
_NVIDIA_CONTROL_MINORS = ("254", "255")


def given_variables(line: CommandLine, env: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that a command line passes to the container."""
    lines: list[str] = []
    for name in line.values("--env-file"):
        if os.path.isfile(name) and not name.startswith(("/dev/fd/", "/dev/stdin")):  # a pipe can be read only once
            with suppress(OSError):
                lines += map(str.lstrip, Path(name).read_text("utf-8-sig", "replace").splitlines())
    given = dict(env) if line.has("--env-host") else {}
    for name, equals, value in (entry.partition("=") for entry in (*lines, *line.values("-e", "--env"))):
        if equals or name in env:
            given[name] = value if equals else env[name]
    return given


def _host_path(option: CommandOption) -> str:
    """Return the path on the host that a device or mount option names."""
    if option.name == "--mount":
        path = next((value for key, value in read_fields(option.value or "") if key in ("src", "source")), "")
    else:
        path = (option.value or "").partition(":")[0] if option.name in ("--device", "-v", "--volume") else ""
    return os.path.realpath(path) if path.lstrip("/").startswith(("dev/dri", "dev/char")) and path[0] == "/" else path


def is_gpu_path(path: str) -> bool:
    return bool(re.fullmatch(r"/dev/(dri(/(renderD|card)\d+)?|nvidia\d+)", _host_path(CommandOption("--volume", path))))


class GpuOptionRewriter:
    """Rewrites the GPU options of one `create` or `run`."""

    def __init__(self, line: CommandLine, gpus: Sequence[Gpu], root: Path, kind: str, env: Mapping[str, str]) -> None:
        self.line = line
        self.root = root
        self.kind = kind
        self.env = env
        self.gpus = list(gpus)
        self.amd = [gpu for gpu in gpus if gpu.vendor == "amd"]
        self.nvidia = [gpu for gpu in gpus if gpu.vendor == "nvidia"]
        self.given = given_variables(line, env)
        self.privileged = line.has("--privileged")
        self.nodes: dict[str, str] = {}
        """The device files to pass, with their permissions."""
        self.requested: list[Gpu] | None = None
        """The NVIDIA GPUs that --gpus or a CDI name chose."""
        self.by_cdi = False
        self.warnings: list[str] = []

    def options(self) -> list[CommandOption]:
        """Return all of the command's options, restricted to the job's GPUs."""
        options = [new for option in self.line.options for new in self._rewrite(option)]
        if (self.given.get(_AMD) or "none") not in ("none", "void") or "amd" in self.line.values("--runtime"):
            self._pass_amd(self._choose(self.amd, self.given.get(_AMD, "all"), _AMD))
        if self.privileged and (self.gpus or any(map(self._exists, (_KFD, "/dev/nvidiactl")))):
            self.warnings.append(
                "--privileged opens every GPU of this machine to the container. Only visibility variables keep it to "
                "the job's GPUs; pass the devices that it needs in place of --privileged."
            )
        variables = self._nvidia_variables()
        if self.privileged:
            variables |= self._privileged_nvidia_variables() | self._privileged_amd_variables()
            if HIP in variables and CUDA in variables:  # as on the host, where ROCr's variable hides every AMD GPU
                variables[HIP] = variables[CUDA]
        else:
            passed = self.requested or [
                gpu for gpu in self.nvidia if gpu.id in split_devices(variables.get(NVIDIA, ""))
            ]
            inside = [gpu for gpu in self.gpus if gpu in passed or gpu.device in self.nodes]
            variables |= renumbered(self.given, self.env, self.gpus, inside)
        options = [
            option
            for option in options
            if option.name not in ("-e", "--env") or (option.value or "").partition("=")[0] not in {*variables, _AMD}
        ]
        options += (CommandOption("--device", self._device(node, access)) for node, access in self.nodes.items())
        return options + [CommandOption("--env", f"{name}={value}") for name, value in variables.items()]

    def _rewrite(self, option: CommandOption) -> list[CommandOption]:
        value, source = option.value or "", _host_path(option)
        permissions = re.search(r":([rwm]{1,3})$", value)
        access = permissions[1] if permissions and option.name == "--device" else ""
        if option.name == "--gpus":
            return self._rewrite_gpus(value)
        if option.name == "--device" and (cdi := re.fullmatch(r"([\w.]*nvidia|amd)\.com/gpu=(.*)", value)):
            return self._rewrite_cdi(*cdi.groups())
        if option.name == "--device-cgroup-rule":
            return self._rewrite_cgroup_rule(value)
        if source == DRI:
            self._pass_dri(access)
        elif is_gpu_path(source) and source not in other_vendors_nodes(self.root):
            self._pass_named(source, access)
        elif source == _KFD and option.name == "--device":
            self._pass_kfd(access)
        elif option != CommandOption("--runtime", "amd"):  # all that AMD's runtime does is to add the devices
            if option.name == "--device" and source.rstrip("/") == "/dev":
                self.warnings.append("--device /dev opens every GPU of this machine to the container.")
            return [option]
        return []

    def _exists(self, node: str) -> bool:
        return os.path.exists(self.root / node[1:])

    def _device(self, node: str, access: str) -> str:
        """Return the `--device` value for a node. It keeps its name, by which the drivers' libraries look for it."""
        source = self.root / node[1:]
        if source.is_file():  # under STOKER_SYSROOT a plain file counts as a device
            source = Path(node if os.path.exists(node) else os.devnull)
        return ":".join(filter(None, [str(source), "" if str(source) == node else node, access]))

    def _choose(self, gpus: list[Gpu], wanted: str, asked: str) -> list[Gpu]:
        """Return the GPUs that `wanted` selects. `asked` names the option in warnings.

        Indices count the job's own GPUs. An entry that names none of them gets the next GPU that is not yet chosen.
        """
        if not gpus:
            self._warn_if_no_gpus(asked)
        if wanted.strip() == "all":
            return gpus
        if named := by_host_numbers(wanted, gpus, is_inherited=wanted == self.env.get(CUDA)):
            return named
        known = {name: gpu for gpu in gpus for name in (gpu.id, gpu.board)}
        known |= {str(index): gpu for index, gpu in enumerate(gpus)}
        names = [entry.strip() for entry in wanted.split(",") if entry.strip()]
        chosen = list(dict.fromkeys(known[entry] for entry in names if entry in known))
        if gpus and (others := [entry for entry in names if entry not in known]):
            chosen += [gpu for gpu in gpus if gpu not in chosen][: len(others)]
            ids = ", ".join(gpu.id for gpu in chosen)
            self.warnings.append(f"{asked} names GPUs that are not this job's ({', '.join(others)}); it gets {ids}.")
        return chosen

    def _warn_if_no_gpus(self, asked: str) -> None:
        if not self.gpus:
            self.warnings.append(f"{asked} gives the container no GPU, since the job has leased none.")

    def _pass_kfd(self, access: str = "") -> None:
        if self.amd or self._exists(_KFD):
            self.nodes.setdefault(_KFD, access)

    def _pass_amd(self, gpus: list[Gpu]) -> None:
        if gpus:
            self._pass_kfd()
        self.nodes |= dict.fromkeys((gpu.device for gpu in gpus), "")

    def _pass_dri(self, access: str) -> None:
        nodes = [
            *(node for gpu in self.gpus for node in drm_nodes(self.root, gpu, "renderD")),
            *other_vendors_nodes(self.root),
        ]
        if not nodes:
            self._warn_if_no_gpus(DRI)
        self.nodes |= dict.fromkeys(nodes, access)

    def _pass_named(self, node: str, access: str) -> None:
        """Pass a device node that the workflow names, or one of the job's own in its place."""
        family = node.rstrip("0123456789")
        if family == "/dev/nvidia":
            own_nodes = [gpu.device for gpu in self.nvidia if gpu.device]
        else:
            own_nodes = [own for gpu in self.gpus for own in drm_nodes(self.root, gpu, os.path.basename(family))]
        if node not in own_nodes:
            taken = {*self.nodes, *map(_host_path, self.line.options)}
            spare = next((own for own in own_nodes if own not in taken), None)
            outcome = f"it gets {spare} in its place" if spare else "it is left out"
            self.warnings.append(f"{node} is not one of this job's GPUs; {outcome}.")
            if spare is None:
                return
            node = spare
        self.nodes[node] = access

    def _rewrite_cgroup_rule(self, rule: str) -> list[CommandOption]:
        """Restrict a cgroup rule. A container can create device files, so a rule for all minors opens every GPU."""
        match re.split(r"[\s:]+", rule.strip()):
            case ["c" | "a", major, minor, access] if major in (_DRM_MAJOR, _NVIDIA_MAJOR):
                if major == _DRM_MAJOR:
                    nodes = [node for gpu in self.gpus for node in drm_nodes(self.root, gpu, "renderD")]
                else:
                    nodes = [*(gpu.device for gpu in self.nvidia), *_NVIDIA_CONTROL_MINORS]
                minors = [own for own in re.findall(r"\d+", " ".join(nodes)) if minor in ("*", own)]
                return [CommandOption("--device-cgroup-rule", f"c {major}:{own} {access}") for own in minors]
            case ["c" | "a", "*", *_]:
                self.warnings.append(f"--device-cgroup-rule '{rule}' opens every GPU of this machine to the container.")
        return [CommandOption("--device-cgroup-rule", rule)]

    def _rewrite_gpus(self, value: str) -> list[CommandOption]:
        fields = read_fields(value)
        count = next((text or key for key, text in fields if key == "count" or not text), "")
        wanted = dict(fields).get("device", "")
        gpus = self.amd if dict(fields).get("driver") == "amd" else self.nvidia or self.amd
        if not wanted and count not in ("all", "-1"):
            if not (count or "1").isdecimal() or len(count) > 4:
                return [CommandOption("--gpus", value)]  # the engine refuses it, in its own words
            wanted = ",".join(map(str, range(int(count or "1"))))
        gpus = self._choose(gpus, wanted or "all", f"--gpus {value}")
        if gpus and gpus[0].vendor == "amd":
            self._pass_amd(gpus)
            return []
        if self.kind == "podman":
            return self._cdi_options("nvidia", gpus)
        self.requested = [*(self.requested or ()), *gpus]
        rest = [(key, text) for key, text in fields if text and key not in ("count", "device")]
        return [CommandOption("--gpus", write_fields([("device", _selectors(gpus)), *rest]))] if gpus else []

    def _rewrite_cdi(self, vendor: str, wanted: str) -> list[CommandOption]:
        gpus = self._choose(self.amd if vendor == "amd" else self.nvidia, wanted, f"{vendor}.com/gpu={wanted}")
        if vendor != "amd":
            return self._cdi_options(vendor, gpus)
        self._pass_amd(gpus)  # AMD's CDI indices need not follow ROCm's, and stand for no more than these nodes
        return []

    def _cdi_options(self, vendor: str, gpus: list[Gpu]) -> list[CommandOption]:
        new = [gpu for gpu in gpus if gpu not in (self.requested or ())]
        self.requested, self.by_cdi = [*(self.requested or ()), *new], True
        return [CommandOption("--device", f"{vendor}.com/gpu={gpu.selector}") for gpu in new]

    def _nvidia_variables(self) -> dict[str, str]:
        """Return NVIDIA_VISIBLE_DEVICES for the container.

        CUDA images set it to `all` themselves, and NVIDIA's runtime may be the engine's default.
        """
        wanted = self.given.get(NVIDIA, "all")
        by_runtime = any("nvidia" in runtime for runtime in self.line.values("--runtime"))
        if not (self.nvidia or by_runtime or NVIDIA in self.given or self._exists("/dev/nvidiactl")):
            return {}
        if self.requested is not None:
            visible = "void" if self.by_cdi else _selectors(self.requested)
        elif wanted in ("", "none", "void"):
            visible = wanted or "void"
        else:
            visible = _selectors(self._choose(self.nvidia, wanted, NVIDIA)) if self.nvidia or by_runtime else ""
        return {NVIDIA: visible or "none"}

    def _privileged_nvidia_variables(self) -> dict[str, str]:
        """Return CUDA's variables for a privileged container, which sees all GPUs and so uses the machine's numbers."""
        if self.amd or not (self.nvidia or self._exists("/dev/nvidiactl")) or self.given.get(CUDA) in ("", "-1"):
            return {}
        gpus = self.requested or self.nvidia
        chosen = self._choose(gpus, self.given.get(CUDA, "all"), CUDA) if gpus else []
        if any(gpu.name_on_machine for gpu in chosen):
            return {CUDA: _names_on_machine(chosen), ORDER: BUS_ORDER}
        if any(gpu.number is not None for gpu in chosen) and sees_every_nvidia_gpu(self.root):
            return {CUDA: ",".join(cuda_names(chosen)), ORDER: BUS_ORDER}
        return {CUDA: _selectors(chosen)}

    def _privileged_amd_variables(self) -> dict[str, str]:
        if not self._exists(_KFD):
            return {}
        wanted = self.given.get(ROCR)
        is_renumbered = any(gpu.name_on_machine for gpu in self.amd)
        if wanted is None or wanted != self.env.get(ROCR) or is_renumbered:  # the host's own value already holds there
            wanted = "all" if wanted is None else wanted
            wanted = _names_on_machine(self._choose(self.amd, wanted, ROCR)) if self.amd else ""
        return {ROCR: wanted} if HIP in self.given else {ROCR: wanted, HIP: first_indices(len(split_devices(wanted)))}


def _names_on_machine(gpus: Sequence[Gpu]) -> str:
    return ",".join(gpu.name_on_machine or gpu.selector for gpu in gpus)


def _selectors(gpus: Sequence[Gpu]) -> str:
    return ",".join(gpu.selector for gpu in gpus)
