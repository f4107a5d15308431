"""`network = "private"`, on a machine that is a network namespace with no way out."""

import json
import shutil
import subprocess
import sys
from contextlib import contextmanager

import pytest
from support.engines import SMALL
from support.namespaces import Network, needs_namespaces

pytestmark = needs_namespaces
# On most machines every user may open this device, but not on all.
USUAL_TUN = 'mount -t tmpfs tmpfs /dev/net; mknod -m 666 /dev/net/tun c 10 200; exec "$@"'
PRIVATE = '[runners."*"]\nnetwork = "private"'


def fetch(address):
    code = f"import socket; print(socket.create_connection({json.dumps(address)}, 9).recv(9).decode())"
    return f"{sys.executable} -c '{code}'"


@contextmanager
def greeter(launcher, port):
    script = f"""if True:
        import socket
        server = socket.create_server(("", {port})); print(flush=True)
        while True: server.accept()[0].send(b"hello")
    """
    with subprocess.Popen([*launcher, sys.executable, "-c", script], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        try:
            yield
        finally:
            process.kill()


@pytest.fixture
def network():
    network = Network()
    yield network
    network.close()


@pytest.mark.parametrize("program", ["pasta", "slirp4netns"])
def test_two_jobs_bind_one_port_and_reach_other_machines_and_a_named_proxy(box, become, network, program):
    if not shutil.which(program):
        pytest.skip(f"{program} is not installed; see .ci/setup/debian.sh")
    _, box.launcher = network.add("machine")
    network.spokes["machine"].ip("route add default via 192.0.2.5")
    box.command("slirp4netns" if program == "pasta" else "pasta", "exit 1")
    box.write("stoker.toml", PRIVATE)
    box.write(
        "bind.py", 'import os, socket, sys\nport = socket.create_server(("", 29500))\nos.system(sys.argv[1])', box.top
    )
    box.steps(
        f"""
        - run: |
            {sys.executable} {box.top}/bind.py 'mark bound ${{{{ matrix.n }}}}; await bound 1; await bound 2'
            mark $({fetch(["192.0.2.5", 80])}) $({fetch(["127.0.0.1", 3128])})
            {fetch(["127.0.0.1", 3129])} 2>&- || mark closed
        """,
        "strategy: {matrix: {n: [1, 2]}}",
    )
    with greeter(network.hub.launcher, 80), greeter(box.launcher, 3128), greeter(box.launcher, 3129):
        box.launcher = [*box.launcher, "unshare", "--mount", "sh", "-ec", USUAL_TUN, "sh"]
        become(box)
        said = box.run("--jobs", 2, "--env", "MIRROR=http://localhost:3128/simple").text
    assert sorted(box.marks) == ["bound 1", "bound 2", "closed", "closed", "hello hello", "hello hello"]
    assert "that the job left" not in said and "Warning" not in said


def test_services_and_published_ports_are_at_localhost(docker_box):
    box = docker_box
    box.write("stoker.toml", PRIVATE)
    box.engine.image(SMALL, "web", 'CMD ["sh", "-c", "echo served > /page; exec httpd -f -h /"]')
    box.steps(
        """
        - run: |
            get() { for _ in $(seq 300); do busybox wget -qO- 127.0.0.1:$1/page && return; sleep 0.1; done; }
            mark up ${{ matrix.n }}; await up 1; await up 2
            docker run -d -p 900${{ matrix.n }}:80 web
            mark $(get 8080) $(get ${{ job.services.web.ports[80] }}) $(get 900${{ matrix.n }})
        """,
        "strategy: {matrix: {n: [1, 2]}}\nservices: {web: {image: web, ports: ['8080:80']}}",
    )
    box.write("stoker.toml", f'{PRIVATE}\n[containers]\npull = "never"')
    box.run("--jobs", 2)
    assert box.marks[2:] == ["served served served"] * 2
