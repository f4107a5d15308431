"""A real Kubernetes cluster of two nodes, in namespaces of its own, with no registry, no DNS and no route out.

Stoker runs outside, as on a laptop. It reaches only the API server, through a port of the loopback interface, and has
only the rights of contrib/kubernetes/pool.yaml. An idle cluster still uses the processor, so the tests that need one
run first and together, and it is stopped after the last of them.
"""

import hashlib
import importlib.util
import io
import json
import os
import shutil
import socket
import ssl
import subprocess
import sys
import tarfile
import tempfile
import threading
from contextlib import contextmanager, suppress
from pathlib import Path
from textwrap import dedent

import httpx
import pytest
import yaml
from support import images
from support.box import IN_SANDBOX, PATIENCE, until
from support.hosts import amd_host, vanish
from support.networks import entered
from support.pools import PoolUnderTest
from support.shared import ROOT

from stoker.sandbox import relay

PREFIX = ROOT / ".tools/kubernetes"
MANIFESTS = ROOT / "contrib/kubernetes"
NAMESPACE = "stoker-jobs"
IN_NAMESPACE = f"/api/v1/namespaces/{NAMESPACE}"
PODS, JOBS = f"{IN_NAMESPACE}/pods", f"/apis/batch/v1/namespaces/{NAMESPACE}/jobs"
NODES = {"east": "10.77.0.1", "west": "10.77.1.1"}
SMALL, FULL, PAUSE = "stoker-test/small:1", "stoker-test/full:1", "stoker-test/pause:1"
MI210 = {"amd.com/gpu.device-id": "740f", "amd.com/gpu.product-name": "AMD_Instinct_MI210"}
H100 = {"nvidia.com/gpu.product": "NVIDIA-H100-80GB-HBM3"} | {
    "nvidia.com/gpu.compute.major": "9",
    "nvidia.com/gpu.compute.minor": "0",
}
_USER = "system:serviceaccount:stoker:stoker"
_CGROUPS = Path("/sys/fs/cgroup")
_CONTROLLERS = {"cpu", "cpuacct", "cpuset", "memory", "devices", "freezer", "blkio", "pids", "name=systemd"}
_CONTAINERD = """
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt", "io.containerd.snapshotter.v1.aufs"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{pause}"
restrict_oom_score_adj = true
disable_apparmor = true
cni = {{ bin_dir = "{prefix}/lib/cni", conf_dir = "{folder}/cni" }}
"""
_KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    "protectKernelDefaults": True,  # it stops, instead of writing a sysctl
    "makeIPTablesUtilChains": False,
    "cgroupsPerQOS": False,  # the two nodes would remove each other's
    "enforceNodeAllocatable": [],
    "localStorageCapacityIsolation": False,
    "evictionHard": {"memory.available": "0%"},
    "imageGCHighThresholdPercent": 100,
    "failSwapOn": False,
    "oomScoreAdj": 0,
    "healthzPort": 0,
    "resolvConf": "",
    "nodeStatusUpdateFrequency": "1s",
    "nodeStatusReportFrequency": "5m",
}


def _pause(root):
    root.mkdir()
    shutil.copy(shutil.which("catatonit"), root)


def _image_archive(path, name, layer, command):
    """Write an image of one layer, as `docker save` would."""
    data = layer.read_bytes()
    config = {
        "os": "linux",
        "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[os.uname().machine],
        "config": {"Env": [f"PATH={images.SYSTEM_PATH}"], "Cmd": command},
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(data).hexdigest()}"]},
    }
    manifest = [{"Config": "config.json", "RepoTags": [name], "Layers": ["layer.tar"]}]
    files = {"manifest.json": json.dumps(manifest).encode(), "config.json": json.dumps(config).encode()}
    with tarfile.open(path, "w") as archive:
        for file, content in (files | {"layer.tar": data}).items():
            member = tarfile.TarInfo(file)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))


def _own_cgroups():
    """Return this process's cgroup in each hierarchy that the kubelet uses."""
    rows = (line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    wanted = (row for row in rows if _CONTROLLERS & set(row[0].split(",")))
    return {names: _CGROUPS / names.removeprefix("name=") / path.lstrip("/") for names, path in wanted}


def obstacle():
    """Return why this machine cannot run the cluster, or an empty string."""
    if os.geteuid() != 0 or IN_SANDBOX:
        return "starting Kubernetes needs root, outside a sandbox"
    programs = f"containerd ctr runc catatonit openssl ip unshare nsenter {images.BUSYBOX} {PREFIX}/bin/kubelet"
    if missing := [program for program in programs.split() if not shutil.which(program)]:
        return f"{missing[0]} is not installed; see .ci/setup/debian.sh and kubernetes.sh"
    if not importlib.util.find_spec("grpc"):
        return "the stand-ins for the device plugins need grpcio"
    return "" if "memory" in _own_cgroups() else "the tests' cluster needs version 1 of cgroups"


class Cluster:
    def __init__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="stoker-kubernetes-"))
        self._cgroups = {names: parent / self.folder.name for names, parent in _own_cgroups().items()}
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"https://127.0.0.1:{self._listener.getsockname()[1]}"
        self._write_settings()
        self._holder = self._start_holder()
        try:
            self._boot()
        except BaseException:
            self.stop()
            raise

    def _write_kubeconfig(self, name, server, token):
        cluster = {"server": server, "certificate-authority": str(self.folder / "tls.crt")}
        config = {
            "clusters": [{"name": "tests", "cluster": cluster}],
            "users": [{"name": "tests", "user": {"token": token}}],
            "contexts": [{"name": "tests", "context": {"cluster": "tests", "user": "tests", "namespace": NAMESPACE}}],
            "current-context": "tests",
        }
        (self.folder / name).write_text(json.dumps({"apiVersion": "v1", "kind": "Config"} | config))

    def _write_settings(self):
        folder, token = self.folder, os.urandom(16).hex()
        request = "openssl req -x509 -newkey rsa:2048 -nodes -days 2 -subj /CN=tests -keyout tls.key -out tls.crt"
        addresses = f"subjectAltName=IP:127.0.0.1,IP:{NODES['east']}"
        subprocess.run([*request.split(), "-addext", addresses], cwd=folder, capture_output=True, check=True)
        (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
        self._write_kubeconfig("admin.conf", "https://127.0.0.1:6443", token)
        self._write_kubeconfig("outside.conf", self.url, token)
        rules = [{"level": "Metadata", "users": [_USER], "omitStages": ["ResponseStarted", "ResponseComplete"]}]
        (folder / "audit.yaml").write_text(
            json.dumps({"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "rules": rules})
        )
        trust = ssl.create_default_context(cafile=folder / "tls.crt")
        headers = {"Authorization": f"Bearer {token}"}
        self.http = httpx.Client(base_url=self.url, headers=headers, verify=trust, trust_env=False, timeout=PATIENCE)
        for number, (node, address) in enumerate(NODES.items()):
            (folder / node / "cni").mkdir(parents=True)
            ranges = [[{"subnet": f"{address.removesuffix('1')}0/24", "gateway": address}]]
            routes = [{"dst": "10.77.0.0/16", "gw": address}]  # so that every pod reaches a stand-in on east's address
            bridge = {
                "type": "bridge",
                "bridge": node,
                "ipam": {"type": "host-local", "ranges": ranges, "routes": routes},
            }
            network = {"cniVersion": "1.0.0", "name": node, "plugins": [bridge]}
            (folder / node / "cni/pods.conflist").write_text(json.dumps(network))
            settings = _CONTAINERD.format(pause=PAUSE, prefix=PREFIX, folder=folder / node)
            (folder / node / "containerd.toml").write_text(settings)
            own = {"port": 10300 + number, "volumePluginDir": str(folder / "flex")}
            (folder / node / "kubelet.json").write_text(json.dumps(_KUBELET | own))

    def _start_holder(self):
        """The cluster's cgroups lie inside this process's, so that any limits on the tests hold for it too."""
        for names, cgroup in self._cgroups.items():
            cgroup.mkdir()
            for file in ("cpuset.cpus", "cpuset.mems") if "cpuset" in names else ():
                (cgroup / file).write_text((cgroup.parent / file).read_text())
        join = "".join(f"echo $$ > {cgroup}/cgroup.procs; " for cgroup in self._cgroups.values())
        unshare = "exec unshare --net --mount --pid --uts --ipc --cgroup --fork --kill-child --mount-proc catatonit --"
        script = Path(__file__).with_suffix(".sh")
        env = {
            "PATH": f"{PREFIX}/bin:{images.SYSTEM_PATH}",
            "PYTHON": sys.executable,
            "DEVICE_PLUGINS": str(script.with_name("device_plugins.py")),
            "GOGC": "400",
            "GOMAXPROCS": "1",
        }
        with (self.folder / "holder.log").open("w") as log:
            return subprocess.Popen(
                ["sh", "-ec", f'{join}{unshare} sh "$@"', "sh", script, *self._cgroups],
                cwd=self.folder,
                env=env,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                start_new_session=True,
            )

    def do(self, *lines):
        """Call functions of kubernetes.sh."""
        for line in lines:
            print(line, file=self._holder.stdin, flush=True)
            assert self._holder.stdout.readline(), (self.folder / "holder.log").read_text()

    def network(self):
        """Move this thread, and all that it starts, into the cluster's network."""
        return entered(f"/proc/{self._holder.pid}/ns/net")

    @contextmanager
    def reached_from_here(self):
        """Make `url` lead to the API server from this thread's network namespace too."""
        with socket.create_server(self._listener.getsockname()) as listener:
            threading.Thread(target=self._forward_to_api, args=(listener,), daemon=True).start()
            try:
                yield
            finally:
                listener.shutdown(socket.SHUT_RDWR)

    def _forward_to_api(self, listener):
        def connect(connection):
            with socket.create_connection(("127.0.0.1", 6443)) as inside:
                for end in (connection, inside):
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                relay.join(connection, inside)

        with self.network(), suppress(OSError):
            relay.serve(listener, connect)

    def _boot(self):
        self.do("storage", *(f"node {node} {address}" for node, address in NODES.items()), "api")
        threading.Thread(target=self._forward_to_api, args=(self._listener,), daemon=True).start()
        layers = {PAUSE: _pause, SMALL: images.small, FULL: images.full}
        for name, fill in layers.items():
            command = ["/catatonit", "-P"] if name == PAUSE else ["sh"]
            _image_archive(self.folder / "image.tar", name, images.tarball(fill), command)
            self.do(*(f"load_image {node} image.tar" for node in NODES))
        self.wait_for_api()
        self.do("controllers", *(f"agents {node} {address}" for node, address in NODES.items()))
        self.apply((MANIFESTS / "pool.yaml").read_text())
        account = "/api/v1/namespaces/stoker/serviceaccounts/stoker/token"
        token = self.call("POST", account, {"spec": {"expirationSeconds": 86_400}})["status"]["token"]
        self._write_kubeconfig("stoker.conf", self.url, token)
        until(lambda: self.http.get(f"{IN_NAMESPACE}/serviceaccounts/default").is_success, "the controllers")
        until(lambda: len(self.items("/api/v1/nodes")) == len(NODES), "the nodes")

    def wait_for_api(self):
        def is_ready():
            with suppress(httpx.TransportError):
                return self.http.get("/readyz").is_success

        until(is_ready, "the API server")

    def call(self, method, path, body=None):
        """Make a request as the cluster's administrator."""
        headers = {"Content-Type": "application/strategic-merge-patch+json"} if method == "PATCH" else {}
        response = self.http.request(method, path, json=body, headers=headers)
        assert response.is_success, response.text
        return response.json()

    def kubectl(self, *args):
        """Run kubectl as the cluster's administrator."""
        options = f"--kubeconfig={self.folder}/outside.conf", f"--cache-dir={self.folder}/cache"
        subprocess.run([PREFIX / "bin/kubectl", *options, *args], env={}, check=True, timeout=PATIENCE)

    def items(self, path):
        return self.call("GET", path)["items"]

    def apply(self, manifests, **query):
        for item in yaml.safe_load_all(manifests):
            group = "api" if item["apiVersion"] == "v1" else "apis"
            place = f"/namespaces/{item['metadata']['namespace']}" if "namespace" in item["metadata"] else ""
            path = f"/{group}/{item['apiVersion']}{place}/{item['kind'].lower()}s"
            self.call("POST", httpx.URL(path, params={"fieldValidation": "Strict"} | query), item)

    def pods(self, phase=None):
        return [pod for pod in self.items(PODS) if phase in (None, pod["status"]["phase"])]

    def remains(self):
        """Return the names of all that Stoker has in the cluster."""
        return [item["metadata"]["name"] for path in (PODS, f"{IN_NAMESPACE}/secrets") for item in self.items(path)]

    def requests(self):
        """Return the verb and the resource of each request that Stoker has made, from the audit log."""
        events = map(json.loads, (self.folder / "audit.log").read_text().splitlines())
        targets = ((event["verb"], event.get("objectRef", {})) for event in events)
        return [(verb, target.get("subresource") or target.get("resource", "discovery")) for verb, target in targets]

    def cpu_seconds(self):
        """Return the processor time of the control plane, the nodes and all their pods."""
        cgroup = next(path for names, path in self._cgroups.items() if "cpuacct" in names)
        return int((cgroup / "cpuacct.usage").read_text()) / 1e9

    def equip(self, **hardware):
        """Give each node the GPUs of a sysroot and their labels, as `east=(sysroot, labels)`, and make it usable."""
        wanted = {}
        for node in NODES:
            source, labels = hardware[node]
            root = self.folder / node / "sysroot"
            shutil.copytree(source, draft := root.with_name("draft"), symlinks=True)
            shutil.rmtree(root, ignore_errors=True)
            draft.rename(root)
            old = self.call("GET", f"/api/v1/nodes/{node}")["metadata"]["labels"]
            labels = {key: None for key in old if "gpu" in key} | labels
            self.call(
                "PATCH", f"/api/v1/nodes/{node}", {"metadata": {"labels": labels}, "spec": {"unschedulable": None}}
            )
            counts = (len(list(root.glob(pattern))) for pattern in ("dev/dri/renderD*", "nvidia/*/uuid"))
            wanted[node] = [*map(str, counts), None]

        def state(node):
            offered = node["status"]["allocatable"]
            return [offered.get("amd.com/gpu"), offered.get("nvidia.com/gpu"), node["spec"].get("taints")]

        until(lambda: {one["metadata"]["name"]: state(one) for one in self.items("/api/v1/nodes")} == wanted, "GPUs")

    def clear(self):
        for path in (f"{JOBS}?propagationPolicy=Background", PODS, f"{IN_NAMESPACE}/resourcequotas"):
            self.call("DELETE", path)
        until(lambda: not self.pods(), "the pods to go")

    def stop(self):
        self.http.close()
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self._holder.communicate(timeout=PATIENCE)  # the end of its first process ends all others
        for top in self._cgroups.values():
            for cgroup, _, _ in os.walk(top, topdown=False):
                os.rmdir(cgroup)
        shutil.rmtree(self.folder)


def attach(cluster, box):
    """Return the pool `lab` for a box. Jobs prefer the node east, which has two GPUs; west has only renderD129."""
    for number, node in enumerate(NODES, 1):
        amd_host(box.top / node, 2, serial=0x100 * number)
    vanish(box.top / "west", 0)
    cluster.equip(**{node: (box.top / node, MI210) for node in NODES})
    (box.top / "bin/kubectl").symlink_to(PREFIX / "bin/kubectl")
    box.env |= {"KUBECONFIG": str(cluster.folder / "stoker.conf"), "NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}
    box.env["KUBECACHEDIR"] = str(cluster.folder / "cache")
    east = '{key = "kubernetes.io/hostname", operator = "In", values = ["east"]}'
    mount = f'{{name = "box", mountPath = "{box.top}"}}'
    path = f'{{name = "PATH", value = "{box.top}/bin:{images.SYSTEM_PATH}"}}'
    table = f"""
        [pools.lab]
        kind = "kubernetes"
        image = "{FULL}"
        pod.affinity.nodeAffinity.preferredDuringSchedulingIgnoredDuringExecution = [
            {{weight = 100, preference.matchExpressions = [{east}]}},
        ]
        pod.volumes = [{{name = "box", hostPath.path = "{box.top}"}}]
        pod.containers = [{{name = "job", volumeMounts = [{mount}], env = [{path}]}}]
    """
    return PoolUnderTest(box, dedent(table), cluster.remains)


_CLUSTER = pytest.StashKey()


def _needs_cluster(item):
    parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
    return "kubernetes" in item.fixturenames or any(isinstance(one, str) and one == "kubernetes" for one in parameters)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """With several processes, the first tests all go to the first one."""
    items.sort(key=lambda item: not _needs_cluster(item))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item, nextitem):
    try:
        return (yield)
    finally:
        if not (nextitem and _needs_cluster(nextitem)):
            _stop_cluster(item.config)


def pytest_unconfigure(config):
    _stop_cluster(config)


def _stop_cluster(config):
    if cluster := config.stash.get(_CLUSTER, None):
        del config.stash[_CLUSTER]
        cluster.stop()


@pytest.fixture
def kubernetes(pytestconfig, box):
    if reason := obstacle():
        pytest.skip(reason)
    if _CLUSTER not in pytestconfig.stash:
        pytestconfig.stash[_CLUSTER] = Cluster()
    yield (cluster := pytestconfig.stash[_CLUSTER])
    box.close()
    cluster.clear()


@pytest.fixture
def kubernetes_pool(kubernetes, box):
    return attach(kubernetes, box)
