"""The built-in actions/cache, actions/cache/restore and actions/cache/save."""

import gzip
import hashlib
import io
import itertools
import os
import tarfile
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import IO

from stoker.errors import StokerError
from stoker.protocol import job_api, storage_rules
from stoker.worker.actions.inputs import ActionInputs
from stoker.worker.cache_roots import job_roots, replace_root
from stoker.worker.connection import UploadStream
from stoker.worker.files import archives, globs
from stoker.worker.steps.running_step import RunningStep
from stoker.worker.warm_caches import job_caches
from stoker.worker.warm_caches.tools import TOOLS, overlaps


def _take_over_from_warm_caches(running: RunningStep, paths: list[str]) -> list[str]:
    """Give the job its own cache for each tool that it caches itself, and return the paths to use.

    A warm cache is shared with running jobs, so nothing is restored into one. A path in one, such as `pip cache dir`
    prints, is replaced by the tool's default.
    """
    if not (caches := job_caches.current()):
        return paths
    job, files = running.job, running.executor.files

    def replace(line: str) -> str:
        path = line.strip().removeprefix("!")
        default = caches.default_of(Path(path))
        return line.replace(path, str(job.folders.home / default)) if default else line

    paths = list(map(replace, paths))
    roots = globs.roots(files.patterns(paths))
    for tool in TOOLS:
        if any(overlaps(root, files.resolve(f"~/{tool.default}")) for root in roots):
            caches.withdraw(tool, job.folders.home, running.executor.default_env, job.env.workflow)
    return paths


class CacheEntry:
    """The paths of one cache. They are stored by their index in the list, since each job has different folders."""

    def __init__(self, running: RunningStep, paths: list[str]) -> None:
        folders = running.job.folders
        paths = _take_over_from_warm_caches(running, paths)
        self.files = running.executor.files
        self.patterns = self.files.patterns(paths)
        self.roots = globs.roots(self.patterns)
        self.version = hashlib.sha256(replace_root("\n".join(paths), folders, "").encode()).hexdigest()
        self._job_roots = job_roots(folders)

    def restore(self, running: RunningStep, keys: tuple[str, ...], lookup_only: bool = False) -> str:
        """Restore the cache. Return the key that matched, or an empty string."""
        hit = running.api.find(job_api.FindCache(keys, self.version, self._job_roots), job_api.CacheMatch)
        if hit and hit.refusal:
            running.log.annotate("notice", hit.explain_refusal())
        if hit is None or hit.blob is None:
            running.log.say(f"No cache was found for: {', '.join(keys)}")
            return ""
        if not lookup_only:
            with tempfile.TemporaryFile(dir=running.job.folders.root) as file:
                running.api.download(hit.blob, file)
                try:
                    self._unpack(running, file)
                except archives.TAR_ERRORS as error:
                    raise StokerError(f"the cache {hit.key} is damaged: {error}", "use another key") from None
        running.log.say(f"Cache {'found' if lookup_only else 'restored'} with the key: {hit.key}")
        return hit.key

    def _unpack(self, running: RunningStep, file: IO[bytes]) -> None:
        with tarfile.open(fileobj=file, mode="r:gz") as archive, ExitStack() as stack:
            targets = [stack.enter_context(self.files.writing(root)) for root in self.roots]
            for member in archive:
                running.check()
                index, _, name = member.name.partition("/")
                archives.extract(archive, member, targets[int(index)], name)

    def save(self, running: RunningStep, key: str) -> None:
        with self.files.reading(self.patterns, follow=False, keep_links=True) as resolve:
            self._pack(running, key, self._members(resolve))

    def _members(self, resolve: globs.PathResolver | None) -> Iterator[tuple[str, str]]:
        """Yield each file's path and its name in the archive, which is `N/path` for the Nth root."""
        for index, root in enumerate(self.roots):
            for path, host_path in globs.search(self.patterns, root, False, resolve=resolve):
                name = f"{index}/{path.relative_to(root)}".removesuffix("/.")
                yield os.path.realpath(host_path) if path == root else str(host_path), name

    def _pack(self, running: RunningStep, key: str, found: Iterator[tuple[str, str]]) -> None:
        if (first := next(found, None)) is None:
            running.log.annotate("warning", "The paths to cache do not exist, so no cache is saved")
            return
        target = UploadStream(running.api)
        with (
            io.BufferedWriter(target, job_api.CHUNK) as stream,
            gzip.GzipFile(fileobj=stream, mode="wb", compresslevel=1) as packed,
            tarfile.open(fileobj=packed, mode="w|") as archive,
        ):
            for host_path, name in itertools.chain([first], found):
                running.check()
                archive.inodes.clear()  # type: ignore[attr-defined]  # so that a hard link is stored as a file
                archive.add(host_path, name, recursive=False)
        is_new = running.api.call(job_api.SaveCache(target.handle, key, self.version, self._job_roots), int)
        running.log.say(f"Cache saved with the key: {key}" if is_new else f"A cache with the key {key} exists already")

    def save_afterwards(self, running: RunningStep, key: str, restored: str) -> None:
        """Register a post step that saves the cache if the job succeeds. A failure to save does not fail the job."""

        def post(running: RunningStep) -> None:
            if restored == key:
                running.log.say(f"The cache was restored with its own key, {key}, so it is not saved")
            else:
                with running.job.containers.own_files():
                    self.save_or_warn(running, key)

        running.defer(post, "success()")

    def save_or_warn(self, running: RunningStep, key: str) -> None:
        try:
            storage_rules.check_cache_keys((key,))
            self.save(running, key)
        except (StokerError, OSError) as error:
            running.log.annotate("warning", f"The cache is not saved: {error}")


def _restore(running: RunningStep, inputs: ActionInputs) -> tuple[CacheEntry, str, str]:
    key, entry = inputs.required("key"), CacheEntry(running, inputs.required("path").splitlines())
    matched = entry.restore(running, (key, *inputs.lines("restore-keys")), inputs.flag("lookup-only"))
    if not matched and inputs.flag("fail-on-cache-miss"):
        raise StokerError(f"there is no cache for the key {key}, and 'fail-on-cache-miss' is set")
    if matched:  # on a miss GitHub leaves the output unset
        running.effects.outputs["cache-hit"] = str(matched == key).lower()
    return entry, key, matched


def restore(running: RunningStep, inputs: ActionInputs) -> None:
    _, key, matched = _restore(running, inputs)
    running.effects.outputs |= {"cache-primary-key": key, "cache-matched-key": matched}


def save(running: RunningStep, inputs: ActionInputs) -> None:
    CacheEntry(running, inputs.required("path").splitlines()).save_or_warn(running, inputs.required("key"))


def restore_and_save(running: RunningStep, inputs: ActionInputs) -> None:
    entry, key, matched = _restore(running, inputs)
    entry.save_afterwards(running, key, matched)
