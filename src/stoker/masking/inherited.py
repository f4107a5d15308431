"""Finds the credentials among the variables that a job inherits, so that they are masked like its secrets."""

import os
import re
from collections.abc import Iterator, Mapping
from functools import cache
from urllib.parse import unquote

_MIN_LENGTH = 8
"""Masking a shorter value would hide ordinary words."""
_CREDENTIAL_NAME = re.compile(
    r"""
    (   TOKEN | SECRET | PASSWORD | PASSWD | PASSPHRASE | SSHPASS | CREDENTIAL | _PWD | (API|ACCESS|SECRET|PRIVATE)KEY
      | (^|_) (KEY|PASS|PW|CRED|PAT|JWT|AUTH|COOKIE|WEBHOOK|DSN)
    ) S? (_|\d|$)
    | CONNECTION_STRING
    """,
    re.I | re.X,
)
_NON_SECRET_NAME = re.compile(
    r"""
    _(FILE|PATH|DIR|SOCK|NAME|USER|USERNAME|TYPE|MODE|METHOD|PROVIDER|HELPER|BACKEND|ENV|ENABLED|HOST|DOMAIN)$
    | (AUTH|TOKEN)_(URL|ENDPOINT)$ | (CACHE|PUBLIC)_KEY$ | ^GIT_CONFIG_KEY_
    """,
    re.I | re.X,
)
_SWITCHES = ("disabled", "optional", "required")
_LONGEST_COUNT = 12
_KNOWN_TOKEN = re.compile(
    r"(?<![\w-])(?:hf_[A-Za-z0-9]{30,}|gh[pousr]_[A-Za-z0-9]{30,}|(?:github_pat_|glpat-|nvapi-|sk-|xox[abprs]-|pypi-)"
    r"[\w-]{20,})"
)
_URL_LOGIN = re.compile(r"://([^/@\s:]*)(?::([^/\s]*))?@")
_URL_PARAMETER = re.compile(r"[?&](\w+)=([^&#\s]+)")
_SHORTEST_TOKEN_AS_USER = 20
_AUTHORIZATION = re.compile(r"\b(?:Bearer|Basic)\s+([\w.~+/=-]{16,})", re.I)


def _candidates(name: str, value: str) -> Iterator[str]:
    """Yield the parts of one variable's value that may be credentials."""
    if _CREDENTIAL_NAME.search(name) and not _NON_SECRET_NAME.search(name):
        is_path = os.path.isabs(value) and os.path.exists(value)
        is_count = value.isdecimal() and len(value) <= _LONGEST_COUNT and "PASS" not in name.upper()
        if not is_path and not is_count and value.lower() not in _SWITCHES:
            yield from map(str.strip, value.splitlines())  # so that a line such as "{" is left out as too short
    for user, password in _URL_LOGIN.findall(value):
        if password != user:  # postgres:postgres is a placeholder, and its word is everywhere in the log
            yield from (password, unquote(password))
        if len(user) >= _SHORTEST_TOKEN_AS_USER:
            yield user
        elif password:  # too short to mask by itself, perhaps, but not together with the user
            yield f"{user}:{password}"
    yield from (given for parameter, given in _URL_PARAMETER.findall(value) if _CREDENTIAL_NAME.search(parameter))
    yield from _KNOWN_TOKEN.findall(value)
    yield from _AUTHORIZATION.findall(value)


def find_credentials(variables: Mapping[str, str]) -> set[str]:
    """Return the credentials among variables, recognised by name, by a known prefix, or by their place in a URL or
    header.
    """
    return {
        found for name, value in variables.items() for found in _candidates(name, value) if len(found) >= _MIN_LENGTH
    }


@cache
def inherited_credentials() -> frozenset[str]:
    """Return the credentials in this process's own environment."""
    return frozenset(find_credentials(os.environ))
