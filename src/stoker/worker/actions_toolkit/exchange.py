"""HTTP/1.1 for the toolkit services: connections, requests and responses. h11 does the parsing."""

import re
import socket
from collections.abc import Iterable, Iterator, Mapping
from email.utils import formatdate
from http import HTTPStatus
from typing import TypeVar
from urllib.parse import parse_qsl

import h11
import msgspec

from stoker.errors import StokerError
from stoker.worker.actions_toolkit import protobuf

T = TypeVar("T")

PIECE = 256 * 1024
"""Small, since a client uploads over many connections at once and each holds several copies of a piece."""
MAX_DOCUMENT = 8 * 1024 * 1024
"""Room for a list of 50,000 blocks, which is the most that Azure's clients send."""

MAX_LINE = 64 * 1024
"""The limit for the request's target, and for each header."""
MAX_HEADERS = 100

_PROTOBUF = "application/protobuf"


class RequestError(StokerError):
    """An error that is answered with a particular HTTP status."""

    def __init__(self, http_status: int, message: str) -> None:
        super().__init__(message)
        self.http_status = http_status


class HttpConnection:
    """A client's socket, with the state of HTTP/1.1 on it."""

    def __init__(self, client: socket.socket) -> None:
        self._socket = client
        self._http = h11.Connection(h11.SERVER, max_incomplete_event_size=MAX_HEADERS * MAX_LINE)

    def receive(self) -> object:
        """Return the next h11 event. Raise RequestError for invalid HTTP, and OSError if the client leaves midway."""
        data = None
        try:
            while (event := self._http.next_event()) is h11.NEED_DATA:
                data = self._socket.recv(PIECE)
                self._http.receive_data(data)
        except h11.RemoteProtocolError as error:
            if data == b"":
                raise ConnectionError("the client left") from None
            # h11's message is left out, since it may quote a header that holds the token.
            raise RequestError(error.error_status_hint, "the request is not valid HTTP/1.1") from None
        return event

    def next_request(self) -> h11.Request | None:
        """Return the next request's head, or None if the connection is finished."""
        if self._http.our_state is h11.DONE and self._http.their_state is h11.DONE:
            self._http.start_next_cycle()
        if self._http.our_state is not h11.IDLE or not isinstance(request := self.receive(), h11.Request):
            return None
        if len(request.target) > MAX_LINE:
            raise RequestError(414, "the request's URL is too long")
        if len(request.headers) > MAX_HEADERS or any(len(name + value) > MAX_LINE for name, value in request.headers):
            raise RequestError(431, "the request's headers are too large")
        if self._http.they_are_waiting_for_100_continue:
            self._send(h11.InformationalResponse(status_code=100, reason="Continue", headers=[]))
        return request

    def respond(self, status: int, headers: Mapping[str, str], content: Iterable[bytes] = ()) -> None:
        """Send a response. `headers` must include Content-Length."""
        fields = [("Date", formatdate(usegmt=True)), *headers.items()]
        self._send(h11.Response(status_code=status, reason=HTTPStatus(status).phrase, headers=fields))
        for piece in content:
            self._send(h11.Data(piece))
        self._send(h11.EndOfMessage())

    def _send(self, event: h11.Event) -> None:
        try:
            self._socket.sendall(self._http.send(event) or b"")
        except h11.LocalProtocolError as error:  # such as for a blob that is shorter than its stated size
            raise ConnectionError(str(error)) from None


class HttpExchange:
    """One request on a connection, and the means to answer it."""

    def __init__(self, connection: HttpConnection, request: h11.Request) -> None:
        self._connection = connection
        self.method = request.method.decode()
        self.headers = {name.decode(): value.decode("latin-1") for name, value in reversed(request.headers)}
        """By lower-case name. The first of several values counts."""
        path, _, query = request.target.decode().partition("?")
        self.path = re.sub("^/+", "/", path)  # a client may append a path to a base URL that ends with a slash
        self.query = dict(parse_qsl(query))
        self.origin = f"http://{self.headers.get('host')}"
        """The server's URL, as this client reaches it."""
        self.answered = False
        self._is_binary = self.headers.get("content-type", "").partition(";")[0].strip().lower() == _PROTOBUF
        self._chunked = "transfer-encoding" in self.headers  # h11 accepts no other encoding
        self._has_unread_body = self._chunked or self.length() > 0
        if not self._has_unread_body:
            connection.receive()  # the end of the request

    def length(self) -> int:
        """Return the declared size of the body."""
        if self._chunked:
            raise RequestError(411, "the request needs a Content-Length")
        length = self.headers.get("content-length", "0")
        if len(length) > 18:
            raise RequestError(400, f"{length[:40]!r} is not a length")
        return int(length)

    def body(self) -> Iterator[bytes]:
        while self._has_unread_body:
            event = self._connection.receive()
            if isinstance(event, h11.Data):
                yield bytes(event.data)
            else:
                self._has_unread_body = False

    def document(self) -> bytes:
        """Return the whole body, which may be at most MAX_DOCUMENT bytes."""
        data = bytearray()
        for piece in self.body():
            data += piece
            if len(data) > MAX_DOCUMENT:
                raise RequestError(413, f"the request is larger than {MAX_DOCUMENT >> 20} MiB")
        return bytes(data)

    def message(self, kind: type[T], schema: str = "") -> T:
        """Decode the body: JSON, in which names may be in camel case and numbers quoted, or protocol buffers by
        `schema`.
        """
        try:
            if self._is_binary:
                return msgspec.convert(protobuf.decode(self.document(), schema), kind)
            given = msgspec.json.decode(self.document(), type=dict[str, object])
            fields = {re.sub("(?=[A-Z])", "_", name).lower(): value for name, value in given.items()}
            present = {name: value for name, value in fields.items() if value is not None}
            return msgspec.convert(present, kind, strict=False)
        except (msgspec.DecodeError, ValueError, RecursionError) as error:
            raise RequestError(400, f"the request is malformed: {error}") from None

    def answer(
        self, status: int, headers: Mapping[str, str] = {}, content: Iterable[bytes] = (), length: int = 0
    ) -> None:
        """Send the response. The connection is closed afterwards if the request's body was not read to its end."""
        self.answered = True
        headers = {**headers, "Content-Length": str(length)}
        if self._has_unread_body:
            headers["Connection"] = "close"
        self._connection.respond(status, headers, () if self.method == "HEAD" else content)

    def reply(self, fields: Mapping[str, object], schema: str) -> None:
        """Send a message in the same encoding as the request's."""
        if self._is_binary:
            data = protobuf.encode(fields, schema)
            self.answer(200, {"Content-Type": _PROTOBUF}, [data], len(data))
        else:
            self.answer_json({name: str(value) if type(value) is int else value for name, value in fields.items()})

    def answer_json(self, value: object, status: int = 200) -> None:
        data = msgspec.json.encode(value)
        self.answer(status, {"Content-Type": "application/json"}, [data], len(data))
