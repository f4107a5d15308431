"""Answers one job's calls about the entries of `actions/cache`.

An entry that names the folders of the job that saved it, as a virtual environment does, is kept from any job whose
folders are elsewhere: it would lead that job to a neighbour's files. Such a job saves its own under the same key.
"""

import asyncio
from collections.abc import Callable
from pathlib import Path

from stoker.config.actions import ActionsConfig
from stoker.engine.request import RunRequest
from stoker.errors import StokerError
from stoker.expressions.values import to_text
from stoker.protocol import job_api
from stoker.store.caches import MANUAL_RUN_PREFIX, CacheRecord, CacheStore, try_scope
from stoker.store.history.records import RunRecord


class JobCacheApi:
    def __init__(
        self, caches: CacheStore, limits: ActionsConfig, request: RunRequest, run: RunRecord, cache_mode: str
    ) -> None:
        self._caches = caches
        self._limits = limits
        self._event = request.event
        self._run = run
        self._mode = cache_mode or "write"
        self._scope = {"hand": MANUAL_RUN_PREFIX, "fork": "untrusted:"}.get(run.origin, "") + run.ref
        """A manual run or a fork's merged pull request has a branch's ref, but must not write that branch's caches."""
        if run.bisection:
            self._scope = try_scope(run.bisection) + run.sha

    def _readable_refs(self) -> list[str]:
        if self._mode not in ("read", "write"):
            return []
        branches = (self._event.get("pull_request", "base", "ref"), self._event.get("repository", "default_branch"))
        refs = [self._run.ref, *(f"refs/heads/{branch}" for branch in branches if branch)]
        own = [MANUAL_RUN_PREFIX + ref for ref in refs] if self._run.origin == "hand" else []
        return list(dict.fromkeys([self._scope, *own, *refs]))

    async def _obstacle(self, entry: CacheRecord, roots: tuple[str, ...]) -> str:
        """Return why a job with these roots must not restore the entry, or an empty string.

        The entry is searched only once, and only when a job in another place asks for it.
        """
        from stoker.store import cache_contents

        if entry.saved_under == job_api.join_roots(roots):
            return ""
        if entry.named_roots is None:
            name = to_text(self._event.get("repository", "full_name")).rpartition("/")[2]
            saved_under = job_api.split_roots(entry.saved_under)
            try:
                found = await asyncio.to_thread(cache_contents.find_roots, self._caches.path(entry), saved_under, name)
            except FileNotFoundError:
                return "it has just been evicted"
            except cache_contents.UnsearchableError:
                return "it was saved under another path, and zstd is missing or cannot unpack it to look for that path"
            self._caches.set_named_roots(entry, job_api.join_roots(found))
        return cache_contents.explain_misfit(job_api.split_roots(entry.named_roots or ""), roots)

    async def find(self, request: job_api.FindCache, pin: Callable[[Path], job_api.Blob]) -> job_api.CacheMatch | None:
        refused = None
        for entry in self._caches.find(self._run.project, self._readable_refs(), request.keys, request.version):
            if obstacle := await self._obstacle(entry, request.roots):
                refused = refused or job_api.CacheMatch(entry.key, None, obstacle)
            elif self._caches.mark_used(entry):
                return job_api.CacheMatch(entry.key, pin(self._caches.path(entry)))
        return refused if request.roots else None  # the worker of an earlier release knows no refusals

    def versions(self, prefix: str) -> set[str]:
        return self._caches.versions(self._run.project, self._readable_refs(), prefix)

    async def is_new(self, request: job_api.CheckCache | job_api.SaveCache) -> bool:
        """Return whether the key has no entry that this job could restore."""
        if self._run.bisection and self._mode == "read":
            raise StokerError("cache write denied: a try of a bisection saves no caches")
        if self._mode not in ("write", "write-only"):
            raise StokerError(f"cache write denied: the job's cache-mode is '{self._mode}'")
        for entry in self._caches.with_key(self._run.project, self._scope, request.key, request.version):
            if not await self._obstacle(entry, request.roots):
                return False
        return True

    async def save(self, request: job_api.SaveCache, upload: Path) -> int:
        if not await self.is_new(request):
            return 0
        project, roots = self._run.project, job_api.join_roots(request.roots)
        saved_id = self._caches.add(project, self._scope, request.key, request.version, upload, roots)
        size = int(self._limits.cache_size_gb * 1024**3)
        if not self._run.bisection:
            self._caches.enforce_limits(project, self._run.origin == "hand", self._limits.cache_days, size)
        return saved_id
