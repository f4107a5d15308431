"""GitHub's rules for artifact names, artifact paths and cache keys."""

from stoker.errors import StokerError

RETENTION_DAYS = 90
MAX_KEY = 512
MAX_KEYS = 10

_CHARACTERS = {
    '"': "a double quote",
    ":": "a colon",
    "<": "a less-than sign",
    ">": "a greater-than sign",
    "|": "a vertical bar",
    "*": "an asterisk",
    "?": "a question mark",
    "\r": "a carriage return",
    "\n": "a line feed",
    "\\": "a backslash",
    "/": "a slash",
}


def check_artifact_name(name: str) -> None:
    if bad := next((character for character in name if character in _CHARACTERS), None):
        message = f"the artifact name {name!r} holds {_CHARACTERS[bad]} ({bad!r}), which GitHub refuses"
        raise StokerError(message, "replace it with a character such as '-'")
    if not name.strip(". "):
        raise StokerError(f"{name!r} cannot be an artifact's name", "give it letters or digits")


def check_artifact_path(path: str) -> None:
    if bad := next((character for character in path if character in _CHARACTERS and character not in "\\/"), None):
        raise StokerError(
            f"the file name {path!r} holds {_CHARACTERS[bad]}, which an artifact cannot", "rename the file"
        )


def check_cache_keys(keys: tuple[str, ...]) -> None:
    if len(keys) > MAX_KEYS:
        raise StokerError(f"a cache lookup takes at most {MAX_KEYS} keys, not {len(keys)}", "drop some restore-keys")
    for key in keys:
        if len(key) > MAX_KEY or "," in key:
            raise StokerError(
                f"{key[:80]!r} is not a valid cache key", f"use at most {MAX_KEY} characters and no comma"
            )
