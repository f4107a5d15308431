"""Docker, Podman and Compose from inside a sandbox. Their containers start outside it."""

import os
import shutil

import pytest
from support.engines import FULL, SMALL
from support.hosts import amd_host, outsider
from support.shared import ROOT
from support.users import as_user

COMPOSE = ROOT / ".tools/compose/bin/docker-compose"


def test_mounts_of_the_workspace_the_home_and_tmp_hold_the_job_s_files(engine_box):
    box = engine_box
    box.write("stoker.toml", '[runners."*"]\nkeep = ["~/kept"]')
    box.steps(f"""
        - run: |
            E={box.engine.name}; run="$E run --rm --network none"
            echo work > file; echo tmp > /tmp/file; echo kept > ~/kept/file
            mark $($run -v $PWD:$PWD -w $PWD -v /tmp:/tmp -v ~/kept:/kept:ro {SMALL} cat file /tmp/file /kept/file)
            $run --mount type=bind,source=/tmp,target=/out {SMALL} sh -c 'echo back > /out/new'; mark $(cat /tmp/new)
            $E volume create -o type=none -o o=bind -o device=$PWD bound
            mark $($run -v bound:/v {SMALL} cat /v/file); $E volume rm bound
            $E run -d --network none {SMALL} sleep 300
    """)
    result = box.run()
    assert box.marks == ["work tmp kept", "back", "work"]
    assert "Removed 1 container" in result.text and "process" not in result.text
    assert (box.engine.containers(), box.leftovers()) == ([], [])


def test_podman_s_own_options_reach_its_service(podman_box):
    box = podman_box
    box.steps(f"- run: podman --log-level=error --cgroup-manager cgroupfs run -d --network none {SMALL} sleep 300")
    assert "Removed 1 container" in box.run().text


def test_clients_that_pass_through_no_shim_get_the_job_s_files_too(docker_box):
    box, client = docker_box, shutil.which("docker")
    box.engine.image(FULL)
    socket = "-v /var/run/docker.sock:/var/run/docker.sock"
    box.steps(f"""
        - run: |
            echo work > file; echo tmp > /tmp/file
            options="--rm --network none -v $PWD:/work --mount type=bind,src=/tmp,dst=/tmp"
            mark $(echo piped | {client} run -i $options {SMALL} cat - /work/file /tmp/file)
            mark $(docker run --rm {socket} -v {client}:/client {FULL} /client run $options {SMALL} cat /work/file)
            {client} save {SMALL} | {client} load
        - shell: python
          run: |
            import http.client, os, socket
            daemon = http.client.HTTPConnection("unused")
            daemon.sock = socket.socket(socket.AF_UNIX)
            daemon.sock.connect("/var/run/docker.sock")
            # This is how buildx reaches the daemon's own builder.
            daemon.request("POST", "/grpc", headers={{"Host": "", "Connection": "Upgrade", "Upgrade": "h2c"}})
            os.system(f"mark {{daemon.getresponse().status}}")
    """)
    box.run()
    assert box.marks == ["piped work tmp", "work", "101"]


def test_compose_mounts_and_secrets_as_an_ordinary_user(docker_box):
    if not COMPOSE.exists():
        pytest.skip("Compose is not installed; see .ci/setup/reference.sh")
    box = docker_box
    (box.top / "bin/docker-compose").symlink_to(COMPOSE)
    service = f"{{image: {SMALL}, network_mode: none, volumes: ['.:/work', '/tmp:/temporary'], secrets: [key]}}"
    box.write("compose.yml", f"services: {{cat: {service}}}\nsecrets: {{key: {{file: ./key}}}}")
    box.steps("""
        - uses: actions/checkout@v4
        - run: |
            echo a > a; echo b > /tmp/b; echo c > key; echo d > ~/d
            mark $(docker-compose run --rm -v ~:/home cat cat /work/a /temporary/b /run/secrets/key /home/d)
    """)
    as_user(box)
    box.run()
    assert box.marks == ["a b c d"]


def test_a_privileged_container_gets_the_machine_s_numbers_and_any_other_the_sandbox_s(docker_box):
    box = docker_box
    amd_host(box.host, 3)
    outsider(box.host, os.getpid(), 0)
    box.command("docker", f'case $1 in run) mark "$*";; *) exec {shutil.which("docker")} "$@";; esac')
    box.steps(
        """
        - run: |
            docker run --privileged -e ROCR_VISIBLE_DEVICES image
            docker run --device /dev/kfd --device /dev/dri -e ROCR_VISIBLE_DEVICES image
        """,
        "runs-on: gpu-2",
    )
    box.run()
    privileged, usual = box.marks
    assert "ROCR_VISIBLE_DEVICES=1,2 " in privileged
    assert "ROCR_VISIBLE_DEVICES=0,1 " in usual and "renderD130" in usual and "renderD128" not in usual
