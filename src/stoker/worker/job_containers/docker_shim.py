"""Restricts a `docker` that a step calls inside the job's container to the job, as the shim on the host does.

The image may have no Python, so a shell script there passes each call to the worker and runs the script that it gets
back.
"""

import os
import shlex
from contextlib import suppress

from stoker.containers.arguments import MissingValueError, split
from stoker.containers.engine import GLOBAL_SWITCHES
from stoker.containers.rewriter import CommandRewriter, RewrittenCall
from stoker.containers.usage import ContainerUsage
from stoker.errors import StokerError
from stoker.gpu import visibility
from stoker.transport import pipe_calls
from stoker.worker.job_containers.runtime import ContainerRuntime

MOUNT_POINT = "/__e/docker"
ON_PATH = f"command -v docker > /dev/null && PATH={MOUNT_POINT}/bin:$PATH"
"""Shell code that puts the shim on PATH, but only if the image has `docker`, so that a script can still test for it."""

_ENGINE_FAILED = 125
_SCRIPT = """#!/bin/sh
case $PATH in *{place}/bin:*) PATH=${{PATH%%{place}/bin:*}}${{PATH#*{place}/bin:}} ;; esac
# Another engine, such as a docker:dind service, is not shared with other jobs.
case ${{DOCKER_HOST:-unix:}} in unix:*) ;; *) exec docker "$@" ;; esac
call={place}/calls/$$
(umask 0; rm -f $call.answer; mkfifo $call.answer && printf '%s\\0' {variables} "$@" > $call) || exit {failed}
echo $$ > {place}/calls/waiting
unsuffixed() {{
    {{ status=$( {{ {{ docker "$@" 3>&- 4>&-; echo $? >&3; }} | sed 's/{suffix}//g' >&4; }} 3>&1); }} 4>&1
    exit $status
}}
eval "$(cat $call.answer; rm -f $call $call.answer)"
exit {failed}
"""


def _annotation_script(level: str, message: str) -> str:
    """Return shell code that prints an annotation."""
    escaped = message.replace("%", "%25").replace("\r", "%0D").replace("\n", "%0A")
    return f"printf '%s\\n' {shlex.quote(f'::{level}::{escaped}')} >&2\n"


class DockerShim:
    """Creates the shim's folder, and answers its calls through named pipes."""

    def __init__(self, runtime: ContainerRuntime) -> None:
        self._runtime = runtime
        folder = runtime.folders.root / "inner-docker"
        self.volume = f"--volume={folder}:{MOUNT_POINT}"
        for made in (folder, folder / "bin"):
            made.mkdir()
            made.chmod(0o755)
        variables = " ".join(f'"${{{name}+=${name}}}"' for name in visibility.VARIABLES)
        script = _SCRIPT.format(
            place=MOUNT_POINT, variables=variables, failed=_ENGINE_FAILED, suffix=runtime.scope.suffix
        )
        (folder / "bin/docker").write_text(script)
        (folder / "bin/docker").chmod(0o755)
        pipe_calls.serve(folder / "calls", self._answer)

    def _answer(self, request: bytes) -> bytes:
        try:
            script = self._rewrite(os.fsdecode(request).split("\0")[:-1])
        except (StokerError, OSError) as error:
            script = _annotation_script("error", f"docker: {error}")
        return os.fsencode(script)

    def _rewrite(self, words: list[str]) -> str:
        """Return the shell code for a call.

        `words` are the visibility variables, each empty or `=value`, and then the arguments.
        """
        env = {name: word[1:] for name, word in zip(visibility.VARIABLES, words, strict=False) if word}
        args = words[len(visibility.VARIABLES) :]
        call = RewrittenCall(args)
        with suppress(MissingValueError):
            line = split(args, GLOBAL_SWITCHES)
            rest, line.operands = line.operands, []
            if rest[:1] == ["compose"]:
                call = RewrittenCall(
                    args, ["In a job's container, Compose's containers are not kept to the job or its GPUs."]
                )
            elif rest and not line.values("-H", "--host", "-c", "--context"):
                call = CommandRewriter(self._runtime.scope, self._runtime.engine, env).rewrite(rest)
                ContainerUsage(self._runtime.scope).note_call(self._runtime.engine, rest)
                call.args = call.args and [*line.words(), *call.args]
        warnings = "".join(_annotation_script("warning", warning) for warning in dict.fromkeys(call.warnings))
        if call.args is None:
            return f"{warnings}exit 0"
        return f"{warnings}{'unsuffixed' if call.shows_names else 'exec docker'} {shlex.join(call.args)}"
