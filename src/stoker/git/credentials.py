"""Keeps the credentials in a git URL out of messages, and out of arguments, which any user can read with `ps`."""

import re
from urllib.parse import unquote

from stoker.git.command import Git, GitError

_LOGIN = re.compile(r"(?<=://)([^/\s]*|[^/\s:\[]*:(?!\d*/)\S*)@")
"""Matches USER[:PASSWORD] in a URL, even if the password has a `@` or a `/` that should have been quoted."""
_CREDENTIAL_HELPER_SCHEMES = ("http", "https", "ftp", "ftps")

# Credential helpers, as shell functions. `printf` is built into the shell, so its arguments belong to no process.
_GIVE_PASSWORD = r"""!answer() {
    test "$1" = get || return 0
    printf 'username=%s\npassword=%s\n' "$STOKER_GIT_USER" "$STOKER_GIT_PASSWORD"
}; answer"""
# A name alone is either a user whose password the user's own helpers have, or a token that needs no password.
_FIND_PASSWORD = r"""!answer() {
    test "$1" = get || return 0
    { cat; printf 'username=%s\n' "$STOKER_GIT_USER"; } |
        GIT_CONFIG_COUNT=$STOKER_GIT_CONFIG_COUNT git credential fill 2> /dev/null ||
        printf 'username=%s\npassword=\n' "$STOKER_GIT_USER"
}; answer"""


def without_credentials(text: str) -> str:
    """Remove the user name and password from every URL in the text."""
    return _LOGIN.sub("", text)


def move_credentials_to_env(git: Git, url: str) -> tuple[Git, str]:
    """Return a Git that has the URL's credentials in its environment, and the URL without them.

    Credentials that one of the user's `insteadOf` rules would add to the URL are moved in the same way.
    """
    if not _LOGIN.search(url):
        rewritten = git("ls-remote", "--get-url", "--", url)
        url = rewritten if _LOGIN.search(rewritten) else url
    if not (login := _LOGIN.search(url)):
        return git, url
    user, has_password, password = login[1].partition(":")
    scheme, rest = url[: login.start()].removesuffix("://"), url[login.end() :]
    if scheme.lower() not in _CREDENTIAL_HELPER_SCHEMES:  # ssh needs the user's name, and cannot use a password
        url = f"{scheme}://{user}@{rest}"
        return git.with_config([(f"url.{url}.insteadOf", url)]), url
    user, password = unquote(user, errors="surrogateescape"), unquote(password, errors="surrogateescape")
    if set(user + password) & set("\0\n\r"):
        raise GitError("the URL's user name or password has a line break or a NUL")
    url, helper = f"{scheme}://{rest}", f"credential.{scheme}://{rest.partition('/')[0]}.helper"
    settings = [
        (f"url.{url}.insteadOf", url),  # the longest match wins, so no rule puts the credentials back
        (helper, ""),  # drops the user's helpers for this host, which would store the password
        (helper, _GIVE_PASSWORD if has_password else _FIND_PASSWORD),
    ]
    env = {"STOKER_GIT_USER": user, "STOKER_GIT_PASSWORD": password, "STOKER_GIT_CONFIG_COUNT": str(git.config_count)}
    return git.with_config(settings, env), url
