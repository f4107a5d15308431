"""Requests to the API server. They go through one `kubectl proxy`, which knows every way of signing in."""

import asyncio
import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import msgspec

from stoker.config.pools import KubernetesPoolConfig
from stoker.errors import MachineError
from stoker.pools.base.remote_shell import UnreachableError
from stoker.wording import one_line

INSTALL_HINT = "install it, since a Kubernetes pool needs it"
RIGHTS_HINT = "contrib/kubernetes/pool.yaml lists the rights that a pool needs"
_TIMEOUT = 30
_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
# Standard input is a pipe from the engine, so the loop ends when the engine does, however that ends.
_PROXY = """
{kubectl} proxy --unix-socket={folder}/socket </dev/null &
exec >/dev/null 2>&1
while read -r line; do last=$line; done
kill $!
rm -rf {folder}
[ -z "$last" ] || exec {kubectl} delete --raw "$last"
"""


class ApiError(MachineError):
    """The API server refused a request, and would refuse it again."""

    def __init__(self, code: int, message: str) -> None:
        lacks_rights = code == httpx.codes.FORBIDDEN and " cannot " in message
        super().__init__(message, RIGHTS_HINT if lacks_rights else "")
        self.code = code


class _Status(msgspec.Struct):
    message: str
    reason: str = ""


def _raise_for_status(response: httpx.Response) -> None:
    if response.is_success:
        return
    code = response.status_code
    try:
        status = msgspec.json.decode(response.content, type=_Status)
    except msgspec.DecodeError:  # the proxy's own errors are plain text
        status = _Status(response.text or response.reason_phrase)
    message = one_line(status.message)[:1000]
    if code == httpx.codes.UNAUTHORIZED:  # kubectl renews what it can before the next request
        raise UnreachableError("the cluster does not accept kubectl's credentials", "sign in to it again")
    if response.is_server_error or code == httpx.codes.TOO_MANY_REQUESTS or status.reason == "Conflict":
        raise UnreachableError(f"the cluster's API does not answer: {message}")
    raise ApiError(code, message)


@contextmanager
def _translated_errors() -> Iterator[None]:
    try:
        yield
    except httpx.HTTPError as error:
        raise UnreachableError(f"the cluster's API does not answer: {error or type(error).__name__}") from None


class Kubectl:
    """The `kubectl` command, for one pool's cluster."""

    def __init__(self, entry: KubernetesPoolConfig) -> None:
        self.command = ["kubectl", *([f"--context={entry.context}"] if entry.context else [])]

    def output(self, *args: str) -> bytes:
        """Run a command, which blocks, and return its output."""
        try:
            done = subprocess.run(
                [*self.command, *args], stdin=subprocess.DEVNULL, capture_output=True, timeout=_TIMEOUT, check=False
            )
        except OSError as error:
            raise MachineError(f"cannot run kubectl: {error.strerror}", INSTALL_HINT) from None
        except subprocess.TimeoutExpired:
            raise UnreachableError("kubectl does not answer") from None
        if done.returncode:
            raise MachineError(f"kubectl failed: {one_line(done.stderr.decode(errors='replace'))[-300:]}")
        return done.stdout

    def default_namespace(self) -> str:
        """Return the namespace of the context, or else of the pod that this process runs in. This blocks."""
        with suppress(MachineError):  # there is no kubeconfig
            return self.output("config", "view", "--minify", "-ojsonpath={..namespace}").decode().strip() or "default"
        with suppress(OSError):
            return _OWN_NAMESPACE.read_text().strip()
        return "default"


class _Proxy:
    """A `kubectl proxy` on a socket that only this user can open."""

    def __init__(self, kubectl: Kubectl) -> None:
        if not shutil.which("kubectl"):
            raise MachineError("kubectl is not on PATH", INSTALL_HINT)
        self._folder = Path(tempfile.mkdtemp(prefix="stoker-kubectl-"))
        script = _PROXY.format(kubectl=shlex.join(kubectl.command), folder=shlex.quote(str(self._folder)))
        with (self._folder / "errors").open("wb") as errors:
            self._shell = subprocess.Popen(
                ["sh", "-c", script],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                bufsize=0,
                start_new_session=True,
            )
        transport = httpx.AsyncHTTPTransport(uds=str(self._folder / "socket"), verify=False)  # it carries no TLS
        self.http = httpx.AsyncClient(transport=transport, base_url="http://localhost", timeout=_TIMEOUT)

    def _read_output(self) -> bytes | None:
        """Return what the proxy has printed, which is empty once it has ended, or None if there is nothing new."""
        assert self._shell.stdout
        os.set_blocking(self._shell.stdout.fileno(), False)
        return self._shell.stdout.read(4096)

    @property
    def has_ended(self) -> bool:
        return self._read_output() == b""

    async def wait_until_listening(self) -> None:
        for _ in range(50 * _TIMEOUT):
            if (output := self._read_output()) is not None:
                break
            await asyncio.sleep(0.02)
        if not output:
            errors = one_line((self._folder / "errors").read_text(errors="replace"))[-300:]
            hint = "'kubectl get pods' must work with the pool's 'context'"
            raise MachineError(f"kubectl did not start: {errors or 'it does not answer'}", hint)

    def delete_at_exit(self, path: str) -> None:
        assert self._shell.stdin
        with suppress(OSError):
            self._shell.stdin.write(f"{path}\n".encode())

    async def close(self) -> None:
        self.delete_at_exit("")
        await asyncio.to_thread(self._shell.communicate)
        await self.http.aclose()


class ApiClient:
    """Its requests raise ApiError, or UnreachableError where another try may succeed."""

    def __init__(self, entry: KubernetesPoolConfig) -> None:
        self.kubectl = Kubectl(entry)
        self.namespace = entry.namespace
        """It is known once a request has been made. A path has `{namespace}` in its place."""
        self._proxy: _Proxy | None = None
        self._starting = asyncio.Lock()
        self._path_to_delete = ""

    async def connect(self) -> httpx.AsyncClient:
        """Start the proxy, unless it is running."""
        async with self._starting:
            self.namespace = self.namespace or await asyncio.to_thread(self.kubectl.default_namespace)
            if not self._proxy or self._proxy.has_ended:
                await self.close()
                try:
                    self._proxy = _Proxy(self.kubectl)
                except OSError as error:
                    raise UnreachableError(f"cannot start kubectl: {error.strerror}") from None
                self._proxy.delete_at_exit(self._path_to_delete)
                await self._proxy.wait_until_listening()
            return self._proxy.http

    async def request(self, method: str, path: str, body: object = None, **query: str) -> bytes:
        http = await self.connect()
        headers = {"Content-Type": "application/merge-patch+json" if method == "PATCH" else "application/json"}
        content = None if body is None else msgspec.json.encode(body)
        with _translated_errors():
            response = await http.request(method, self._resolve(path), content=content, params=query, headers=headers)
        _raise_for_status(response)
        return response.content

    async def delete(self, path: str, **query: str) -> None:
        """Delete an object, unless it is gone already."""
        try:
            await self.request("DELETE", path, **query)
        except ApiError as error:
            if error.code != httpx.codes.NOT_FOUND:
                raise

    async def watch(self, path: str, seconds: int, **query: str) -> AsyncIterator[bytes]:
        """Yield the events of a watch, which the API server ends after `seconds`."""
        http = await self.connect()
        query |= {"watch": "true", "allowWatchBookmarks": "true", "timeoutSeconds": str(seconds)}
        with _translated_errors():
            async with http.stream("GET", self._resolve(path), params=query, timeout=seconds + _TIMEOUT) as response:
                if not response.is_success:
                    await response.aread()
                    _raise_for_status(response)
                unfinished = b""
                async for data in response.aiter_bytes():
                    *lines, unfinished = (unfinished + data).split(b"\n")
                    for line in lines:
                        yield line

    def delete_if_killed(self, path: str) -> None:
        """Have an object deleted at once if this process dies. It takes the place of the one that was named before."""
        self._path_to_delete = self._resolve(path)
        if self._proxy:
            self._proxy.delete_at_exit(self._path_to_delete)

    def _resolve(self, path: str) -> str:
        return path.format(namespace=self.namespace)

    async def close(self) -> None:
        if proxy := self._proxy:
            self._proxy = None
            await proxy.close()
