"""`device_plugins.py FOLDER`: stand-ins for NVIDIA's and AMD's device plugins, for one node of a real kubelet.

They offer the GPUs of FOLDER/sysroot, which `hosts.amd_host` or `NvidiaHost` has laid out. As with the real ones, a
container then sees only its own GPUs: it gets a copy of that folder without the others.
"""

import re
import shutil
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import grpc

SOCKETS = Path("/var/lib/kubelet/device-plugins")
FOLDER = Path(sys.argv[1])
SYSROOT = FOLDER / "sysroot"


def message(*fields):
    """Encode a protobuf message whose fields are numbered from 1. Each is text, a message, or a list of them."""
    encoded = b""
    for number, values in enumerate(fields, 1):
        for value in values if isinstance(values, list) else [values]:
            data = value.encode() if isinstance(value, str) else value
            size = [len(data)] if len(data) < 128 else [len(data) & 127 | 128, len(data) >> 7]
            encoded += bytes([number << 3 | 2, *size]) + data
    return encoded


class Plugin:
    """A subclass has `resource`, `id_pattern`, `devices` and `keep_only`."""

    def named_in(self, request):
        return sorted(name.decode() for name in re.findall(self.id_pattern, request))

    def watch(self, request, context):
        reported = None
        while context.is_active():
            with suppress(OSError):  # a test is replacing the GPUs
                if (devices := self.devices()) != reported:
                    yield message([message(device, "Healthy") for device in devices])
                    reported = devices
            time.sleep(0.2)

    def prefer(self, request, context):
        """Prefer the first free GPUs. The request's last byte is their number."""
        return message(message(self.named_in(request)[: request[-1]]))

    def allocate(self, request, context):
        root = Path(tempfile.mkdtemp(dir="/run"), "sysroot")
        shutil.copytree(SYSROOT, root, symlinks=True)
        (root / "run/lock").mkdir(parents=True)
        (root / "run/lock").chmod(0o1777)
        for node in filter(Path.is_file, root.glob("dev/**/*")):
            node.chmod(0o666)
        variables = {"STOKER_SYSROOT": "/sysroot"} | self.keep_only(root, self.named_in(request))
        return message(message([message(*pair) for pair in variables.items()], message("/sysroot", str(root))))

    def serve(self):
        methods = {
            "GetDevicePluginOptions": grpc.unary_unary_rpc_method_handler(lambda *_: b"\x10\x01"),  # it has preferences
            "ListAndWatch": grpc.unary_stream_rpc_method_handler(self.watch),
            "GetPreferredAllocation": grpc.unary_unary_rpc_method_handler(self.prefer),
            "Allocate": grpc.unary_unary_rpc_method_handler(self.allocate),
        }
        handler = grpc.method_handlers_generic_handler("v1beta1.DevicePlugin", methods)
        self.server = grpc.server(ThreadPoolExecutor(3), [handler])
        self.server.add_insecure_port(f"unix://{self.socket}")
        self.server.start()
        with grpc.insecure_channel(f"unix://{SOCKETS}/kubelet.sock", [("grpc.default_authority", "node")]) as kubelet:
            register = kubelet.unary_unary("/v1beta1.Registration/Register")
            register(message("v1beta1", self.socket.name, self.resource), wait_for_ready=True)

    @property
    def socket(self):
        return SOCKETS / f"{type(self).__name__}.sock"


class Amd(Plugin):
    resource, id_pattern = "amd.com/gpu", rb"renderD\d{3}"

    def devices(self):
        return sorted(path.name for path in SYSROOT.glob("dev/dri/renderD*"))

    def keep_only(self, root, devices):
        for name in set(self.devices()) - set(devices):
            (root / "dev/dri" / name).unlink()
        return {}


class Nvidia(Plugin):
    resource, id_pattern = "nvidia.com/gpu", rb"GPU-[0-9a-f-]{36}"

    def devices(self):
        return sorted(path.read_text() for path in SYSROOT.glob("nvidia/*/uuid"))

    def keep_only(self, root, devices):
        """NVML numbers the GPUs that a container has from 0."""
        kept = 0
        for path in sorted(root.glob("nvidia/*/uuid")):
            if path.read_text() in devices:
                kept += 1
                path.parent.rename(root / f"nvidia/{100 * kept}")
            else:
                shutil.rmtree(path.parent)
        (root / "nvidia/0/count").write_text(str(kept))
        return {"NVIDIA_VISIBLE_DEVICES": ",".join(devices), "LD_LIBRARY_PATH": "/sysroot/driver"}


if __name__ == "__main__":
    plugins = [Amd(), Nvidia()]
    while True:  # a kubelet that starts removes the plugins' sockets, so that they register again
        for plugin in plugins:
            if (SOCKETS / "kubelet.sock").exists() and not plugin.socket.exists():
                if hasattr(plugin, "server"):
                    plugin.server.stop(0).wait()
                plugin.serve()
        time.sleep(0.3)
