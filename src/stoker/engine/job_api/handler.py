"""Answers one job's calls to the job API. Each job has its own handles, so it reaches only what it was given."""

import asyncio
import os
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec.structs import replace

from stoker.config.settings import Settings
from stoker.engine.job_api import uploads
from stoker.engine.job_api.caches import JobCacheApi
from stoker.engine.job_api.handles import FileHandles
from stoker.engine.job_api.superseded_runs import superseded
from stoker.engine.request import RunRequest
from stoker.engine.results import observation, save_reports
from stoker.engine.sources import LocatedCommit, SourceProvider
from stoker.engine.threads import in_thread
from stoker.errors import StokerError
from stoker.protocol import job_api, wire
from stoker.protocol.events import Annotation
from stoker.store.history.artifacts import ArtifactRecord
from stoker.store.history.records import JobRecord, RunRecord
from stoker.store.store import Store

_HARMLESS_TO_REPEAT = (
    job_api.ReadBlob,
    job_api.WriteUpload,
    job_api.GetItemTimes,
    job_api.SettleShard,
    job_api.GetCredentials,
    job_api.RenewToken,
)
"""Their replies are not kept. Those with credentials must never be written to the store."""


def _check_artifact_access(run: RunRecord, other: RunRecord) -> None:
    """Raise StokerError unless the run may download the other's artifacts."""
    if other.project != run.project:
        raise StokerError(f"run {other.id} belongs to another repository", "check 'run-id'")
    if other.origin == "hand" and run.origin != "hand":
        raise StokerError(f"run {other.id} was started by hand, so no served run gets its artifacts", "check 'run-id'")
    if run.origin == "fork" and (other.origin, other.branch) != (run.origin, run.branch):
        raise StokerError(f"a fork's run gets only the artifacts of its own branch, and not those of run {other.id}")


def _upload_used_up_by(request: job_api.JobApiRequest) -> int:
    """Return the handle of the upload that the request moves or replaces, or 0 if there is none."""
    if isinstance(request, job_api.SaveArtifact | job_api.SaveCache):
        return request.upload
    return request.handle if isinstance(request, job_api.ArrangeUpload) else 0


class JobApi:
    def __init__(
        self,
        store: Store,
        scratch: Path,
        sources: Callable[[], SourceProvider],
        settings: Settings,
        request: RunRequest,
        run: RunRecord,
        job: JobRecord,
        cache_mode: str,
        credentials: Callable[[], Awaitable[job_api.Credentials]],
        renew_token: Callable[[], Awaitable[job_api.JobToken]],
    ) -> None:
        """`sources` raises StokerError if the repository has left the configuration since the job started."""
        self._store = store
        self._scratch = scratch
        self._get_sources = sources
        self._request = request
        self._run = run
        self._job = job
        self._caches = JobCacheApi(store.caches, settings.actions, request, run, cache_mode)
        self._pages_url = "" if run.origin == "hand" else (settings.server.url or "").rstrip("/")
        self._credentials = credentials
        self._renew_token = renew_token
        self._handles = FileHandles(scratch / f"job-{job.id}")
        self._artifacts: dict[int, job_api.StoredArtifact] = {}
        self._located: dict[int, LocatedCommit] = {}
        self._pending: dict[int, asyncio.Task[None]] = {}

    @property
    def _sources(self) -> SourceProvider:
        return self._get_sources()

    def answer(
        self, call: wire.Call, send: Callable[[wire.Reply], None], may_recur: bool, fail: Callable[[Exception], object]
    ) -> None:
        """Answer a call in the background.

        If `may_recur`, the connection can drop and the call be sent again. It still takes effect only once.
        """
        remembered = may_recur and not isinstance(call.request, _HARMLESS_TO_REPEAT)

        async def respond() -> None:
            value, message, hint = wire.encode(None), "", ""
            try:
                if remembered and (earlier := self._handles.reply(call.id)):
                    send(msgspec.msgpack.decode(earlier, type=wire.Reply))
                    return
                upload = _upload_used_up_by(call.request) if remembered else 0
                was_cut_short = bool(upload) and self._handles.hold_upload(call.id, upload)
                value = wire.encode(await self._handle(call.request, was_cut_short))
            except StokerError as error:
                message, hint = error.message, error.hint
            except OSError as error:
                message = f"Stoker's store: {error.strerror}"
            except Exception as error:  # a fault of the engine, which must not pass for the job's
                fail(error)
                return
            reply = wire.Reply(call.id, msgspec.Raw(value), message, hint)
            if remembered:
                with suppress(OSError):
                    self._handles.keep_reply(call.id, wire.encode(reply))
            send(reply)

        if call.id not in self._pending or self._pending[call.id].done():
            task = self._pending[call.id] = asyncio.create_task(respond())
            task.add_done_callback(lambda _: self._pending.get(call.id) is task and self._pending.pop(call.id))

    def close(self) -> None:
        for task in self._pending.values():
            task.cancel()
        self._handles.close()

    async def _handle(self, request: job_api.JobApiRequest, was_cut_short: bool) -> object:
        store, run, handles = self._store, self._run, self._handles
        match request:
            case job_api.ReadBlob():
                with self._readable(request.handle).open("rb") as file:
                    return os.pread(file.fileno(), min(request.size, job_api.CHUNK), request.offset)
            case job_api.StartUpload():
                handle, path = handles.new("upload")
                path.touch()
                return handle
            case job_api.WriteUpload():
                with handles.require("upload", request.handle).open("r+b") as upload:
                    upload.seek(request.offset)
                    return upload.write(request.data)
            case job_api.ArrangeUpload():
                path = handles.require("upload", request.handle)
                return await asyncio.to_thread(uploads.arrange, path, request.spans)
            case job_api.RegisterRunner():
                raise StokerError("only a scale set's worker can register one of GitHub's runners")
            case job_api.GetCredentials():
                return await self._credentials()
            case job_api.RenewToken():
                return await self._renew_token()
            case job_api.GetSource() | job_api.GetSubmodule():
                return await self._source(request)
            case job_api.GetAction():
                self._scratch.mkdir(exist_ok=True)
                located = await in_thread(self._sources.locate_action, request.repository, request.ref, request.login)
                tar = await in_thread(self._sources.archive, located, self._scratch)
                return job_api.ActionArchive(located.commit, self._blob(tar), located.note)
            case job_api.GetLfsObject():
                source = await self._located_source(request.source, request.login)
                return self._blob(await in_thread(self._sources.lfs_object, source, request.oid))
            case job_api.GetUv():
                from stoker.remote_install.bundle import uv_folder

                return self._blob(await asyncio.to_thread(uv_folder, request.platform, store.home) / request.program)
            case job_api.GetNode():
                from stoker.remote_install.bundle import tool_archive

                archive = await asyncio.to_thread(tool_archive, "node", request.cpu, store.home)
                return self._blob(archive) if archive else job_api.Blob(0, 0)
            case job_api.CheckArtifact():
                return store.artifacts.resolve_upload_name(self._job, request.name, overwrite=False)
            case job_api.DeleteArtifact():
                return store.artifacts.remove(
                    [item for item in store.artifacts.list_current(run.id) if item.id == request.id]
                )
            case job_api.SaveArtifact():
                path = handles.require("upload", request.upload)
                digest = await asyncio.to_thread(
                    uploads.make_artifact, path, request.name, request.digest, request.is_zip
                )
                saved = store.artifacts.find_upload(self._job, request.name, digest) if was_cut_short else None
                return self._artifact(saved or store.artifacts.add(self._job, request, path, digest))
            case job_api.ListArtifacts():
                other = store.runs.get(request.run or run.id)
                _check_artifact_access(run, other)
                return [self._artifact(artifact) for artifact in store.artifacts.list_current(other.id)]
            case job_api.GetArtifactTraffic():
                own = (item for item in store.artifacts.list_current(run.id) if item.job == self._job.id)
                uploaded = {item.name: self._blob(store.artifacts.path(item)) for item in own}
                return job_api.ArtifactTraffic(uploaded, list(map(self._blob, handles.all("downloaded"))))
            case job_api.SaveReports():
                observed, path = (
                    observation(store, run, self._request.commit_time, self._job),
                    handles.require("upload", request.upload),
                )
                await asyncio.to_thread(save_reports, store.home, observed, path, bool(store.database.on_wait))
                return None
            case job_api.FindCache():
                found = await self._caches.find(request, self._pin)
                if found and found.refusal and request.annotate_refusal:
                    store.runs.add_annotation(self._job.id, Annotation(0, "notice", found.explain_refusal()))
                return found
            case job_api.ListCacheVersions():
                return self._caches.versions(request.prefix)
            case job_api.CheckCache():
                return await self._caches.is_new(request)
            case job_api.SaveCache():
                return await self._caches.save(request, handles.require("upload", request.upload))
            case job_api.GetItemTimes() | job_api.SaveItemTimes() | job_api.SettleShard():
                from stoker.engine.job_api.item_times import answer_item_call

                return await answer_item_call(store, run, self._job, request)
            case job_api.HandleGpuFaults():  # the job's launch has taken note of it
                return None
            case job_api.CancelRuns():
                older = superseded(run, store.runs.unfinished(), request)
                reason = f"run {run.id} superseded it"
                return [item.id for item in older if store.runs.request_cancel(item.id, reason, force=request.force)]

    def _pin(self, path: Path) -> job_api.Blob:
        """Hard-link a stored file, which keeps it until the job ends even if it is evicted."""
        handle, link = self._handles.new("blob")
        link.hardlink_to(path)
        return job_api.Blob(handle, link.stat().st_size)

    def _readable(self, handle: int) -> Path:
        """Return a handle's file. An artifact is pinned when first read, since a merge deletes what it downloads."""
        artifact, held = (self._handles.path(kind, handle) for kind in ("artifact", "downloaded"))
        if not artifact.is_symlink():
            return self._handles.require("blob", handle)
        if not held.exists():
            held.hardlink_to(artifact.readlink())
        return held

    def _blob(self, path: Path, kind: str = "blob") -> job_api.Blob:
        handle, link = self._handles.new(kind)
        link.symlink_to(path)
        return job_api.Blob(handle, path.stat().st_size)

    def _artifact(self, record: ArtifactRecord) -> job_api.StoredArtifact:
        if record.id not in self._artifacts:  # the toolkit lists all of them before each download
            path = self._store.artifacts.path(record)
            blob = self._blob(path, "artifact")
            raw_file = uploads.find_raw_file(path) if record.is_raw else None
            url = self._pages_url and f"{self._pages_url}/runs/{record.run}/artifacts/{record.id}"
            self._artifacts[record.id] = job_api.StoredArtifact(
                record.id, record.name, record.digest, blob, path.stat().st_mtime, raw_file, url
            )
        return self._artifacts[record.id]

    async def _locate(self, request: job_api.GetSource | job_api.GetSubmodule) -> LocatedCommit:
        if isinstance(request, job_api.GetSource):
            return await in_thread(self._sources.locate, request)
        login = request.login
        parent = await self._located_source(request.parent, login)
        return await in_thread(self._sources.submodule, parent, request.path, request.url, request.commit, login)

    async def _located_source(self, handle: int, login: job_api.GitLogin) -> LocatedCommit:
        if handle not in self._located:  # it was given before a restart
            asked = self._handles.require("source", handle).read_bytes()
            request = msgspec.msgpack.decode(asked, type=job_api.GetSource | job_api.GetSubmodule)
            self._located[handle] = await self._locate(replace(request, login=login))
        return self._located[handle]

    async def _source(self, request: job_api.GetSource | job_api.GetSubmodule) -> job_api.RepositorySource:
        handle, asked = self._handles.new("source")
        asked.write_bytes(wire.encode(replace(request, login=job_api.NO_LOGIN)))
        located = self._located[handle] = await self._locate(request)
        url, token_server = self._sources.origin_of_checkout(located, request.login)
        if isinstance(request, job_api.GetSubmodule):
            request = job_api.GetSource("", "", request.depth, tags=True)
        pack = await in_thread(self._sources.pack, located, request, self._scratch)
        return job_api.RepositorySource(
            handle,
            located.commit,
            located.ref,
            url,
            self._blob(pack.path),
            pack.plan.shallow,
            pack.plan.refs,
            located.note,
            pack.plan.prefixes,
            token_server,
            pack.plan.default_branch,
        )
