"""The cache service: version 2, which is Twirp, and version 1, which is REST."""

import itertools
import re

from msgspec import Struct

from stoker.errors import StokerError
from stoker.protocol import job_api
from stoker.worker.actions_toolkit import cache_versions
from stoker.worker.actions_toolkit.blobs import BlobService, BlockUpload
from stoker.worker.actions_toolkit.exchange import HttpExchange, RequestError
from stoker.worker.cache_roots import job_roots
from stoker.worker.connection import JobApiClient
from stoker.worker.workspace import JobFolders


class _CacheRequest(Struct, frozen=True):
    """The fields of any request that names one cache entry."""

    key: str
    version: str
    restore_keys: tuple[str, ...] = ()
    size_bytes: int | None = None


class _CommitRequest(Struct):
    size: int


class CacheService:
    """Implements both versions of the cache protocol with calls of the job API."""

    def __init__(self, client: JobApiClient, blobs: BlobService, folders: JobFolders) -> None:
        self._folders = folders
        self._roots = job_roots(folders)
        self._client = client
        self._blobs = blobs
        self._numbers = itertools.count(1)
        self._uploads: dict[object, tuple[_CacheRequest, BlockUpload]] = {}
        """By number for version 1, by key and version for version 2."""

    def _find(self, exchange: HttpExchange, keys: tuple[str, ...], version: str) -> tuple[str, str] | None:
        """Return the key that matches and its download URL, or None."""
        stored = self._client.call(job_api.ListCacheVersions(cache_versions.PREFIX), list[str])
        for candidate in cache_versions.for_finding(version, stored, self._folders):
            request = job_api.FindCache(tuple(filter(None, keys)), candidate, self._roots, annotate_refusal=True)
            if (hit := self._client.find(request, job_api.CacheMatch)) and hit.blob:
                return hit.key, self._blobs.download_url(exchange, hit.blob)
        return None

    def _reserve(self, name: object, entry: _CacheRequest) -> BlockUpload:
        entry = _CacheRequest(entry.key, cache_versions.for_saving(entry.version, self._folders))
        if not self._client.call(job_api.CheckCache(entry.key, entry.version, self._roots), bool):
            raise RequestError(409, f"a cache with the key {entry.key} exists already")
        self._uploads[name] = entry, BlockUpload(self._client)
        return self._uploads[name][1]

    def _reserved(self, name: object) -> tuple[_CacheRequest, BlockUpload]:
        if name not in self._uploads:
            raise RequestError(404, "this job has reserved no such cache")
        return self._uploads[name]

    def _commit(self, name: object, size: int | None) -> int:
        entry, upload = self._reserved(name)
        saved = self._client.call(job_api.SaveCache(upload.finish(size), entry.key, entry.version, self._roots), int)
        self._uploads.pop(name, None)
        return saved

    def get_download_url(self, exchange: HttpExchange) -> None:
        entry = exchange.message(_CacheRequest, "_ key restore_keys[] version")
        found = self._find(exchange, (entry.key, *entry.restore_keys), entry.version)
        answer = {"ok": True, "signed_download_url": found[1], "matched_key": found[0]} if found else {"ok": False}
        exchange.reply(answer, "ok signed_download_url matched_key")

    def create(self, exchange: HttpExchange) -> None:
        entry = exchange.message(_CacheRequest, "_ key version")
        try:
            upload = self._reserve((entry.key, entry.version), entry)
            answer = {"ok": True, "signed_upload_url": self._blobs.upload_url(exchange, upload)}
        except RequestError:
            raise
        except StokerError as error:  # clients show this as a warning, and take a failed request for a lost race
            answer = {"ok": False, "message": str(error)}
        exchange.reply(answer, "ok signed_upload_url message")

    def finalize(self, exchange: HttpExchange) -> None:
        entry = exchange.message(_CacheRequest, "_ key size_bytes version")
        saved = self._commit((entry.key, entry.version), entry.size_bytes)
        message = "" if saved else f"Another job has saved a cache with the key {entry.key} meanwhile"
        exchange.reply({"ok": bool(saved), "entry_id": saved, "message": message}, "ok entry_id message")

    def handle_version_1(self, exchange: HttpExchange, resource: str) -> None:
        match exchange.method, resource.split("/"):
            case "GET", ["cache"]:
                keys, version = exchange.query.get("keys", "").split(","), exchange.query.get("version", "")
                if found := self._find(exchange, tuple(keys), version):
                    exchange.answer_json({"cacheKey": found[0], "archiveLocation": found[1]})
                else:
                    exchange.answer(204)
            case "POST", ["caches"]:
                self._reserve(str(new := next(self._numbers)), exchange.message(_CacheRequest))
                exchange.answer_json({"cacheId": new}, 201)
            case "PATCH", ["caches", number]:
                self._reserved(number)[1].patch(_content_range(exchange), exchange.body())
                exchange.answer(204)
            case "POST", ["caches", number]:
                self._commit(number, exchange.message(_CommitRequest).size)
                exchange.answer(204)
            case _:
                raise RequestError(404, f"the cache service has no {exchange.method} {resource}")


def _content_range(exchange: HttpExchange) -> job_api.ByteSpan:
    match = re.fullmatch(r"bytes ([0-9]{1,15})-([0-9]{1,15})/.*", exchange.headers.get("content-range", ""))
    if not match:
        raise RequestError(400, "the request needs a Content-Range, such as 'bytes 0-99/*'")
    return job_api.ByteSpan(int(match[1]), int(match[2]) + 1 - int(match[1]))
