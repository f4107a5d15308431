"""Direct requests to the cache and artifact services: what the toolkit does not exercise, and what they must refuse."""

import hashlib
import io
import json
import socket
import sqlite3
import zipfile

import httpx
import pytest
from support.box import until
from support.node import action, configure, give_node, needs_node

pytestmark = needs_node()

PRINT_ADDRESS = "mark(JSON.stringify([env.ACTIONS_RESULTS_URL, env.ACTIONS_RUNTIME_TOKEN]))"


class WaitingJob(httpx.Client):
    """A job that waits while the test talks to its services."""

    def __init__(self, box, then=""):
        self.box, self.word = box, f"go{len(box.started)}"
        box.steps(f"- uses: o/tell@main\n- run: await {self.word}\n{then}")
        before = len(box.marks)
        self.started = box.start("run")
        url, self.token = json.loads(until(lambda: box.marks[before:])[0])
        super().__init__(base_url=url, headers={"Authorization": f"Bearer {self.token}"}, trust_env=False, timeout=60)

    def twirp(self, method, **fields):
        service = "Cache" if "Cache" in method else "Artifact"
        return self.post(f"twirp/github.actions.results.api.v1.{service}Service/{method}", json=fields)

    def save(self, key, data):
        self.put(self.twirp("CreateCacheEntry", key=key, version="v").json()["signed_upload_url"], content=data)
        return self.twirp("FinalizeCacheEntryUpload", key=key, version="v", sizeBytes=str(len(data))).json()

    def find(self, key):
        return self.twirp("GetCacheEntryDownloadURL", key=key, version="v").json().get("signed_download_url")

    def upload(self, name, data, **fields):
        self.put(self.twirp("CreateArtifact", name=name, version=4).json()["signed_upload_url"], content=data)
        return self.twirp("FinalizeArtifact", **{"name": name, "size": len(data)} | fields)

    def finish(self, status=0):
        self.box.mark(self.word)
        return self.started.finish(status)


@pytest.fixture
def box(box):
    give_node(box)
    box.remote("o/tell", action(main=PRINT_ADDRESS))
    return box


def zipped(files):
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return data.getvalue()


def test_token_and_signed_urls_work_only_for_their_own_job(box):
    first, other = WaitingJob(box), WaitingJob(box)
    assert first.base_url.host == "127.0.0.1"
    assert first.upload("a", zipped({"f": "x"})).json()["ok"]
    assert other.twirp("ListArtifacts").json() == {"artifacts": []}
    url = httpx.URL(first.twirp("GetSignedArtifactURL", name="a").json()["signed_url"])
    assert first.put(url, content=b"x").status_code == 403
    assert other.get(url.copy_with(port=other.base_url.port)).status_code == 403
    for header in (f"Bearer {first.token}", ""):
        other.headers["Authorization"] = header
        assert other.twirp("ListArtifacts").json()["code"] == "unauthenticated"
        assert other.get("_apis/artifactcache/cache?keys=k&version=v").status_code == 401
    first.finish()
    other.finish()


def test_a_job_without_such_an_action_opens_no_listener(box):
    box.remote("o/plain", {"action.yml": "runs: {using: composite, steps: []}"})
    count = "run: mark $(ls -l /proc/$PPID/fd | grep -c socket)"
    box.steps(f"- uses: o/plain@main\n- {count}\n- uses: o/tell@main\n- {count}")
    box.run()
    assert int(box.marks[2]) == int(box.marks[0]) + 1


def test_blocks_in_any_order_and_ranges(box):
    job = WaitingJob(box)
    url = httpx.URL(job.twirp("CreateCacheEntry", key="k", version="v").json()["signed_upload_url"])
    for name, data in (("c+", b"ccc"), ("a=", b"first try"), ("unused", b"?"), ("b/", b"b" * 2**21), ("a=", b"a")):
        assert job.put(url.copy_merge_params({"comp": "block", "blockid": name}), content=data).status_code == 201
    commit = url.copy_merge_params({"comp": "blocklist"})
    assert job.put(commit, content="<BlockList><Latest>z</Latest></BlockList>").status_code == 400
    job.put(commit, content="<BlockList><Latest>a=</Latest><Latest>b/</Latest><Latest>c+</Latest></BlockList>")
    assert job.twirp("FinalizeCacheEntryUpload", key="k", version="v", size_bytes=2**21 + 4).json()["ok"]
    found = job.find("k")
    assert job.get(found).content == b"a" + b"b" * 2**21 + b"ccc"
    assert job.head(found).headers["Content-Length"] == str(2**21 + 4)
    assert job.get(found, headers={"Range": f"bytes={2**21}-"}).content == b"bccc"
    assert job.get(found, headers={"x-ms-range": "bytes=0-1"}).content == b"ab"
    assert job.get(found, headers={"Range": "bytes=9999999-"}).status_code == 416
    job.finish()


def test_http_framing_and_limits(box):
    job = WaitingJob(box)
    target = "/twirp/github.actions.results.api.v1.ArtifactService/ListArtifacts"
    headers = f"Host: h\r\nAuthorization: Bearer {job.token}\r\n"
    post, chunked = f"POST {target} HTTP/1.1\r\n{headers}", "Transfer-Encoding: chunked\r\n\r\n"
    whole = f"{post}Content-Length: 2\r\n\r\n{{}}"

    def statuses(request):
        with socket.create_connection((job.base_url.host, job.base_url.port), 60) as client:
            client.sendall(request.encode())
            client.shutdown(socket.SHUT_WR)
            return [
                int(response[:3])
                for response in client.makefile("rb").read().split(b"HTTP/1.1 ")
                if response[:3].isdigit()
            ]

    assert statuses(whole + whole) == [200, 200]
    assert statuses(whole.replace("POST /", "POST //")) == [200]
    assert statuses(f"{post}{chunked}1;x=y\r\n{{\r\n1\r\n}}\r\n0\r\nTrailer: 1\r\n\r\n{whole}") == [200, 200]
    assert statuses(f"{post}Expect: 100-continue\r\nContent-Length: 2\r\n\r\n{{}}") == [100, 200]
    assert statuses(whole.replace("Bearer", "Other") + whole) == [401]  # an unread body ends the connection
    assert statuses(whole[:-1]) == []
    assert statuses(f"{post}{chunked}zz\r\n") == [400]
    assert statuses(f"{post}Content-Length: -1\r\n\r\n") == [400]
    assert statuses(f"GET /{'a' * 2**16} HTTP/1.1\r\n{headers}\r\n") == [414]
    assert statuses(post + "A: b\r\n" * 100 + "\r\n") == [431]
    assert statuses(f"DELETE / HTTP/1.1\r\n{headers}\r\n") == [501]
    assert job.post(target, content=b" " * (2**23 + 1)).status_code == 413
    job.finish()


def test_protocol_buffers(box):
    job = WaitingJob(box)

    def call(method, message):
        url = f"twirp/github.actions.results.api.v1.CacheService/{method}"
        return job.post(url, content=message, headers={"Content-Type": "application/protobuf"})

    created = call("CreateCacheEntry", b"\x0a\x02\x08\x01\x12\x03key\x1a\x01v").content
    assert created[:4] == b"\x08\x01\x12" + bytes([len(created) - 4])
    job.put(created[4:].decode(), content=b"x" * 300)
    assert call("FinalizeCacheEntryUpload", b"\x12\x03key\x18\xac\x02\x22\x01v").content[:4] == b"\x08\x01\x10\x01"
    found = call("GetCacheEntryDownloadURL", b"\x12\x01a\x1a\x01k\x1a\x01z\x22\x01v").content
    assert found.endswith(b"\x1a\x03key")
    assert job.get(found[4:-5].decode()).content == b"x" * 300
    assert "cut short" in call("CreateCacheEntry", b"\x12\x09key").json()["msg"]
    job.finish()


def test_truncated_or_malformed_uploads_are_not_stored(box):
    job = WaitingJob(box)
    number = job.post("_apis/artifactcache/caches", json={"key": "k", "version": "v"}).json()["cacheId"]
    entry, good = f"_apis/artifactcache/caches/{number}", zipped({"f": "x"})
    job.patch(entry, content=b"tail", headers={"Content-Range": "bytes 4-7/*"})
    refusals = {
        "holds 4 bytes, not 8": job.post(entry, json={"size": 8}),
        "not the 4 that were announced": job.patch(entry, content=b"he", headers={"Content-Range": "bytes 0-3/*"}),
        "needs a Content-Range": job.patch(entry, content=b"head"),
        "not a valid cache key": job.twirp("GetCacheEntryDownloadURL", key="a,b", version="v"),
        "missing required field `version`": job.twirp("CreateCacheEntry", key="k"),
        "malformed": job.post("_apis/artifactcache/caches", content=b"{"),
        "holds a slash": job.twirp("CreateArtifact", name="a/b"),
        "has not created": job.twirp("FinalizeArtifact", name="new"),
        "not 1": job.upload("a", good, size=1),
        "has the checksum": job.upload("a", good, hash="sha256:" + hashlib.sha256().hexdigest()),
        "not a zip file": job.upload("a", good[:-30]),
        "leads outside": job.upload("a", zipped({"d/../../f": "x"})),
        "since version 4": job.post("_apis/pipelines/workflows/1/artifacts"),
    }
    for cause, response in refusals.items():
        assert response.is_client_error and cause in response.json()["msg"]
    assert not job.find("k")
    assert job.twirp("ListArtifacts").json() == {"artifacts": []}
    job.finish()
    assert not list(box.store.glob("owners/*/*"))


def test_an_artifact_is_not_unpacked_through_a_link(box):
    (box.top / "outside").mkdir()
    (box.top / "outside/kept").write_text("mine")
    job = WaitingJob(
        box,
        f"- run: ln -s {box.top}/outside d; ln -s {box.top}/outside/kept f\n"
        "- {uses: actions/download-artifact@v4, with: {name: files}}\n"
        "- run: mark $(cat f absolute)\n"
        "- {uses: actions/download-artifact@v4, with: {name: folder}}",
    )
    job.upload("files", zipped({"f": "new ", "/absolute": "inside"}))
    job.upload("folder", zipped({"d/planted": "x"}))
    assert "leads outside" in job.finish(1).text
    assert box.marks[-1] == "new inside"
    assert {path.name: path.read_text() for path in (box.top / "outside").iterdir()} == {"kept": "mine"}


def test_eviction_by_size_and_age(box):
    configure(box, f"cache_size_gb = {250 / 1024**3}\ncache_days = 2")
    job = WaitingJob(box)
    job.save("a", b"a" * 100)
    job.save("b", b"b" * 100)
    being_read = job.find("b")
    job.find("a")
    job.save("c", b"c" * 100)
    assert [key for key in "abc" if job.find(key)] == ["a", "c"]
    assert job.get(being_read).content == b"b" * 100
    with sqlite3.connect(box.store / "stoker.db") as database:
        database.execute("UPDATE caches SET used_at = used_at - 86400 * iif(key = 'a', 3, 1)")
    job.save("d", b"d")
    assert [key for key in "acd" if job.find(key)] == ["c", "d"]
    job.finish()
    assert len(list(box.store.glob("caches/*"))) == 2
