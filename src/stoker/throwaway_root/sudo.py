"""The program that runs when a step in a sandbox calls `sudo`. The first call gives the sandbox a throwaway root.

No setuid program works in a user namespace, so the command is sent to a process that is root already.
"""

import os
import pwd
import signal
import socket
import sys
from contextlib import suppress
from fnmatch import fnmatchcase
from itertools import takewhile
from typing import NoReturn

import msgspec

from stoker.config.warm_cache_paths import is_warm
from stoker.containers.arguments import CommandLine, MissingValueError, split
from stoker.containers.engine import PROGRAMS
from stoker.containers.shim import SUDO_SWITCHES, annotate
from stoker.errors import MachineError
from stoker.processes.programs import FORWARDED_SIGNALS, exec_program
from stoker.sandbox.requests import SUDO_SOCKET, ensure_throwaway_root
from stoker.sandbox.view import SandboxView, current_view
from stoker.throwaway_root.commands import SudoCommand

_SECURE_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_KEPT = "TERM LANG LANGUAGE LC_* TZ *_proxy *_PROXY SSL_CERT_* *_CA_BUNDLE DOCKER_HOST GITHUB_ACTIONS".split()
_WITH_A_VALUE = "-C -D -g -p -u --chdir --close-from --group --prompt --user".split()
_WITHOUT_A_COMMAND = "-K -k -l -v --list --remove-timestamp --reset-timestamp --validate".split()


def _variables(line: CommandLine, shims: str) -> dict[str, str]:
    """Return what sudo's usual settings pass on, and what reaching a package mirror takes."""
    patterns = [*_KEPT, *(name for names in line.values("--preserve-env") for name in names.split(","))]
    keeps_all = any(option.value is None for option in line.named("-E", "--preserve-env"))
    dropped = ("USER", "LOGNAME", *(["HOME"] if line.named("-H", "--set-home", "-i", "--login") else []))
    env = {
        name: value
        for name, value in os.environ.items()
        if (keeps_all or any(fnmatchcase(name, pattern) for pattern in patterns))
        and name not in dropped
        and not is_warm(value)  # root's files in a warm cache would make the tool fail in later jobs
    }
    caller = {"SUDO_UID": str(os.getuid()), "SUDO_GID": str(os.getgid())}
    with suppress(KeyError):
        caller["SUDO_USER"] = pwd.getpwuid(os.getuid()).pw_name
    search_path = os.pathsep.join([shims, _SECURE_PATH, *os.get_exec_path()])  # the caller's has the host's CUDA
    return {"DEBIAN_FRONTEND": "noninteractive"} | env | caller | {"PATH": search_path}


def _working_folder() -> str:
    """A process that was in one of the host's folders when the root changed no longer learns its path from Linux."""
    try:
        return os.getcwd()
    except FileNotFoundError:
        return os.environ.get("PWD", "/")


def _command(line: CommandLine, words: list[str], env: dict[str, str]) -> SudoCommand:
    is_login = bool(line.named("-i", "--login"))
    if is_login or line.named("-s", "--shell"):
        words = ["bash", *(["--login"] if is_login else []), *(["-c", '"$@"', "bash", *words] if words else [])]
    umask = os.umask(0o022)
    return SudoCommand(
        list(map(os.fsencode, words)),
        {os.fsencode(name): os.fsencode(value) for name, value in env.items()},
        b"" if is_login else os.fsencode(os.path.join(_working_folder(), *line.values("-D", "--chdir")[-1:])),
        umask | 0o022,
        ["root", *line.values("-u", "--user")][-1],
        ["", *line.values("-g", "--group")][-1],
    )


def _run_as_root(view: SandboxView, command: SudoCommand) -> int:
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(f"{view.root}/{SUDO_SOCKET}")
        socket.send_fds(connection, [b"\0"], [0, 1, 2])
        connection.sendall(msgspec.json.encode(command) + b"\n")
        for number in FORWARDED_SIGNALS:
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, lambda received, _: connection.send(bytes([received])))
        status = connection.recv(1)
    return status[0] if status else 128 + signal.SIGKILL


def _sudo(view: SandboxView, shims: str, line: CommandLine) -> int:
    if unknown := [option.name for option in line.options if option.name not in (*SUDO_SWITCHES, *_WITH_A_VALUE)]:
        sys.exit(f"sudo: the option {unknown[0]} is not supported under a throwaway root")
    if line.named("-V", "--version"):
        print("Stoker's sudo, for a throwaway root")
        return 0
    assignments = list(takewhile(lambda word: "=" in word and not word.startswith("/"), line.operands))
    words, assigned = line.operands[len(assignments) :], dict(word.split("=", 1) for word in assignments)
    if (name := os.path.basename("".join(words[:1]))) in PROGRAMS and os.path.exists(shim := f"{shims}/{name}"):
        exec_program([shim, *words[1:]], os.environ | assigned)  # the engine's containers are outside any root of ours
    command = _command(line, words, _variables(line, shims) | assigned)
    if not command.argv and not line.named(*_WITHOUT_A_COMMAND):
        sys.exit("sudo: no command is given")
    ensure_throwaway_root(view)
    if not command.argv or line.named("-l", "--list"):  # as in `sudo -v`, which only asks whether sudo works
        return 0
    if line.named("-b", "--background") and os.fork():
        return 0
    return _run_as_root(view, command)


def main(shims: str) -> NoReturn:
    """`shims` is the folder of the job's shims."""
    view = current_view()
    assert view
    try:
        sys.exit(_sudo(view, shims, split(sys.argv[1:], SUDO_SWITCHES)))
    except MissingValueError as error:
        sys.exit(f"sudo: the option {error} needs a value")
    except MachineError as error:
        annotate("error", f"Stoker refused 'sudo {''.join(sys.argv[1:2])}', since {error}")
        sys.exit(1)
    except ConnectionRefusedError:
        sys.exit("sudo: the process stoker-sudo, which runs the commands of this job as root, has been killed")
    except OSError as error:
        sys.exit(f"sudo: {error}")
