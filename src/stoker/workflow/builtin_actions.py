"""Lists the actions that Stoker implements itself."""

from collections.abc import Mapping

from msgspec import Struct


class BuiltInAction(Struct, frozen=True):
    """The handler and the inputs of one built-in action."""

    handler: str
    """The function that runs it, as module:function under stoker.worker.actions.builtin."""
    inputs: tuple[str, ...]
    ignored: tuple[str, ...]
    """Inputs of the real action that have no effect here. A step that sets one gets a notice."""
    added: dict[str, tuple[int, ...]]
    """The version that first had an input. In an older version, the input is unknown and has no effect."""
    removed: dict[str, tuple[int, ...]]
    """The version that no longer had an input."""


def _built_in(
    handler: str,
    inputs: str,
    ignored: str = "",
    added: Mapping[str, tuple[int, ...]] = {},
    removed: Mapping[str, tuple[int, ...]] = {},
) -> BuiltInAction:
    return BuiltInAction(handler, tuple(inputs.split()), tuple(ignored.split()), dict(added), dict(removed))


_CACHE_RESTORE_INPUTS = "path key restore-keys fail-on-cache-miss lookup-only"
_CACHE_INPUTS_ADDED = {"fail-on-cache-miss": (3, 2, 4), "lookup-only": (3, 3)}

BUILT_IN_ACTIONS = {
    "actions/checkout": _built_in(
        "checkout:checkout",
        "repository ref path clean fetch-depth fetch-tags lfs submodules sparse-checkout sparse-checkout-cone-mode "
        "token ssh-key ssh-known-hosts ssh-strict ssh-user persist-credentials github-server-url",
        "filter show-progress set-safe-directory allow-unsafe-pr-checkout",
        added={
            **dict.fromkeys(("ssh-key", "ssh-known-hosts", "ssh-strict"), (2, 1)),
            **dict.fromkeys(("sparse-checkout", "sparse-checkout-cone-mode"), (3, 5, 3)),
            "persist-credentials": (2,),
            "github-server-url": (3, 1),
            "fetch-tags": (3, 6),
            "show-progress": (4,),
            "filter": (4, 1),
            "ssh-user": (4, 1, 3),
        },
    ),
    "actions/upload-artifact": _built_in(
        "artifacts:upload",
        "name path if-no-files-found retention-days compression-level overwrite include-hidden-files archive",
        added={
            "if-no-files-found": (2, 1, 2),
            "retention-days": (2, 2),
            "include-hidden-files": (3, 2),
            "compression-level": (4,),
            "overwrite": (4, 2),
            "archive": (7,),
        },
    ),
    "actions/upload-artifact/merge": _built_in(
        "artifacts:merge",
        "name pattern separate-directories delete-merged retention-days compression-level include-hidden-files",
    ),
    "actions/download-artifact": _built_in(
        "artifacts:download",
        "name artifact-ids path pattern merge-multiple run-id repository skip-decompress github-token digest-mismatch",
        added={
            **dict.fromkeys(("github-token", "repository", "run-id"), (4,)),
            **dict.fromkeys(("merge-multiple", "pattern"), (4, 1)),
            "artifact-ids": (4, 3),
            **dict.fromkeys(("digest-mismatch", "skip-decompress"), (8,)),
        },
    ),
    "actions/cache": _built_in(
        "cache:restore_and_save",
        _CACHE_RESTORE_INPUTS,
        "upload-chunk-size enableCrossOsArchive save-always",
        _CACHE_INPUTS_ADDED,
    ),
    "actions/cache/restore": _built_in(
        "cache:restore", _CACHE_RESTORE_INPUTS, "enableCrossOsArchive", _CACHE_INPUTS_ADDED
    ),
    "actions/cache/save": _built_in("cache:save", "path key", "upload-chunk-size enableCrossOsArchive"),
    "actions/setup-python": _built_in(
        "python.setup_python:setup_python",
        "python-version python-version-file cache cache-dependency-path update-environment freethreaded "
        "allow-prereleases architecture pip-version pip-install",
        "check-latest token",
        added={
            "cache": (2, 3),
            "cache-dependency-path": (2, 3),
            "python-version-file": (4,),
            "update-environment": (4, 1),
            "allow-prereleases": (4, 6),
            "freethreaded": (5, 5),
            "pip-version": (6,),
            "pip-install": (6, 1),
        },
        removed={"pip-install": (7,)},
    ),
    "astral-sh/setup-uv": _built_in(
        "python.setup_uv:setup_uv",
        "version version-file pyproject-file uv-file resolution-strategy checksum manifest-file server-url "
        "python-version activate-environment venv-path no-project working-directory tool-dir tool-bin-dir "
        "enable-cache cache-dependency-glob cache-suffix cache-local-path restore-cache save-cache prune-cache "
        "add-problem-matchers",
        "github-token cache-python ignore-nothing-to-cache ignore-empty-workdir download-from-astral-mirror quiet",
        added={
            "tool-dir": (3, 1),
            "tool-bin-dir": (3, 1),
            "prune-cache": (3, 2),
            "python-version": (4, 1),
            "pyproject-file": (5, 2),
            "uv-file": (5, 2),
            "activate-environment": (6,),
            "working-directory": (6,),
            "server-url": (6, 1),
            "manifest-file": (6, 2),
            "version-file": (6, 4),
            "add-problem-matchers": (6, 5),
            "restore-cache": (6, 7),
            "save-cache": (6, 7),
            "resolution-strategy": (7, 1),
            "venv-path": (7, 3),
            "no-project": (8, 1),
        },
        removed={"pyproject-file": (6,), "uv-file": (6,), "server-url": (7,)},
    ),
    "styfle/cancel-workflow-action": _built_in(
        "cancel_runs:cancel_runs", "workflow_id ignore_sha all_but_latest only_status force_cancel", "access_token"
    ),
}
