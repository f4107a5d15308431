"""The key to the stored secrets. It lies outside the store, so that a copy of the store opens none of them."""

import base64
import os
import tempfile
from contextlib import suppress
from pathlib import Path

import platformdirs
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from stoker.errors import MachineError

CREDENTIAL = "stoker-key"
VARIABLE = "STOKER_KEY_FILE"

_SIZE = 32
_NONCE = 12
_RESTORE = (
    f"put back the key that they were stored with, or name its file in {VARIABLE}; "
    "if it is lost, remove each secret and set it again"
)


def key_path(home: Path) -> Path:
    credentials = os.environ.get("CREDENTIALS_DIRECTORY")
    if credentials and os.path.exists(credential := Path(credentials, CREDENTIAL)):
        return credential
    path = Path(os.environ.get(VARIABLE) or Path(platformdirs.user_config_dir("stoker"), "secrets.key"))
    if (path := path.expanduser().resolve()).is_relative_to(home):
        message = f"the secrets' key {path} would lie inside the store, and so in its backups"
        raise MachineError(message, f"set {VARIABLE} to a file outside {home}")
    return path


def create_key(path: Path) -> bool:
    """Says whether it is new. Of two that try at once, one wins."""
    if os.path.lexists(path):
        return False
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent) as draft, suppress(FileExistsError):
        draft.write(base64.b64encode(os.urandom(_SIZE)) + b"\n")
        draft.flush()
        os.fsync(draft.fileno())
        path.hardlink_to(draft.name)
        return True
    return False


class Key:
    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            with path.open("rb") as file:
                key = base64.b64decode(file.read(4 * _SIZE).strip(), validate=True)
        except OSError as error:
            raise MachineError(
                f"cannot read {path}, the key to the stored secrets: {error.strerror}", _RESTORE
            ) from None
        except ValueError:
            key = b""
        if len(key) != _SIZE:
            raise MachineError(f"{path} is not a key to secrets", f"a key is {_SIZE} random bytes, in base64")
        self._cipher = AESGCM(key)

    def seal(self, value: str, label: bytes) -> bytes:
        """It opens only under the same label."""
        return (nonce := os.urandom(_NONCE)) + self._cipher.encrypt(nonce, value.encode(), label)

    def open(self, sealed: bytes, label: bytes) -> str:
        try:
            return self._cipher.decrypt(sealed[:_NONCE], sealed[_NONCE:], label).decode()
        except (InvalidTag, ValueError):
            message = f"the key in {self._path} does not open the stored secrets: it is another, or they were altered"
            raise MachineError(message, _RESTORE) from None
