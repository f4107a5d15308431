"""The signed URLs that the services hand out. They implement as much of Azure's blob protocol as clients use."""

import os
import re
import threading
from collections.abc import Iterable, Iterator, Mapping

from msgspec import Struct

from stoker.protocol import job_api
from stoker.worker.actions_toolkit.exchange import PIECE, HttpExchange, RequestError
from stoker.worker.connection import JobApiClient

_BLOCK = re.compile(r"<(?:Latest|Uncommitted|Committed)>([^<]*)<")
_AZURE = {"ETag": '"0"', "x-ms-blob-type": "BlockBlob", "Accept-Ranges": "bytes"}


def _coalesce(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """Join small pieces into larger ones, since each write is a round trip to the engine."""
    buffer = bytearray()
    for piece in pieces:
        buffer += piece
        if len(buffer) >= PIECE:
            yield bytes(buffer)
            buffer.clear()
    if buffer:
        yield bytes(buffer)


class BlockUpload:
    """An upload whose parts arrive concurrently and in any order. Each is sent straight to the engine."""

    def __init__(self, client: JobApiClient) -> None:
        self._client = client
        self._handle = client.call(job_api.StartUpload(), int)
        self._lock = threading.Lock()
        self._end = 0
        self._blocks: dict[str, job_api.ByteSpan] = {}
        self._content: list[job_api.ByteSpan] = []

    def _write(self, span: job_api.ByteSpan, body: Iterable[bytes]) -> job_api.ByteSpan:
        offset = span.offset
        for data in _coalesce(body):
            self._client.call(job_api.WriteUpload(self._handle, offset, data), int)
            offset += len(data)
        if offset != span.end:
            raise RequestError(400, f"{offset - span.offset:,} bytes came, not the {span.size:,} that were announced")
        return span

    def _append(self, exchange: HttpExchange) -> job_api.ByteSpan:
        with self._lock:
            span = job_api.ByteSpan(self._end, exchange.length())
            self._end = span.end
        return self._write(span, exchange.body())

    def put(self, exchange: HttpExchange) -> None:
        """Handle an Azure PUT: a whole blob, one block, or the list of blocks."""
        match exchange.query.get("comp"):
            case None:
                self._content = [self._append(exchange)]
            case "block":
                self._blocks[exchange.query.get("blockid", "")] = self._append(exchange)
            case "blocklist":
                names = _BLOCK.findall(exchange.document().decode(errors="replace"))
                if missing := set(names) - self._blocks.keys():
                    raise RequestError(400, f"the block {min(missing)[:100]} was never uploaded")
                self._content = [self._blocks[name] for name in names]
            case other:
                raise RequestError(400, f"comp={other[:40]} is not supported")

    def patch(self, span: job_api.ByteSpan, body: Iterable[bytes]) -> None:
        """Write one part, for a client that states its offset."""
        self._write(span, body)
        with self._lock:
            self._content = sorted({*self._content, span})

    def finish(self, size: int | None) -> int:
        """Put the parts in order, and return the upload's handle. `size` is what the client says that it sent."""
        if (received := sum(span.size for span in self._content)) != size and size is not None:
            raise RequestError(400, f"the upload holds {received:,} bytes, not {size:,}")
        self._client.call(job_api.ArrangeUpload(self._handle, self._content), int)
        return self._handle


def _requested_range(exchange: HttpExchange, size: int) -> job_api.ByteSpan | None:
    """Return the byte range that a request asks for, if any."""
    header = exchange.headers.get("x-ms-range") or exchange.headers.get("range", "")
    if not (match := re.fullmatch(r"bytes=([0-9]{1,18})-([0-9]{0,18})", header)):
        return None
    start, end = int(match[1]), min(int(match[2] or size) + 1, size)
    if start >= end:
        raise RequestError(416, f"there are only {size:,} bytes")
    return job_api.ByteSpan(start, end - start)


class _Download(Struct, frozen=True):
    """The part of a blob that a signed URL offers, and the headers that describe it."""

    blob: job_api.Blob
    part: job_api.ByteSpan
    headers: dict[str, str]


class BlobService:
    """Issues signed URLs, and answers the requests for them."""

    def __init__(self, client: JobApiClient) -> None:
        self._client = client
        self._signed: dict[str, BlockUpload | _Download] = {}

    def _sign(self, exchange: HttpExchange, target: BlockUpload | _Download) -> str:
        self._signed[signature := os.urandom(16).hex()] = target
        return f"{exchange.origin}/blobs/job/content?sig={signature}"  # Azure's /account/container/blob

    def upload_url(self, exchange: HttpExchange, upload: BlockUpload) -> str:
        return self._sign(exchange, upload)

    def download_url(
        self,
        exchange: HttpExchange,
        blob: job_api.Blob,
        headers: Mapping[str, str] = {},
        part: job_api.ByteSpan | None = None,
    ) -> str:
        headers = {**_AZURE, "Content-Type": "application/octet-stream", **headers}
        return self._sign(exchange, _Download(blob, part or job_api.ByteSpan(0, blob.size), headers))

    def handle(self, exchange: HttpExchange) -> None:
        target = self._signed.get(exchange.query.get("sig", ""))
        if isinstance(target, BlockUpload) and exchange.method == "PUT":
            target.put(exchange)
            exchange.answer(201, _AZURE)
        elif isinstance(target, _Download) and exchange.method in ("GET", "HEAD"):
            self._send(exchange, target)
        else:
            raise RequestError(403, "this job's services did not sign the URL for that")

    def _send(self, exchange: HttpExchange, download: _Download) -> None:
        headers, span = dict(download.headers), download.part
        if asked := _requested_range(exchange, span.size):
            headers["Content-Range"] = f"bytes {asked.offset}-{asked.end - 1}/{span.size}"
            span = job_api.ByteSpan(span.offset + asked.offset, asked.size)
        exchange.answer(206 if asked else 200, headers, self._client.chunks(download.blob, span), span.size)
