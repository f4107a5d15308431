"""Choosing the Node that runs an action.

The mirror is a local server, and each Node is a script that prints its version.
"""

import hashlib
import io
import tarfile
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from support.node import ARCH, action, configure


def stand_in(version):
    return f'[ "$1" = -p ] && echo {version} $0 || mark {version}'


class Mirror(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        self.server.asked.append(self.path)


@pytest.fixture
def mirror(box):
    server = ThreadingHTTPServer(("127.0.0.1", 0), partial(Mirror, directory=box.top / "dist"))
    server.asked = []
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    configure(box, f'[actions]\nnode_mirror = "http://127.0.0.1:{server.server_port}/"')
    box.env["no_proxy"] = "127.0.0.1"
    box.command("node", "exit 127")
    box.remote("o/a", action("node24", main=""))
    box.steps("- uses: o/a@main", job="strategy: {matrix: {n: [1, 2]}, fail-fast: false}")
    yield server
    server.shutdown()
    server.server_close()


def publish(box, member="bin/node", checksum=None):
    name, program = f"node-v24.1.2-linux-{ARCH}", f"#!/bin/sh\n{stand_in('24.1.2')}\n".encode()
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w:gz") as archive:
        entry = tarfile.TarInfo(f"{name}/{member}")
        entry.size, entry.mode = len(program), 0o755
        archive.addfile(entry, io.BytesIO(program))
    checksum = checksum or hashlib.sha256(data.getvalue()).hexdigest()
    listing = f"{'0' * 64}  {name}-musl.tar.gz\n{checksum}  {name}.tar.gz\n{'1' * 64}  {name}.tar.xz\n"
    box.write("dist/latest-v24.x/SHASUMS256.txt", listing, box.top)
    box.write(f"dist/v24.1.2/{name}.tar.gz", data.getvalue(), box.top)


def test_a_missing_version_is_fetched_once(box, mirror):
    box.command("node", stand_in("22.0.0"))
    publish(box)
    box.run()
    assert sum(path.endswith(".tar.gz") for path in mirror.asked) == 1
    assert (box.store / f"tools/node/24.1.2/{ARCH}.complete").exists()
    mirror.asked.clear()
    box.run()
    assert box.marks == ["24.1.2"] * 4
    assert not mirror.asked


def test_host_node_is_used_if_its_version_matches(box, mirror):
    box.command("node", stand_in("24.0.0"))
    box.run()
    assert box.marks == ["24.0.0"] * 2
    assert not mirror.asked


@pytest.mark.parametrize(
    ("fault", "cause"), [({"checksum": "f" * 64}, "not the published ffff"), ({"member": "../../x"}, "leads outside")]
)
def test_a_bad_download_is_never_run_or_kept(box, mirror, fault, cause):
    box.command("node", stand_in("22.0.0"))
    publish(box, **fault)
    assert cause in box.run(status=3).text
    assert not box.marks
    assert not [path for path in box.store.glob("tools/**/*") if path.is_file() and path.suffix != ".lock"]


def test_another_version_is_used_when_the_mirror_fails(box, mirror):
    box.command("node", stand_in("22.0.0"))
    text = box.run().text
    assert "Node 22 stands in for Node 24" in text and "answers 404" in text
    assert box.marks == ["22.0.0"] * 2


def test_no_node_at_all_is_the_machines_fault(box, mirror):
    assert "install Node 24 on this machine, or set 'node_mirror'" in box.run(status=3).text
