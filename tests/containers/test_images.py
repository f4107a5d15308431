"""Which image a job gets, and from where."""

import os
import shutil
import subprocess
import sys

import pytest
from support import image_registry, images
from support.engines import SMALL, container

from stoker.config.containers import ContainersConfig

PRIVATE = "127.0.0.1:5000/team/private:1"


@pytest.fixture
def server(engine_box):
    command = [sys.executable, image_registry.__file__, images.tarball(images.small), "5000", "robot:sesame"]
    with subprocess.Popen([*engine_box.launcher, *command], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        yield process
        process.kill()
    engine_box.engine("rmi", PRIVATE, check=False)


def test_pulling_with_credentials(engine_box, server):
    box = engine_box
    login = {"username": "robot", "password": "${{ secrets.PASSWORD }}"}
    step = "- run: mark $SOURCE $(grep -rl 127.0.0.1 $HOME)"
    box.steps(step, job=container(box, PRIVATE, credentials=login))
    assert "cannot log in" in box.run("--secret", "PASSWORD=wrong", status=1).text
    box.run("--secret", "PASSWORD=sesame")
    assert box.marks == ["registry"]

    box.steps(step, job=container(box, PRIVATE[:-1] + "2", credentials=login))
    assert "check the image's name and tag" in box.run("--secret", "PASSWORD=sesame", status=1).text

    box.steps(step, job=container(box, PRIVATE))
    assert "that this machine has is used" in box.run().text  # the login went with its pull


def test_unreachable_registry_is_a_machine_error(docker_box):
    docker_box.steps("- run: 'true'", job=f"container: {PRIVATE}")
    assert "check that this machine reaches the registry" in docker_box.run(status=3).text


def test_configuration_maps_a_name_and_forbids_pulling(docker_box):
    box = docker_box
    box.write("stoker.toml", f'[containers]\npull = "never"\n[containers.images]\n"ghcr.io/acme/rocm" = "{SMALL}"')
    box.steps("- run: mark ran", job=container(box, f"ghcr.io/acme/rocm@sha256:{'0' * 64}"))
    box.run()
    assert box.marks == ["ran"]
    box.steps("- run: mark ran", job="container: ghcr.io/acme/cuda")
    assert "is not on this machine" in box.run(status=3).text
    box.steps("- run: mark ran", job="container: 'ghcr.io/Acme/cuda:${{ vars.TAG }}'")
    assert "is not an image's name" in box.run(status=1).text


@pytest.mark.parametrize(
    ("name", "mapped"),
    [
        ("ubuntu:24.04", "local/ubuntu"),
        ("docker.io/library/ubuntu:22.04", "any/ubuntu"),
        ("alpine", "newest/alpine"),
        ("alpine:3", "mirror.lab:5000/library/alpine:3"),
        ("rocm/pytorch:latest", "lab/pytorch:latest"),
        ("nvcr.io/nvidia/cuda:13", "nvcr.io/nvidia/cuda:13"),
    ],
)
def test_the_closest_mapping_wins(name, mapped):
    table = {
        "docker.io/*": "mirror.lab:5000/*",
        "rocm/*": "lab/*",
        "ubuntu": "any/ubuntu",
        "ubuntu:24.04": "local/ubuntu",
        "alpine:latest": "newest/alpine",
    }
    assert ContainersConfig(images=table).image_for(name) == mapped


@pytest.mark.parametrize("job", ["container: alpine", "services: {db: {image: postgres}}"])
def test_with_no_engine_the_error_says_what_to_install(box, job):
    for program in ("git", "sh"):
        os.symlink(shutil.which(program), box.top / "bin" / program)
    box.env["PATH"] = str(box.top / "bin")
    box.steps("- run: mark never", job=job)
    assert "apt install docker.io" in box.run(status=3).text


@pytest.mark.parametrize(
    ("value", "words"),
    [
        ("{image: a, options: \"--health-cmd 'redis-cli ping'\"}", "only double quotes group words"),
        ("{image: a, options: '--label \"open'}", "unclosed quote"),
        ("{image: a, options: --shm-size}", "needs a value"),
        ("""${{ fromJSON('{"image":"a","port":[80]}') }}""", "did you mean 'ports'?"),
        ("""${{ fromJSON('{"image":"a","volumes":"a:b"}') }}""", "'volumes' must be a list"),
    ],
)
def test_invalid_definition_is_reported_with_its_position(box, value, words):
    box.steps("- run: mark never", job=f"container: {value}")
    text = box.run(status=1).text
    assert words in text
    assert "w.yml:5:" in text
