"""The worker's connection to the engine, by way of its supervisor, and the client for the job API."""

import io
import itertools
import queue
import select
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import IO, Any, TypeVar

import msgspec

from stoker.errors import StokerError
from stoker.masking.masker import Masker
from stoker.protocol import job_api, wire
from stoker.protocol.spec import Payload
from stoker.transport import framing
from stoker.worker.secret_aliases import SecretAliases

T = TypeVar("T")
_HEARTBEAT_INTERVAL = 1.0

engine_message_decoder: msgspec.msgpack.Decoder[wire.ToWorker] = msgspec.msgpack.Decoder(wire.ToWorker)


class PendingReply:
    """The reply to a job API request that has been sent."""

    def __init__(self, replies: queue.SimpleQueue[wire.Reply]) -> None:
        self._replies = replies

    def wait(self, check: Callable[[], None]) -> msgspec.Raw:
        """Return the encoded reply, or raise StokerError if the request failed. `check` raises to stop the wait."""
        while True:
            check()
            with suppress(queue.Empty):
                reply = self._replies.get(timeout=0.05)
                break
        if reply.error:
            raise StokerError(reply.error, reply.hint)
        return reply.value


class EngineConnection:
    """Sends events, requests and heartbeats, and receives replies, cancellations and debug shell input."""

    def __init__(self, supervisor: socket.socket, spec: Payload) -> None:
        self.masker = Masker(())
        self._aliases = SecretAliases(self.masker, spec)
        self._socket = supervisor
        self._send_lock = threading.Lock()
        self._next_heartbeat = time.monotonic() + _HEARTBEAT_INTERVAL
        self._ids = itertools.count(1)
        self._replies: dict[int, queue.SimpleQueue[wire.Reply]] = {}
        self.shell: queue.SimpleQueue[wire.ShellSize | wire.ShellInput] = queue.SimpleQueue()

    def start(self, on_cancel: Callable[[wire.Cancel], None], is_responsive: Callable[[], bool]) -> None:
        """Start a thread that receives messages, and sends a heartbeat each second while `is_responsive` holds."""
        threading.Thread(target=self._listen, args=(on_cancel, is_responsive), daemon=True).start()

    def _receive(self, is_responsive: Callable[[], bool]) -> bytes:
        while True:
            if time.monotonic() >= self._next_heartbeat:
                self._next_heartbeat = time.monotonic() + _HEARTBEAT_INTERVAL
                if is_responsive():
                    self.emit(wire.Heartbeat())
            if select.select([self._socket], [], [], max(0, self._next_heartbeat - time.monotonic()))[0]:
                return self._socket.recv(framing.READ_SIZE)

    def _listen(self, on_cancel: Callable[[wire.Cancel], None], is_responsive: Callable[[], bool]) -> None:
        frames = framing.FrameDecoder()
        with suppress(OSError):
            while data := self._receive(is_responsive):
                for _, body in frames.feed(data):
                    match message := engine_message_decoder.decode(body):
                        case wire.Reply():
                            self._replies.pop(message.id).put(message)
                        case wire.Cancel():
                            on_cancel(message)
                        case wire.ShellSize() | wire.ShellInput():
                            self.shell.put(message)
        on_cancel(wire.Cancel("the job's supervisor is gone", force=True))

    def emit(self, message: wire.ToSupervisor) -> None:
        data = framing.frame(wire.encode(message))
        with self._send_lock, suppress(OSError):
            self._socket.sendall(data)

    def call(self, request: job_api.JobApiRequest, reply_type: Any, check: Callable[[], None]) -> Any:
        """Send a job API request and wait for the reply. `check` raises to stop the wait."""
        return self._aliases.call(request, lambda safe: self._call(safe, reply_type, check))

    def _call(self, request: job_api.JobApiRequest, reply_type: Any, check: Callable[[], None]) -> Any:
        return msgspec.msgpack.decode(self.send_request(request).wait(check), type=reply_type)

    def send_request(self, request: job_api.JobApiRequest) -> PendingReply:
        """Send a request that holds no name to be kept secret, and return at once."""
        return self.ask(lambda number: wire.Call(number, request))

    def ask(self, question: Callable[[int], wire.ToSupervisor]) -> PendingReply:
        """Send the message that `question` makes from a new id, by which the reply will be known."""
        number = next(self._ids)
        replies = self._replies[number] = queue.SimpleQueue()
        self.emit(question(number))
        return PendingReply(replies)


class JobApiClient:
    """Calls the job API for one step. `check` is called while it waits, and raises if the step must stop."""

    def __init__(self, connection: EngineConnection, check: Callable[[], None]) -> None:
        self._connection = connection
        self._check = check

    def _request(self, request: job_api.JobApiRequest, reply_type: Any) -> Any:
        return self._connection.call(request, reply_type, self._check)

    def call(self, request: job_api.JobApiRequest, reply_type: type[T]) -> T:
        reply: T = self._request(request, reply_type)
        return reply

    def find(self, request: job_api.JobApiRequest, reply_type: type[T]) -> T | None:
        """Make a call whose reply may be None."""
        reply: T | None = self._request(request, reply_type | None)
        return reply

    def chunks(self, blob: job_api.Blob, span: job_api.ByteSpan | None = None) -> Iterator[bytes]:
        """Yield the content of a blob, or of one span of it."""
        start, end = (span.offset, span.end) if span else (0, blob.size)
        for offset in range(start, end, job_api.CHUNK):
            yield self.call(job_api.ReadBlob(blob.handle, offset, end - offset), bytes)

    def download(self, blob: job_api.Blob, into: IO[bytes]) -> None:
        """Write a blob to a file, and rewind the file."""
        into.writelines(self.chunks(blob))
        into.flush()
        into.seek(0)


class UploadStream(io.RawIOBase):
    """A writable file whose bytes are sent to the engine."""

    def __init__(self, client: JobApiClient) -> None:
        self._client = client
        self.handle = client.call(job_api.StartUpload(), int)
        self.size = 0

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        chunk = bytes(data[: job_api.CHUNK])
        self._client.call(job_api.WriteUpload(self.handle, self.size, chunk), int)
        self.size += len(chunk)
        return len(chunk)
