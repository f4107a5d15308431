"""Checks the token of each request to a job's services, and routes the request."""

import hmac
import socket

from stoker.errors import StokerError
from stoker.worker.actions_toolkit.artifacts import ArtifactService
from stoker.worker.actions_toolkit.blobs import BlobService
from stoker.worker.actions_toolkit.cache import CacheService
from stoker.worker.actions_toolkit.exchange import HttpConnection, HttpExchange, RequestError
from stoker.worker.connection import JobApiClient
from stoker.worker.workspace import JobFolders

_TWIRP = "/twirp/github.actions.results.api.v1."
_CACHE_V1 = "/_apis/artifactcache/"
_METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH")
_IDLE_TIMEOUT = 300
_CODES = {401: "unauthenticated", 403: "permission_denied", 404: "not_found", 409: "already_exists"}


class ToolkitServer:
    """The HTTP server for one job's cache, artifact and blob services."""

    def __init__(self, client: JobApiClient, token: str, folders: JobFolders) -> None:
        self._authorization = f"Bearer {token}".encode()
        self._blobs = BlobService(client)
        self._cache = cache = CacheService(client, self._blobs, folders)
        artifacts = ArtifactService(client, self._blobs)
        self._methods = {
            "CacheService/CreateCacheEntry": cache.create,
            "CacheService/FinalizeCacheEntryUpload": cache.finalize,
            "CacheService/GetCacheEntryDownloadURL": cache.get_download_url,
            "ArtifactService/CreateArtifact": artifacts.create,
            "ArtifactService/FinalizeArtifact": artifacts.finalize,
            "ArtifactService/ListArtifacts": artifacts.list_all,
            "ArtifactService/GetSignedArtifactURL": artifacts.get_signed_url,
            "ArtifactService/DeleteArtifact": artifacts.delete,
        }

    def serve(self, client: socket.socket) -> None:
        """Answer requests until the connection ends."""
        if client.family == socket.AF_INET:
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        client.settimeout(_IDLE_TIMEOUT)
        connection = HttpConnection(client)
        try:
            while request := connection.next_request():
                self._answer(HttpExchange(connection, request))
        except RequestError as error:  # the request's head is invalid
            connection.respond(error.http_status, {"Content-Length": "0", "Connection": "close"})

    def _answer(self, exchange: HttpExchange) -> None:
        try:
            self.route(exchange)
        except StokerError as error:
            if exchange.answered:  # only a closed connection tells the client that the content is incomplete
                raise ConnectionError(str(error)) from None
            status = error.http_status if isinstance(error, RequestError) else 400
            code = _CODES.get(status, "invalid_argument")
            exchange.answer_json({"code": code, "msg": str(error), "message": str(error)}, status)

    def route(self, exchange: HttpExchange) -> None:
        path = exchange.path
        if exchange.method not in _METHODS:
            raise RequestError(501, f"the method {exchange.method[:40]} is not supported")
        if path.startswith("/blobs/"):
            self._blobs.handle(exchange)
        elif not hmac.compare_digest(exchange.headers.get("authorization", "").encode(), self._authorization):
            raise RequestError(401, "the token is not this job's")
        elif path.startswith(_CACHE_V1):
            self._cache.handle_version_1(exchange, path.removeprefix(_CACHE_V1))
        elif exchange.method == "POST" and (method := self._methods.get(path.removeprefix(_TWIRP))):
            method(exchange)
        else:
            raise RequestError(404, f"Stoker serves caches, and artifacts since version 4, but not {path[:200]}")
