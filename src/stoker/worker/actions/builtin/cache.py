"""The built-in actions/cache, actions/cache/restore and actions/cache/save."""

import gzip
import hashlib
import io
import itertools
import os
import re
import tarfile
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, suppress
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
        self._paths = paths
        self.patterns = self.files.patterns(paths)
        self._included = [pattern for pattern in self.patterns if not pattern.negated]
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
                except (*archives.TAR_ERRORS, OSError, zlib.error, StokerError) as error:
                    running.log.annotate("warning", f"The cache {hit.key} could not be restored: {error}")
                    return ""
        running.log.say(f"Cache {'found' if lookup_only else 'restored'} with the key: {hit.key}")
        return hit.key

    def _unpack(self, running: RunningStep, file: IO[bytes]) -> None:
        with tarfile.open(fileobj=file, mode="r:gz") as archive, ExitStack() as stack:
            targets = [stack.enter_context(self.files.writing(root)) for root in self.roots]
            folders = []
            for member in archive:
                running.check()
                index, _, name = member.name.partition("/")
                archives.extract(archive, member, targets[int(index)], name)
                if member.isdir():
                    folders.append((targets[int(index)] / name, member))
            for path, member in reversed(folders):
                with suppress(PermissionError):  # a folder that was there already may be another user's
                    archives.set_mode_and_time(path, member)

    def save(self, running: RunningStep, key: str) -> None:
        globs.refuse_relative_parts(self._paths)
        with self.files.reading(self._included, follow=False, keep_links=True) as resolve:
            self._pack(running, key, self._members(resolve))

    def _members(self, resolve: globs.PathResolver | None) -> Iterator[tuple[str, str]]:
        """Yield each file's path and its name in the archive, which is `N/path` for the Nth root.

        The real action gives each matching folder to `tar`, so `!folder/file` excludes nothing from `folder`.
        """
        has_exclusions = self._included != self.patterns
        for index, root in enumerate(self.roots):
            for path, host_path in globs.search(self._included, root, False, resolve=resolve):
                if has_exclusions and not globs.selects_whole_folders(self.patterns, path, host_path.is_dir()):
                    continue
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
                archives.add(archive, host_path, name)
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


def _paths(inputs: ActionInputs) -> list[str]:
    inputs.required("path")
    return [re.sub(r"^!\s+", "!", line) for line in inputs.lines("path")]


def _restore(running: RunningStep, inputs: ActionInputs, entry: CacheEntry) -> str:
    """Restore the cache and set `cache-hit`. Return the key that matched, or an empty string."""
    key = inputs.required("key")
    matched = entry.restore(running, (key, *inputs.lines("restore-keys")), inputs.is_true("lookup-only"))
    if matched or inputs.version == (4, 1, 0):  # every other release leaves the output unset on a miss
        running.effects.outputs["cache-hit"] = str(matched == key).lower()
    return matched


def _check_for_miss(inputs: ActionInputs, matched: str) -> None:
    if not matched and inputs.is_true("fail-on-cache-miss"):
        raise StokerError(f"there is no cache for the key {inputs.text('key')}, and 'fail-on-cache-miss' is set")


def restore(running: RunningStep, inputs: ActionInputs) -> None:
    running.effects.outputs["cache-primary-key"] = inputs.required("key")
    if matched := _restore(running, inputs, CacheEntry(running, _paths(inputs))):
        running.effects.outputs["cache-matched-key"] = matched
    _check_for_miss(inputs, matched)


def save(running: RunningStep, inputs: ActionInputs) -> None:
    if missing := [name for name in ("key", "path") if not inputs.text(name)]:
        running.log.annotate("warning", f"The cache is not saved, since the input '{missing[0]}' is empty")
    else:
        CacheEntry(running, _paths(inputs)).save_or_warn(running, inputs.text("key"))


def restore_and_save(running: RunningStep, inputs: ActionInputs) -> None:
    entry = CacheEntry(running, _paths(inputs))
    matched = _restore(running, inputs, entry)
    entry.save_afterwards(running, inputs.text("key"), matched)
    _check_for_miss(inputs, matched)
