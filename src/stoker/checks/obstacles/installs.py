"""Follows what the earlier steps of a job may have installed, created or put on PATH."""

import re
from collections.abc import Iterable, Iterator

from stoker.checks.obstacles.activities import Activity, Called, Used
from stoker.workflow.builtin_actions import BUILT_IN_ACTIONS
from stoker.workflow.shell_calls import SHELLS, WRAPPERS

BUILT_INS = frozenset(
    """. : [ [[ alias bg break builtin caller cd command compgen complete continue coproc declare dirs disown echo
    enable eval exec exit export false fg function getopts hash jobs kill let local logout mapfile popd printf pushd pwd
    read readarray readonly return select set shift shopt source test time times trap true type typeset ulimit umask
    unalias unset wait""".split()
)
_INSTALL_NOTHING = (
    BUILT_INS
    | WRAPPERS.keys()
    | frozenset(
        """awk basename cat cut date df diff dirname du find free gh git grep head hostname id jq ls lscpu mkdir nproc
    printenv ps realpath rm sed seq sleep sort tail tee touch tr uname uniq wc which whoami docker podman
    nvidia-smi rocm-smi amd-smi rocminfo""".split()
    )
) - {"alias"}
_SYSTEM_INSTALLERS = frozenset("apt apt-get aptitude dpkg dnf yum rpm zypper apk pacman snap".split())
_INSTALL_ANYTHING = frozenset("source . eval conda mamba micromamba pixi module spack brew nix nix-env".split())
_CHANGES_PATH = re.compile(r"(?<![A-Z_])(?:PATH\+?=|HOME=|BASH_ENV=)|GITHUB_PATH|::add-path::")
_ACTIONS_THAT_INSTALL_NOTHING = re.compile(
    r"actions/(?:github-script|create-github-app-token)|docker/.*|dorny/paths-filter|tj-actions/changed-files"
)
_PROVIDED = {"actions/setup-python": r"(?:python|pip)[\d.]*", "astral-sh/setup-uv": r"uvx?|python[\d.]*"}


class Installs:
    """Is given each activity of a job in turn."""

    def __init__(self) -> None:
        self.language_packages = False
        """Whether a program has run that may install packages for Python or another language."""
        self.system_packages = False
        self.anything = False
        self._mentions: list[str] = []
        self._provided: list[str] = []

    @property
    def nothing(self) -> bool:
        return not (self.language_packages or self.system_packages or self.anything)

    def may_provide(self, name: str) -> bool:
        """Return whether something that may install or create things has named this program or path."""
        if any(re.fullmatch(pattern, name) for pattern in self._provided):
            return True
        return bool(re.search(rf"(?<![a-z]){re.escape(name.lower())}", "\n".join(self._mentions).lower()))

    def add(self, activity: Activity) -> None:
        if isinstance(activity, Called):
            self._add_call(activity)
        elif isinstance(activity, Used):
            self._add_action(activity)
        else:
            self.anything = True

    def _add_action(self, used: Used) -> None:
        name = used.action.name
        if name in _PROVIDED:
            self._provided.append(_PROVIDED[name])
            self.language_packages |= "pip-install" in used.inputs
        elif name in BUILT_IN_ACTIONS:
            self._mentions.append(used.inputs.get("path", ""))
        elif not _ACTIONS_THAT_INSTALL_NOTHING.fullmatch(name):
            self._mentions += [name, *used.inputs.values()]
            self.anything = True

    def _add_call(self, called: Called) -> None:
        call, name = called.call, called.call.name
        written = [called.expand(word.text) for word in call.command.writes]
        self._mentions += written
        self.anything |= bool(_CHANGES_PATH.search(" ".join([call.command.text, *written])))
        if name in _INSTALL_ANYTHING:
            self.anything = True
        elif not name or name in _INSTALL_NOTHING or called.is_followed or call.is_inline:
            texts = (word.text for word in call.command.words)
            if name in ("mkdir", "touch", "tee", "git", "export", "docker", "podman", ""):  # they may create a path
                self._mentions += (word for word in map(called.expand, texts) if "/" in word)
            return
        elif name in _SYSTEM_INSTALLERS:
            self.system_packages = True
        elif SHELLS.fullmatch(name) or re.search(r"[/$]", call.words[0].text):
            self.anything = True
        elif call.words[-1].text != "--version":
            self.language_packages = True
        self._mentions += (called.expand(word.text) for word in call.words[1:])


def unguarded_calls(activities: Iterable[Activity]) -> Iterator[tuple[Called, Installs]]:
    """Yield each call that is not guarded, with what may have been installed before it."""
    installs = Installs()
    for activity in activities:
        if isinstance(activity, Called) and not activity.is_guarded:
            yield activity, installs
        installs.add(activity)
