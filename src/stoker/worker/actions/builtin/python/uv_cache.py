"""The cache of setup-uv: where uv keeps it, and `enable-cache`."""

from urllib.parse import quote

from stoker.config.warm_cache_paths import is_warm
from stoker.gpu.inventory import cpu_architecture
from stoker.worker.actions.builtin.cache import CacheEntry
from stoker.worker.actions.builtin.python.job_setup import in_working_directory
from stoker.worker.actions.builtin.python.uv_programs import InstalledUv
from stoker.worker.actions.inputs import ActionInputs
from stoker.worker.steps.running_step import RunningStep
from stoker.worker.warm_caches import job_caches

_DEPENDENCY_FILES = [
    *(f"**/*{name}*.{suffix}" for name in ("requirements", "constraints") for suffix in ("txt", "in")),
    "**/pyproject.toml",
    "**/uv.lock",
    "**/*.py.lock",
]


def default_folder(running: RunningStep, is_saved: bool) -> str:
    """Return the folder for uv's cache as steps see it, or an empty string to leave the choice to uv."""
    present = (running.executor.default_env | running.variables()).get("UV_CACHE_DIR")
    if present and not (is_saved and is_warm(present)):
        return present
    if is_saved or not job_caches.current():
        return running.executor.files.inside(running.job.folders.temp / "setup-uv-cache")
    return ""


def _pattern_from_workspace(inputs: ActionInputs, pattern: str) -> str:
    path = in_working_directory(inputs, pattern.removeprefix("!"))
    return f"!{path}" if pattern.startswith("!") else path


def _key(running: RunningStep, inputs: ActionInputs, python_version: str, is_pruned: bool) -> str:
    written = inputs.lines("cache-dependency-glob") if "cache-dependency-glob" in inputs else _DEPENDENCY_FILES
    patterns = [_pattern_from_workspace(inputs, pattern) for pattern in written]
    digest = running.executor.files.hash_files(patterns, follow=True)
    if patterns and not digest:
        running.log.annotate("warning", f"No file matches {', '.join(patterns)}, so the cache's key never changes")
    parts = ["setup-uv", cpu_architecture(), python_version, "pruned" if is_pruned else "whole"]
    parts += [digest or "no-dependency-glob", inputs.text("cache-suffix")]
    return quote("-".join(filter(None, parts)), safe="")


def use_cache(running: RunningStep, inputs: ActionInputs, uv: InstalledUv, python_version: str) -> None:
    """Restore the cache in UV_CACHE_DIR, and save it after the job. The steps can start the programs of `uv`."""
    folder, outputs = running.effects.env["UV_CACHE_DIR"], running.effects.outputs
    is_pruned = inputs.is_true("prune-cache", default=inputs.version < (9,))
    key = _key(running, inputs, python_version, is_pruned)
    entry, matched = CacheEntry(running, [folder]), ""
    outputs |= {"cache-key": key, "python-cache-hit": "false"}
    if inputs.is_true("restore-cache", default=True):
        matched = entry.restore(running, (key,))
        outputs["cache-hit"] = str(bool(matched)).lower()
    if not inputs.is_true("save-cache", default=True):
        return
    entry.save_afterwards(running, key, matched)
    if is_pruned and matched != key:
        # Without --force, a newer uv waits for any `uv run` that a step has left in the background.
        prune = [str(uv.folder / "uv"), "cache", "prune", "--ci", *(["--force"] if uv.release >= (0, 8, 24) else [])]
        running.defer(lambda post: post.execute(prune, {"UV_CACHE_DIR": folder}), "success()")  # runs before the save
