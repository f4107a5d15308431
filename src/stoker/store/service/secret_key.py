"""The key that encrypts stored secrets. It is kept outside the store, so that a copy of the store reveals none."""

import base64
import os
import tempfile
from contextlib import suppress
from pathlib import Path

import platformdirs
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from stoker.config.files import KEY_VARIABLE
from stoker.errors import MachineError

_SYSTEMD_CREDENTIAL = "stoker-key"

_KEY_BYTES = 32
_NONCE_BYTES = 12
_RESTORE_HINT = (
    f"put back the key that they were stored with, or name its file in {KEY_VARIABLE}; "
    "if it is lost, remove each secret and set it again"
)


def key_path(home: Path) -> Path:
    """Return the key's file: systemd's credential, else the one that STOKER_KEY_FILE names, else the user's default."""
    credentials = os.environ.get("CREDENTIALS_DIRECTORY")
    if credentials and os.path.exists(credential := Path(credentials, _SYSTEMD_CREDENTIAL)):
        return credential
    path = Path(os.environ.get(KEY_VARIABLE) or Path(platformdirs.user_config_dir("stoker"), "secrets.key"))
    path = path.expanduser().resolve()
    if path.is_relative_to(home):
        message = f"the secrets' key {path} would lie inside the store, and so in its backups"
        raise MachineError(message, f"set {KEY_VARIABLE} to a file outside {home}")
    return path


def create_key(path: Path) -> bool:
    """Create a key unless one exists, and return whether it did. If two processes try at once, one wins."""
    if os.path.lexists(path):
        return False
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent) as draft, suppress(FileExistsError):
        draft.write(base64.b64encode(os.urandom(_KEY_BYTES)) + b"\n")
        draft.flush()
        os.fsync(draft.fileno())
        path.hardlink_to(draft.name)
        return True
    return False


class SecretKey:
    """An AES-GCM key, read from a file."""

    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            with path.open("rb") as file:
                key = base64.b64decode(file.read(4 * _KEY_BYTES).strip(), validate=True)
        except OSError as error:
            raise MachineError(
                f"cannot read {path}, the key to the stored secrets: {error.strerror}", _RESTORE_HINT
            ) from None
        except ValueError:
            key = b""
        if len(key) != _KEY_BYTES:
            raise MachineError(f"{path} is not a key to secrets", f"a key is {_KEY_BYTES} random bytes, in base64")
        self._cipher = AESGCM(key)

    def encrypt(self, value: str, associated_data: bytes) -> bytes:
        """Encrypt a value. It can be decrypted only with the same associated data."""
        nonce = os.urandom(_NONCE_BYTES)
        return nonce + self._cipher.encrypt(nonce, value.encode(), associated_data)

    def decrypt(self, ciphertext: bytes, associated_data: bytes) -> str:
        try:
            return self._cipher.decrypt(ciphertext[:_NONCE_BYTES], ciphertext[_NONCE_BYTES:], associated_data).decode()
        except (InvalidTag, ValueError):
            message = (
                f"the key in {self._path} does not open the stored secrets: it is the wrong key, or they were altered"
            )
            raise MachineError(message, _RESTORE_HINT) from None
