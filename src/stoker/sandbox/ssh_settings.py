"""Keeps ssh working in a user namespace.

There root's files appear to be nobody's, and ssh refuses to include settings that are neither root's nor the user's.
"""

import glob
import os
import re
import shutil
from contextlib import suppress

from stoker.sandbox import linux

_FOLDER = "/etc/ssh"
_INCLUDE = re.compile(r"^[ \t]*include[ \t=]+([^#\n]+)", re.I | re.M)


def included_files() -> list[str]:
    """Return the real paths of the files that the machine's settings for ssh include, directly or not."""
    files = [f"{_FOLDER}/ssh_config"]
    for file in files:
        with suppress(OSError), open(file, errors="replace") as settings:
            for pattern in " ".join(_INCLUDE.findall(settings.read())).split():
                found = map(os.path.realpath, glob.glob(os.path.join(_FOLDER, pattern.strip('"'))))
                files += (path for path in found if path not in files and os.access(path, os.R_OK))
    return list(filter(os.path.isfile, files[1:]))


def cover_with_copies(files: list[str], folder: str) -> None:
    """Mount over each file a copy that the user owns, which is kept in `folder`."""
    for number, file in enumerate(files):
        copy = shutil.copyfile(file, f"{folder}/.ssh-settings-{number}")
        os.chmod(copy, 0o644)
        linux.bind(copy, file)
        linux.make_read_only(file)
