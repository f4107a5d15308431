"""A runner's private root. The runner writes its credentials, its logs and its work beside its own program."""

import os
import shutil
from pathlib import Path

from stoker.worker.workspace import JobFolders, workspace_name

_OWN_FILES = "Runner."
"""The runner finds its root by the real path of files that are named so. They are few, and small."""
_SCRIPTS = (".sh", ".template")
"""A runner that updates itself writes over these."""


def _add(path: Path, into: Path, is_copied: bool) -> None:
    if is_copied and path.is_file():
        shutil.copy(path, into)
    else:
        os.symlink(path, f"{into}/{path.name}")


class RunnerFolders(JobFolders):
    """A job's folders, with the workspace and the temporary folder where GitHub's runner puts them."""

    def __init__(self, job: JobFolders) -> None:
        super().__init__(job.root, "", job.store)
        self.hooks = self.root / "hooks"
        self.runner = self.root / "github/runner"
        self.logs = self.runner / "_diag"
        self.pages = self.logs / "pages"
        """Holds the masked output of each step, until the runner has uploaded it."""
        self.work = self.runner / "_work"
        self.temp = self.work / "_temp"

    def set_repository(self, repository: str) -> None:
        name = workspace_name(repository)
        self.workspace = self.work / name / name

    def make_root(self, source: Path) -> None:
        """Make the root from a folder that holds the runner. All but a few files are symbolic links to it."""
        (self.runner / "bin").mkdir(parents=True)
        self.pages.mkdir(parents=True)
        for path in (source / "bin").iterdir():
            _add(path, self.runner / "bin", is_copied=path.name.startswith(_OWN_FILES))
        for path in source.iterdir():
            if path.name != "bin" and not path.name.startswith((".", "_")):  # those are of an earlier registration
                _add(path, self.runner, is_copied=path.suffix in _SCRIPTS)
        for path in source.parent.glob("lib*.so*"):  # conda-forge's build looks for its libraries there
            _add(path, self.runner.parent, is_copied=False)

    def remove_credentials(self) -> None:
        """Delete the files that the runner has made from its configuration. It does so itself only after a job."""
        for pattern in (".credentials*", ".runner*"):
            for path in self.runner.glob(pattern):
                if not path.is_dir():
                    path.unlink(missing_ok=True)
