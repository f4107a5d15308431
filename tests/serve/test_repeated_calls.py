"""A job repeats a call that a crash of the service has left unanswered. Its upload is then stored whole, and once."""

import asyncio
import itertools
import zipfile
from types import SimpleNamespace
from unittest.mock import patch

import msgspec
import pytest

from stoker.config.settings import Settings
from stoker.engine.job_api.handler import JobApi
from stoker.protocol import job_api, wire
from stoker.store.history.records import JobRecord, RunRecord
from stoker.store.store import Store
from stoker.workflow.triggers import TriggerEvent

MAIN = "refs/heads/main"


class CrashError(Exception):
    """Stands for a kill of the service."""


class Job:
    """A job whose every call goes to a newly started service."""

    def __init__(self, store):
        self.store = store
        self.run = RunRecord(project="a/b", file="w", workflow="w", event="push", ref=MAIN, branch="", sha="", actor="")
        self.run.origin = "served"
        store.create_run(self.run, b"{}")
        self.record = JobRecord(run=self.run.id, attempt=1, key="a", path="a", name="a", labels=())
        store.runs.save_job(self.record)
        self._call_ids = itertools.count(1)

    async def _send(self, call):
        request, scratch = SimpleNamespace(event=TriggerEvent("push", MAIN, {})), self.store.home / "scratch"
        api = JobApi(self.store, scratch, None, Settings(), request, self.run, self.record, "", None, None)
        answered = asyncio.get_running_loop().create_future()
        api.answer(call, answered.set_result, True, answered.set_exception)
        return await answered

    def call(self, request, crash=None):
        """With `crash`, the call is first made under that patch, and its answer is lost."""
        call = wire.Call(next(self._call_ids), request)
        if crash:
            with crash(), pytest.raises(CrashError):
                asyncio.run(self._send(call))
        reply = asyncio.run(self._send(call))
        assert not reply.error
        return msgspec.msgpack.decode(reply.value)

    def upload(self, data):
        handle = self.call(job_api.StartUpload())
        self.call(job_api.WriteUpload(handle, 0, data))
        return handle


@pytest.fixture
def job(tmp_path):
    with Store(tmp_path / "home") as store:
        yield Job(store)


def before_the_reply():
    return patch.object(wire, "encode", side_effect=[wire.encode(None), CrashError])


def before_the_commit():
    return patch("stoker.store.history.artifacts.ArtifactStore.remove", side_effect=CrashError)


@pytest.mark.parametrize("crash", [before_the_reply, before_the_commit])
@pytest.mark.parametrize("append", [False, True])
def test_an_artifact_is_saved_once(job, crash, append):
    job.call(job_api.SaveArtifact(job.upload(b"weights"), "model", is_zip=False, append=append), crash)
    (artifact,) = job.store.artifacts.list_current(job.run.id)
    with zipfile.ZipFile(path := job.store.artifacts.path(artifact)) as archive:
        assert archive.read("model") == b"weights"
    assert path.stat().st_nlink == 1


def test_the_parts_of_a_cache_are_arranged_once(job):
    upload = job.upload(b"second first ")
    job.call(job_api.ArrangeUpload(upload, [job_api.ByteSpan(7, 6), job_api.ByteSpan(0, 6)]), before_the_reply)
    job.call(job_api.SaveCache(upload, "key", "1"), before_the_reply)
    (entry,) = job.store.caches.with_key("a/b", MAIN, "key", "1")
    assert job.store.caches.path(entry).read_bytes() == b"first second"
