"""Checks the token of each request to a job's services, and finds who answers it."""

import hmac
import socket
from http.server import BaseHTTPRequestHandler
from typing import Any

from stoker.errors import StokerError
from stoker.worker.link import Client
from stoker.worker.services.artifacts import ArtifactService
from stoker.worker.services.blobs import Blobs
from stoker.worker.services.cache import CacheService
from stoker.worker.services.exchange import Exchange, RequestError
from stoker.worker.workspace import JobFolders

_TWIRP = "/twirp/github.actions.results.api.v1."
_CACHE_V1 = "/_apis/artifactcache/"
_CODES = {401: "unauthenticated", 403: "permission_denied", 404: "not_found", 409: "already_exists"}


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    timeout = 300
    server: Any

    def _handle(self) -> None:
        exchange = Exchange(self)
        try:
            self.server.route(exchange)
        except StokerError as error:
            if exchange.answered:  # only a broken line tells the client that the content is cut short
                self.close_connection = True
                return
            status = error.http_status if isinstance(error, RequestError) else 400
            code = _CODES.get(status, "invalid_argument")
            exchange.answer_json({"code": code, "msg": str(error), "message": str(error)}, status)

    do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = _handle  # noqa: N815

    def log_message(self, *_: object) -> None:
        pass


class Server:
    def __init__(self, client: Client, token: str, layout: JobFolders) -> None:
        self._authorization = f"Bearer {token}".encode()
        self._blobs = Blobs(client)
        self._cache = cache = CacheService(client, self._blobs, layout)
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

    def serve(self, connection: socket.socket) -> None:
        """Until the client hangs up."""
        if connection.family == socket.AF_INET:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        _Handler(connection, ("", 0), self)  # type: ignore[arg-type]

    def route(self, exchange: Exchange) -> None:
        path = exchange.path
        if path.startswith("/blobs/"):
            self._blobs.handle(exchange)
        elif not hmac.compare_digest(exchange.headers.get("Authorization", "").encode(), self._authorization):
            raise RequestError(401, "the token is not this job's")
        elif path.startswith(_CACHE_V1):
            self._cache.handle_version_1(exchange, path.removeprefix(_CACHE_V1))
        elif exchange.method == "POST" and (method := self._methods.get(path.removeprefix(_TWIRP))):
            method(exchange)
        else:
            raise RequestError(404, f"Stoker serves caches, and artifacts since version 4, but not {path[:200]}")
