import getpass
import json
import shutil

import pytest
from support import release as released
from support import slurm
from support.hosts import amd_host, vanish
from support.pools import PoolUnderTest
from support.sshd import PATH, SSHD, Sshd, know_hosts
from support.vast import KEY, Vast


@pytest.fixture(scope="session")
def versions(tmp_path_factory):
    if not (SSHD and shutil.which("ssh")):
        pytest.skip("OpenSSH's server or client is missing")
    return tmp_path_factory.mktemp("versions")


class Lab:
    """The hosts of the pool `lab`."""

    def __init__(self, box, versions):
        self.box, self.versions, self.hosts = box, versions, {}

    def add(self, name, gpus=0, **options):
        options = {"versions": self.versions, "path": f"{self.box.top / 'bin'}:{PATH}"} | options
        host = self.hosts[name] = Sshd(self.box.top / name, **options)
        if gpus:
            amd_host(host.host, gpus, serial=0x100 * len(self.hosts))
        know_hosts(self.box, self.hosts)
        self.configure()
        return host

    @property
    def table(self):
        return f'[pools.lab]\nkind = "ssh"\nhosts = {json.dumps(list(self.hosts))}\n'

    def configure(self, more=""):
        self.box.write("stoker.toml", self.table + more)

    def run(self, *flags, **options):
        return self.box.run("--on", "lab", *flags, **options)

    def start(self, *flags):
        return self.box.start("run", "--json", "--on", "lab", *flags)

    def remains(self):
        folders = (host.store.glob(pattern) for host in self.hosts.values() for pattern in ("work/*", "agents/*"))
        return [path for found in folders for path in found if path.is_dir()]


@pytest.fixture
def lab(box, versions):
    lab = Lab(box, versions)
    yield lab
    box.close()
    for host in lab.hosts.values():
        host.stop()


cluster = pytest.fixture(scope="session")(slurm.cluster)
release = pytest.fixture(scope="session")(released.release)


@pytest.fixture
def slurm_pool(box, cluster):
    """Only the second of navi's GPUs can be opened, as under a device cgroup."""
    cluster.reset()
    for number, node in enumerate(slurm.NODES, 1):
        amd_host(cluster.root(node), 2, serial=0x100 * number)
    vanish(cluster.root("navi"), 0)
    box.env["SLURM_CONF"] = cluster.env["SLURM_CONF"]
    table = f'[pools.lab]\nkind = "slurm"\npartition = "ci"\nadvertise = "{slurm.ADDRESS}"\npoll = 1\n'
    with cluster.network():
        yield PoolUnderTest(box, table, cluster.remains)


@pytest.fixture
def local_pool(box):
    amd_host(box.host, 2)
    return PoolUnderTest(box, "", lambda: list(box.store.glob("agents/*")))


@pytest.fixture
def ssh_pool(lab):
    lab.add("a", gpus=2)
    return PoolUnderTest(lab.box, lab.table, lab.remains)


@pytest.fixture
def vast(box, versions):
    """The stand-in, which has no offers yet, and the pool `lab` for it. `vast.configure` changes the pool's keys."""

    def configure(more="", **keys):
        keys = {"max_price": 1, "budget": 100, "interval": 0.02, "vendor": "amd"} | keys
        vast.table = '[pools.lab]\nkind = "vast"\n' + "".join(f"{k} = {json.dumps(v)}\n" for k, v in keys.items())
        PoolUnderTest(box, vast.table, list).configure(more)

    vast = Vast(box.top / "vast", versions, f"{box.top / 'bin'}:{PATH}")
    vast.configure = configure
    configure()
    box.env |= {"VAST_URL": vast.url, "VAST_API_KEY": KEY, "NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}
    box.command("ssh", f'exec {shutil.which("ssh")} -l {getpass.getuser()} "$@"')  # a real rental's user is root
    yield vast
    box.close()
    vast.close()


@pytest.fixture
def vast_pool(box, vast):
    for _ in range(3):
        vast.offer(num_gpus=2)
    return PoolUnderTest(box, vast.table, lambda: vast.live)
