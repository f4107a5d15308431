"""Reaches a pod's gateway with `kubectl exec`, and brings Python and git to an image that lacks them."""

import asyncio
import re
from pathlib import Path

from stoker.errors import MachineError
from stoker.git.command import PROGRAM_VARIABLE
from stoker.pools.base.gateway_client import GatewayClient
from stoker.pools.base.remote_shell import RemoteShell, UnreachableError
from stoker.pools.kubernetes import named_user
from stoker.pools.kubernetes.api import INSTALL_HINT, RIGHTS_HINT, ApiClient
from stoker.pools.kubernetes.objects import JOB_CONTAINER, USER_ANNOTATION, Pod
from stoker.remote_install import bundle, portable
from stoker.wording import one_line

FOLDER = "/stoker"
"""Where a pod has its volume for Stoker, its tools and the job's workspace."""
_IMPORTS = "import asyncio, ctypes, json, ssl, zipfile"
"""Some images have a Python without most of its library."""
_UNDER_ANOTHER_NAME = f"""
if not os.path.exists(link := "{FOLDER}/interpreter"):
    os.symlink(os.path.realpath(sys.executable), link)
sys.executable = link
"""
"""Steps see Stoker's processes, and some clean up with `pkill -f python`."""
_SHELL_ENDED = re.compile(r"^command terminated with exit code \d+$", re.M)
_NO_PYTHON_HINT = (
    "use an image with Python 3.11 or later, or set 'tools_image' in the pool's table to one. This machine can send "
    "its own Python only if it has Linux and the node's kind of CPU, and the image has head, tar and gzip"
)
_SCRIPT = """{{
export STOKER_HOME={folder}/home
has() {{ command -v "$1" >/dev/null; }}
fetch() {{
    [ ! -x {folder}/$1/run ] && has head && has tar && has gzip || return 0
    echo "stoker-needs-tool $1 $(uname -m)"
    read -r size || exit 1
    [ "$size" = 0 ] || head -c "$size" | tar -xzof - -C {folder} || exit 1
}}
has git || fetch git
has git || export {git_variable}={folder}/git/run
[ -x {folder}/runtime/run ] || ({check_python}) 2>/dev/null || fetch runtime
if [ -x {folder}/runtime/run ]; then {with_copy}else {with_own}fi
}}
"""


def copy_tools_script() -> str:
    """Return the script of the init container, which copies its image's Python and git into the pod's volume."""
    return bundle.python_command(f"{Path(portable.__file__).read_text('utf-8')}\ncopy_tools({FOLDER!a})")


class WrongUserError(MachineError):
    """The job cannot run as the user that its workflow names, on this node or on any other."""


class _PodShell(RemoteShell):
    """One `kubectl exec` process."""

    def __init__(self, command: list[str], pod: Pod, unusable_pythons: set[str]) -> None:
        super().__init__(command, INSTALL_HINT)
        self._image = pod.job_image
        self._user = pod.metadata.annotations.get(USER_ANNOTATION)
        self._unusable_pythons = unusable_pythons

    def _start_script(self, program: str) -> str:
        if self._user:
            program = f"{Path(named_user.__file__).read_text('utf-8')}\nswitch_user({self._user!a})\n{program}"
        return _SCRIPT.format(
            folder=FOLDER,
            git_variable=PROGRAM_VARIABLE,
            check_python="false" if self._image in self._unusable_pythons else bundle.python_command(_IMPORTS),
            with_copy=bundle.python_command(program, f"{FOLDER}/runtime/run"),
            with_own=bundle.python_command(_UNDER_ANOTHER_NAME + program),
        )

    async def _answer(self, words: list[str], home: Path) -> None:
        if words[:1] == ["stoker-needs-tool"]:
            tool, cpu = [*words, "", ""][1:3]
            path = await asyncio.to_thread(bundle.tool_archive, tool, cpu, home)
            archive = await asyncio.to_thread(path.read_bytes) if path else b""
            self.writer.write(b"%d\n" % len(archive))
            await self._send(archive)
            return
        try:
            await super()._answer(words, home)
        except MachineError as error:  # there are no libraries for the image's Python, so the next try brings one
            if self._image in self._unusable_pythons:
                raise
            self._unusable_pythons.add(self._image)
            raise UnreachableError(error.message, error.hint) from None

    def explain_failure(self, status: int, errors: str) -> MachineError:
        last_line = one_line(_SHELL_ENDED.sub("", errors).strip().rpartition("\n")[2])[-400:]
        if status == bundle.NO_PYTHON:
            return MachineError(f"Stoker cannot start in the image {self._image}: {last_line}", _NO_PYTHON_HINT)
        if status == named_user.CANNOT_SWITCH:
            return WrongUserError(last_line)
        if _SHELL_ENDED.search(errors) and status < 128:
            return MachineError(f"Stoker cannot start in the image {self._image}: {last_line or f'status {status}'}")
        if "is forbidden" in last_line:
            return MachineError(last_line, RIGHTS_HINT)
        return UnreachableError(last_line or "the connection was closed")


class PodGateway(GatewayClient):
    def __init__(self, api: ApiClient, pod: Pod, unusable_pythons: set[str], home: Path, patience: float) -> None:
        """`unusable_pythons` holds the images whose own Python cannot run Stoker. All of a pool's pods share it."""
        super().__init__(f"the pod {pod.name}", home, patience)
        arguments = ["exec", "--stdin", f"--namespace={api.namespace}", f"--container={JOB_CONTAINER}", pod.name]
        self._command = [*api.kubectl.command, *arguments, "--", "sh"]
        self._pod = pod
        self._unusable_pythons = unusable_pythons

    def _new_login(self, ended_logins: int) -> RemoteShell:
        return _PodShell(self._command, self._pod, self._unusable_pythons)
