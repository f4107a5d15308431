"""Real Compose, which talks to the daemon itself."""

import json
import sys

import pytest
from msgspec.structs import replace
from support.engines import SMALL
from support.shared import ROOT

from stoker.gpu.model import Gpu

COMPOSE = ROOT / ".tools/compose/bin/docker-compose"
PROJECT = """
    name: lab
    services:
      model:
        image: $IMAGE
        container_name: fixed
        command: [sh, -c, 'echo $$GREETING $$(ls /dev/dri) > /who; exec httpd -f -h /']
        stop_signal: KILL
        environment: {GREETING: 'costs $$5'}
        devices: [/dev/kfd, /dev/dri]
        volumes: ['data:/data']
      client:
        image: $IMAGE
        profiles: [test]
        command: [sh, -c, 'for _ in $$(seq 300); do wget -qO- fixed/who && break; sleep 0.1; done']
      idle: {image: $IMAGE, command: sleep 300, stop_signal: KILL}
    volumes: {data: {}}
"""


@pytest.fixture
def compose_box(docker_box):
    if not COMPOSE.exists():
        pytest.skip("Compose is not installed; see .ci/setup/reference.sh")
    (docker_box.home / ".docker/cli-plugins").mkdir(parents=True)
    for link in (docker_box.home / ".docker/cli-plugins/docker-compose", docker_box.top / "bin/docker-compose"):
        link.symlink_to(COMPOSE)
    return docker_box


def test_two_jobs_run_one_project(compose_box, shell):
    box, first, second = compose_box, shell([1]), shell([3])
    for job in (first, second):
        box.write("compose.yml", PROJECT, job.top)
    first("docker compose up -d")
    second("docker-compose -f - up -d < compose.yml")
    assert second("docker compose run --rm client") == ["costs $5 renderD131"]
    assert first("""
        docker exec fixed cat /who; docker exec lab-idle-1 echo reached
        docker ps --format '{{.Names}}' -f name=lab-idle; docker compose ps --format '{{.Name}}' model
        cd /; docker compose -p lab down -v
    """) == ["costs $5 renderD129", "reached", "lab-idle-1", "fixed"]
    assert sorted(box.engine.containers()) == [second.scope.name("fixed"), f"{second.scope.name('lab')}-idle-1"]
    remove = "from stoker.supervisor.gpu_allocation import clean_up_dead_holder\n"
    remove += f"assert clean_up_dead_holder({second.token!r})"
    box.engine.inside(sys.executable, "-c", remove, env=box.env)
    assert (box.engine.containers(), box.engine.networks(), box.engine("volume", "ls", "-qf", "name=lab")) == (
        [],
        [],
        "",
    )


def test_composes_own_error_is_shown(compose_box, shell):
    job = shell()
    compose_box.write("compose.yml", "services: {a: {imagine: x}}", job.top)
    done = job.run("docker compose up", check=False)
    assert (bool(done.returncode), "imagine" in done.stderr) == (True, True)


@pytest.mark.parametrize(
    "asking",
    [
        "gpus: all",
        "deploy: {resources: {reservations: {devices: [{driver: nvidia, count: all, capabilities: [gpu]}]}}}",
    ],
)
def test_nvidia_requests_are_restricted_to_the_lease(compose_box, shell, asking):
    job = shell()
    replace(job.scope, gpus=[Gpu("GPU-4", "nvidia", "sm90", "H100", "GPU-4", "GPU-4")]).save()
    compose_box.write("compose.yml", f"services: {{a: {{image: $IMAGE, container_name: one, {asking}}}}}", job.top)
    about = "{{range .HostConfig.DeviceRequests}}{{.Count}} {{.DeviceIDs}}{{end}}"
    assert job(f"docker compose create; docker inspect -f '{about}' one") == ["0 [GPU-4]"]


def test_a_job_records_the_images_of_the_services_that_it_starts(compose_box):
    box = compose_box
    services = {name: box.engine.image(SMALL, f"acme/{name}") for name in ("named", "needed", "unused")}
    project = {name: {"image": image} for name, image in services.items()}
    project["named"]["depends_on"] = ["needed"]
    box.write("compose.yml", json.dumps({"services": project}))
    box.steps("- uses: actions/checkout@v4\n- run: docker compose create named")
    box.run()
    (job,) = box.stoker("show", "--json").json["jobs"]
    images = [entry["name"] for entry in job["ran_with"] if entry["kind"] == "image"]
    assert images == ["acme/named:latest", "acme/needed:latest"]
