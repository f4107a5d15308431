"""The program that runs when a step calls `docker`, `podman` or `docker-compose`.

Installed shims import `main` from this module by name, so it must not move.
"""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import IO, NoReturn

from msgspec.structs import replace

from stoker.containers import logins, sandboxed
from stoker.containers.arguments import CommandLine, CommandOption, MissingValueError, split
from stoker.containers.engine import GLOBAL_SWITCHES, KINDS, PROGRAMS, ContainerEngine, find_program, is_shim, kind_of
from stoker.containers.job_scope import ContainerScope
from stoker.containers.rewriter import CommandRewriter, RewrittenCall
from stoker.containers.usage import ContainerUsage
from stoker.errors import MachineError, StokerError
from stoker.processes.programs import exec_program, shell_status
from stoker.sandbox.view import current_view

_ENGINE_FAILED, _NOT_FOUND = 125, 127
SUDO_SWITCHES = """-A -B -E -H -K -N -P -S -V -b -i -k -l -n -s -v --askpass --background --bell --list --login
    --no-update --non-interactive --preserve-env --preserve-groups --remove-timestamp --reset-timestamp --set-home
    --shell --stdin --validate --version""".split()


def annotate(level: str, message: str) -> None:
    if os.environ.get("GITHUB_ACTIONS") == "true":
        escaped = message.replace("%", "%25").replace("\r", "%0D").replace("\n", "%0A")
        print(f"::{level}::{escaped}", file=sys.stderr, flush=True)
    else:
        print(f"stoker: {level}: {message}", file=sys.stderr, flush=True)


def _copy_without_suffix(source: IO[bytes], target: IO[bytes], suffix: bytes) -> None:
    with source, suppress(BrokenPipeError):
        for line in source:
            target.write(line.replace(suffix, b""))
            target.flush()


def _run_and_strip_suffix(suffix: str, command: Sequence[str], env: dict[str, str]) -> NoReturn:
    """Run the engine and remove the job's suffix from its output, so that a script finds the names that it gave."""
    child = subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE, close_fds=False)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda received, _: child.send_signal(received))
    errors = threading.Thread(target=_copy_without_suffix, args=(child.stderr, sys.stderr.buffer, suffix.encode()))
    errors.start()
    assert child.stdout
    _copy_without_suffix(child.stdout, sys.stdout.buffer, suffix.encode())
    errors.join()
    os._exit(shell_status(child.wait()))


def _path_without_shims(name: str) -> str:
    """Return PATH without the shim, since a wrapper that searches PATH for the real program would loop forever."""
    return os.pathsep.join(folder for folder in os.get_exec_path() if not is_shim(os.path.join(folder, name)))


def _run_restricted(scope: ContainerScope, name: str, program: str, args: list[str], sudo: list[str]) -> NoReturn:
    """Rewrite a call for the job, and run it."""
    line = split(args, GLOBAL_SWITCHES) if name in KINDS else CommandLine([], ["compose", *args])
    words, line.operands = line.operands, []
    kind = kind_of(program)
    if sudo and kind == "docker" and name in KINDS and not line.values("--config"):  # sudo drops DOCKER_CONFIG
        line.options.append(CommandOption("--config", str(scope.path("docker-as-root"))))
    engine = ContainerEngine(kind, (*sudo, program, *line.words()))
    if not sudo:
        engine = logins.with_private_logins(engine, scope)
    if words:
        engine = sandboxed.reachable(engine)
    if words[:1] == ["compose"]:
        from stoker.containers import compose

        if name in KINDS:
            docker, engine = engine, replace(engine, program=(*engine.program, "compose"))
        else:
            docker = replace(engine, program=(*sudo, find_program("docker") or "docker"))
        call = compose.confine(scope, docker, engine, words[1:])
    else:
        os.environ["PATH"] = _path_without_shims(name)
        try:
            call = CommandRewriter(scope, engine).rewrite(words) if words else RewrittenCall([])
        except MachineError as error:  # the engine does not answer
            annotate("error", str(error))
            sys.exit(_ENGINE_FAILED if {"run", "create"} & set(words[:2]) else 1)
        if words and scope.records_usage:
            ContainerUsage(scope).note_call(engine, words)
    for warning in dict.fromkeys(call.warnings):
        annotate("warning", warning)
    if call.args is None:
        sys.exit(0)
    if call.shows_names:
        _run_and_strip_suffix(scope.suffix, engine.command(*call.args), engine.environment())
    exec_program(engine.command(*call.args), engine.environment())


def _through_sudo(scope: ContainerScope, sudo: str, args: list[str]) -> None:
    """Handle `sudo docker`, which would bypass the shim with sudo's own PATH. Return for any other command."""
    line = split(args, SUDO_SWITCHES)
    start = len(list(takewhile(lambda word: "=" in word, line.operands)))
    name = os.path.basename("".join(line.operands[start : start + 1]))
    if name in PROGRAMS and (program := find_program(name)):
        words, line.operands = line.operands[start + 1 :], line.operands[:start]
        _run_restricted(scope, name, program, words, [sudo, *line.words()])


def _stop_being_root(job_folder: Path) -> None:
    """Under a throwaway root, become the job's user again. Files of root's in its scope would stop its later calls."""
    if os.geteuid() == 0 and (view := current_view()) and (owner := job_folder.stat()).st_uid:
        os.setgroups(view.groups)
        os.setgid(owner.st_gid)
        os.setuid(owner.st_uid)


def main(name: str, scope_folder: str) -> NoReturn:
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    args = sys.argv[1:]
    _stop_being_root(Path(scope_folder).parent)
    if not (program := find_program(name)):
        print(f"{name}: command not found", file=sys.stderr)
        sys.exit(_NOT_FOUND)
    try:
        with suppress(MissingValueError):
            if scope := ContainerScope.load(Path(scope_folder)):
                scope = scope.narrowed_to(os.environ.get("STOKER_GPUS", "").split(","))
                if name == "sudo":
                    _through_sudo(scope, program, args)
                else:
                    _run_restricted(scope, name, program, args, [])
        exec_program([program, *args], dict(os.environ))
    except (StokerError, OSError) as error:
        annotate("error", f"{name}: {error}")
        sys.exit(_ENGINE_FAILED)
