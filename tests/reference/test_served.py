"""The reference workflows under `stoker serve`, with the real `gh` and a stand-in that answers as github.com."""

import shutil
import ssl
import subprocess
import time

import pytest
from reference import standins
from reference.standins import tool, wheel
from support.box import until
from support.github_api import BOT
from support.github_site import Site
from support.networks import loopback_only
from support.shared import needs_shared

pytestmark = needs_shared

PROJECT = '[project]\nname = "warpforth"\nversion = "0"\nrequires-python = ">=3.8"\ndependencies = ["pytest"]\n'
RUNNERS = '[runners."ubuntu-*"]\ngpus = 0\nsudo = true\n'


@pytest.fixture
def site(box):
    if not shutil.which("gh") or not shutil.which("openssl"):
        pytest.skip("gh or openssl is not installed; see .ci/setup/debian.sh")
    key, certificate = box.top / "github.key", box.top / "github.crt"
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=github.com -addext"
    names = "subjectAltName=DNS:github.com,DNS:api.github.com"
    subprocess.run([*request.split(), names, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    (tls := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(certificate, key)
    hosts = box.write("hosts", "127.0.0.1 localhost github.com api.github.com\n", box.top)
    box.launcher = ["unshare", "--mount", "sh", "-c", 'mount --bind "$0" /etc/hosts && exec "$@"', hosts]
    box.env |= dict.fromkeys(("SSL_CERT_FILE", "GIT_SSL_CAINFO"), str(certificate))
    with loopback_only():
        stand_in = Site(box, "owner/warpforth", tls)
        yield stand_in
        stand_in.close()


def gpu_results(site):
    return [(run["event"], run["conclusion"]) for run in site.settle() if run["workflow"] == "GPU"]


def test_gpu_yml_runs_for_the_owners_label_and_after_ci(box, site):
    box.git("checkout", "-qb", "canon")
    standins.install(box, "gpu.yml")
    box.steps("- uses: actions/checkout@v4\n- run: '[ ! -e broken ]'", head="name: CI\non: push", name="ci.yml")
    box.write("pyproject.toml", PROJECT)
    box.commit()
    tested = 'subprocess.run(["mark", os.environ["VASTAI_API_KEY"], *subprocess.getoutput("ls").split()])'
    wheel(box.top / "wheels", "pytest", "pytest", tested)
    box.env |= {"UV_OFFLINE": "1", "UV_NO_INDEX": "1", "UV_FIND_LINKS": str(box.top / "wheels")}
    for name in ("wget", "sudo", "cmake"):
        tool(box, name)
    with site.served(private=True, runners=RUNNERS, server='inherit = ["UV_*"]') as server:
        server.put_secret("VASTAI_API_KEY", "vast-key")
        site.propose(1, {"proposed": "x"})
        site.label(1, "gpu-test", "owner")
        assert gpu_results(site) == [("pull_request", "success")]
        assert box.marks == ["vast-key proposed pyproject.toml uv.lock"]
        (removal,) = site.asked("DELETE .*/labels/")
        assert (site.labels(1), removal.token.login) == ([], BOT)
        assert removal.headers["User-Agent"].startswith("GitHub CLI")
        assert set(removal.token.permissions) == {"contents", "issues", "metadata", "pull_requests"}
        assert site.results(site.tip(1)) == {"GPU / gpu-test": "success"}

        site.label(1, "gpu-test", "stranger")
        site.propose(2, {"foreign": "x"}, by="stranger", fork=True)
        site.label(2, "gpu-test", "owner")
        assert gpu_results(site)[1:] == [("pull_request", "skipped")] * 2
        assert (site.labels(1), site.labels(2), len(box.marks)) == (["gpu-test"], ["gpu-test"], 1)

        box.write("broken")
        site.push()
        assert gpu_results(site)[3:] == [("workflow_run", "skipped")]
        (box.repo / "broken").rename(box.repo / "mended")
        site.push()
        assert gpu_results(site)[4:] == [("workflow_run", "success")]
        assert box.marks[1:] == ["vast-key mended pyproject.toml uv.lock"]

        box.git("checkout", "-qb", "other")
        site.repository = lambda name=None: Site.repository(site, name) | {"default_branch": "canon"}
        site.push()
        assert len(gpu_results(site)) == 5


@pytest.mark.parametrize(
    ("head", "first_step"),
    [
        ("concurrency: {group: '${{ github.workflow }}-${{ github.ref }}', cancel-in-progress: true}", "run: 'true'"),
        ("", "uses: styfle/cancel-workflow-action@0.12.1"),
    ],
)
def test_a_second_push_cancels_the_first_run(box, site, head, first_step):
    box.steps(f"- {first_step}\n- run: mark $GITHUB_RUN_NUMBER; await go", head=f"name: CI\non: push\n{head}")
    box.commit()
    with site.served(private=True) as server:
        (first,), old = site.push(), site.head
        box.marked("1")
        site.push()
        assert server.wait(first)["conclusion"] == "cancelled"
        box.mark("go")
        site.settle()
    assert (site.results(old)["CI / a (push)"], site.results(site.head)["CI / a (push)"]) == ("cancelled", "success")


def test_the_nightly_fires_once_however_many_nights_were_missed(box, site):
    """No runner here has its labels, so nothing of it starts."""
    standins.install(box, "nightly.yml", "build-wheels.yml", "build-docker.yml")
    box.commit()
    with site.served(private=True, runners="") as server:
        assert site.settle() == []
        server.stop()
        with server.store() as store:
            store.database.execute("UPDATE schedules SET since = ?", (time.time() - 3 * 86_400,))
        server.start()
        until(server.runs, "the nightly")
        server.kill()
        server.start()
        (run,) = site.settle()
    assert (run["workflow"], run["event"], run["sha"]) == ("Nightly", "schedule", site.head)
    assert len(site.results(site.head)) >= 2
