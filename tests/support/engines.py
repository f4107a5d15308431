"""Real Docker and Podman, each in namespaces of its own: a network with no outside route, and an empty /run.

In there the usual socket, /var/run/docker.sock, is the test daemon's, so no test can reach the machine's own engine.
Each pytest process starts an engine when a test first asks for it, and the engine ends with that process, however that
ends. The fixtures `docker` and `podman` give an Engine; `docker_box`, `podman_box` and `engine_box` (each in turn) give
a Box whose Stoker runs against it, with the Engine as `box.engine`.
"""

import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
from support import images
from support.box import IN_SANDBOX, PATIENCE, alive, until
from support.users import USER

SMALL = "stoker-test/small"  # BusyBox alone: no bash, no glibc
FULL = "stoker-test/full"  # also bash, coreutils, git, python3, tar, zstd, procps, and the libraries that Node needs
HOST_ADDRESS = "192.0.2.1"  # the namespace's own address, at which containers reach a server that listens in it
POOL = "10.99.0.0/16"  # the address pool for Docker's networks

NEEDED = {"docker": "dockerd docker containerd runc", "podman": "podman runc"}
PREPARE = f"""
mount -t tmpfs tmpfs /run
mkdir data; mount -t tmpfs tmpfs data  # the engines sync their files very often
ip link set lo up
ip link add host type veth peer name nowhere
ip address add {HOST_ADDRESS}/24 dev host
ip link set host up
ip link set nowhere up
"""
# With no outside route, no iptables rules are needed, and writing them is slow.
DOCKER_SETTINGS = {"iptables": False, "bip": "172.17.0.1/16", "default-address-pools": [{"base": POOL, "size": 24}]}
# Standard input is a pipe from pytest, so `read` returns when pytest has gone. A line on it starts Docker again.
SERVE = {
    "docker": f"""
        echo '{json.dumps(DOCKER_SETTINGS)}' > daemon.json
        start() {{
            dockerd --config-file daemon.json --data-root "$PWD/data" --group {USER} --shutdown-timeout 1 "$@" &
        }}
        start
        touch ready; while read -r flags; do start $flags; done
        docker ps -aq | xargs -r docker rm -f || true
        kill $!; wait
    """,
    "podman": """
        touch ready; read -r _ || true
        podman rm --all --force --time 0
    """,
}
PODMAN_SETTINGS = """
[containers]
default_ulimits = ["nofile=1024:1024", "nproc=4096:4096"]
[engine]
runtime = "runc"
cgroup_manager = "cgroupfs"
events_logger = "file"
lock_type = "file"
[network]
network_backend = "netavark"
network_config_dir = "{folder}/networks"
"""
PODMAN_STORAGE = '[storage]\ndriver = "overlay"\ngraphroot = "{folder}/data"\nrunroot = "/run/containers/storage"\n'
# The engines start Go programs for every call. These settings save each one a second thread's and a collector's work.
_QUICK_START = {"GOMAXPROCS": "1", "GOGC": "800"}


class Engine:
    """A running Docker or Podman, in its own network and mount namespaces."""

    def __init__(self, name):
        self.name = name
        self.folder = Path(tempfile.mkdtemp(prefix=f"stoker-{name}-"))
        self.env = _QUICK_START | (self._configure_podman() if name == "podman" else {})
        self._imported = set()
        with (self.folder / "log").open("w") as log:
            self._holder = subprocess.Popen(
                ["unshare", "--net", "--mount", "--propagation", "private", "sh", "-ec", PREPARE + SERVE[name]],
                cwd=self.folder,
                env=self._environment(),
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        enter = f'exec nsenter --target {self._holder.pid} --net --mount --wdns="$PWD" -- "$@"'
        self.launcher = ["sh", "-c", enter, "sh"]  # put before any command to run it in the engine's namespaces
        self.network_namespace = f"/proc/{self._holder.pid}/ns/net"
        until(self._is_responding, f"{name} to start")

    @property
    def daemon(self):
        """The process id of dockerd."""
        return int(Path(f"/proc/{self._holder.pid}/root/run/docker.pid").read_text())

    def end_daemon(self, number):
        """Send dockerd a signal, and wait until it and its containerd have ended.

        Their pid files are removed, because a new daemon would take either process for alive while it is a zombie.
        """
        run = Path(f"/proc/{self._holder.pid}/root/run")
        files = {path: int(path.read_text()) for path in (run / "docker.pid", run / "docker/containerd/containerd.pid")}
        os.kill(self.daemon, number)
        until(lambda: not any(map(alive, files.values())), "dockerd to end")
        for path in files:
            path.unlink(missing_ok=True)

    def start_daemon(self, flags=""):
        self._holder.stdin.write(f"{flags}\n".encode())
        self._holder.stdin.flush()
        until(self._is_responding, "dockerd to start again")

    def _configure_podman(self):
        files = {
            "CONTAINERS_CONF": PODMAN_SETTINGS,
            "CONTAINERS_STORAGE_CONF": PODMAN_STORAGE,
            "CONTAINERS_REGISTRIES_CONF": '[[registry]]\nlocation = "127.0.0.1:5000"\ninsecure = true\n',
        }
        for variable, text in files.items():
            (self.folder / variable).write_text(text.format(folder=self.folder))
        return {variable: str(self.folder / variable) for variable in files}

    def _environment(self):
        return without_engine_settings(os.environ) | self.env | {"HOME": str(self.folder)}

    def _is_responding(self):
        assert self._holder.poll() is None, (self.folder / "log").read_text()
        return (self.folder / "ready").exists() and self.inside(self.name, "info", check=False).returncode == 0

    def inside(self, *command, check=True, **options):
        """Run any command in the engine's namespaces."""
        options = {"env": self._environment(), "capture_output": True, "text": True, "timeout": PATIENCE} | options
        done = subprocess.run([*self.launcher, *map(str, command)], **options)
        assert not check or done.returncode == 0, done.stderr
        return done

    def __call__(self, *args, **options):
        """Run `docker` or `podman`, as in `engine("ps", "-a")`, and return its output."""
        return self.inside(self.name, *args, **options).stdout.strip()

    def image(self, base, name=None, dockerfile="", files=None):
        """Import SMALL or FULL, and return the image's name.

        With `name`, the image is also tagged, or built on with further Dockerfile lines and executable files.
        """
        if base not in self._imported:
            archive = images.tarball({SMALL: images.small, FULL: images.full}[base])
            self("import", "-c", f"ENV PATH={images.SYSTEM_PATH}", "-c", 'CMD ["sh"]', archive, base)
            self._imported.add(base)
        if dockerfile or files:
            with tempfile.TemporaryDirectory() as context:
                lines = [f"FROM {base}"]
                for number, (path, text) in enumerate((files or {}).items()):
                    Path(context, str(number)).write_text(text)
                    Path(context, str(number)).chmod(0o755)
                    lines.append(f"COPY {number} {path}")
                Path(context, "Dockerfile").write_text("\n".join([*lines, dockerfile]))
                self("build", "-t", name, context)
        elif name:
            self("tag", base, name)
        return name or base

    def containers(self):
        return self("ps", "-a", "--format", "{{.Names}}").split()

    def networks(self):
        """Return the names of the networks, apart from the built-in ones."""
        return sorted(
            set(self("network", "ls", "--format", "{{.Name}}").split()) - {"bridge", "host", "none", "podman"}
        )

    def clear(self):
        """Remove all containers and networks."""
        if containers := self.containers():
            self("rm", "-f", *(["--time", "0"] if self.name == "podman" else []), *containers, check=False)
        if networks := self.networks():
            self("network", "rm", *networks, check=False)

    def attach(self, box):
        """Make the box's later commands run in this engine's namespaces, and return the box."""
        self.image(SMALL)
        box.engine, box.launcher = self, self.launcher
        box.preloaded = box.preloaded and box.preloaded.inside(self.launcher, self._holder.pid)
        box.env = without_engine_settings(box.env) | self.env
        if self.name == "podman":
            with (box.home / ".config/stoker/stoker.toml").open("a") as settings:
                settings.write('[containers]\nengine = "podman"\n')
        return box

    def stop(self):
        self._holder.communicate(timeout=PATIENCE)
        shutil.rmtree(self.folder)


def without_engine_settings(env):
    return {name: value for name, value in env.items() if not name.startswith(("DOCKER_", "CONTAINER", "BUILDX_"))}


def marking(box):
    """Return the volumes that give a container the box's `mark` and `await` commands."""
    (box.top / "mark").chmod(0o666)
    return [
        f"{box.top}/mark:{box.top}/mark",
        *(f"{box.top}/bin/{name}:/usr/bin/{name}:ro" for name in ("mark", "await")),
    ]


def container(box, image=SMALL, volumes=(), **keys):
    """Return a job's `container:` line, with the volumes that let its steps use `mark` and `await`."""
    return f"container: {json.dumps({'image': image, 'volumes': [*marking(box), *volumes], **keys})}\n"


def running(name):
    """Yield a started Engine and stop it afterwards. Skip the test if this machine cannot run one."""
    if os.geteuid() != 0 or IN_SANDBOX:
        pytest.skip(f"starting {name} needs root, outside a sandbox")
    for program in [*NEEDED[name].split(), "unshare", "nsenter", "ip", "iptables", "dpkg-query", images.BUSYBOX]:
        if not shutil.which(program):
            pytest.skip(f"{program} is not installed; see .ci/setup/debian.sh")
    if subprocess.run(["unshare", "--net", "--mount", "true"], capture_output=True).returncode:
        pytest.skip("namespaces cannot be made here")
    engine = Engine(name)
    yield engine
    engine.stop()


@pytest.fixture(scope="session")
def docker():
    yield from running("docker")


@pytest.fixture(scope="session")
def podman():
    yield from running("podman")


@pytest.fixture
def spare_docker():
    """A daemon for one test alone, which may stop or kill it."""
    for engine in running("docker"):
        yield engine
        if not engine._is_responding():
            engine.start_daemon()


def attached(engine, box):
    """Yield the box attached to an engine, and clean up both afterwards."""
    yield engine.attach(box)
    box.close()
    engine.clear()


@pytest.fixture
def docker_box(docker, box):
    yield from attached(docker, box)


@pytest.fixture
def podman_box(podman, box):
    yield from attached(podman, box)


@pytest.fixture(params=["docker", "podman"])
def engine_box(request, box):
    yield from attached(request.getfixturevalue(request.param), box)
