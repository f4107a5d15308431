"""The artifact service, version 4. The ids that a client sends are not read: its token reaches one run alone."""

import math
import time
from datetime import UTC, datetime
from typing import Annotated

from msgspec import Meta, Struct

from stoker.errors import StokerError
from stoker.protocol import job_api
from stoker.worker.link import JobApiClient
from stoker.worker.toolkit_services.blobs import BlobService, BlockUpload
from stoker.worker.toolkit_services.exchange import HttpExchange, RequestError

_ZIP = "application/zip"


class _Named(Struct):
    name: str
    mime_type: str = _ZIP
    expires_at: Annotated[datetime, Meta(tz=True)] | None = None
    size: int | None = None
    hash: str = ""


class _Filter(Struct):
    workflow_run_backend_id: str = ""
    workflow_job_run_backend_id: str = ""
    name_filter: str | None = None
    id_filter: int | None = None


class ArtifactService:
    def __init__(self, client: JobApiClient, blobs: BlobService) -> None:
        self._client = client
        self._blobs = blobs
        self._open: dict[str, tuple[_Named, BlockUpload]] = {}

    def _all(self) -> list[job_api.Artifact]:
        return self._client.call(job_api.ListArtifacts(), list[job_api.Artifact])

    def _named(self, exchange: HttpExchange) -> job_api.Artifact:
        name = exchange.message(_Named).name
        if found := next((one for one in self._all() if one.name == name), None):
            return found
        raise RequestError(404, f"the run has no artifact '{name}'")

    def create(self, exchange: HttpExchange) -> None:
        asked = exchange.message(_Named)
        try:
            self._client.call(job_api.CheckArtifact(asked.name), str)
        except StokerError as error:
            raise RequestError(409, str(error)) from None
        self._open[asked.name] = asked, (incoming := BlockUpload(self._client))
        exchange.answer_json({"ok": True, "signed_upload_url": self._blobs.upload_url(exchange, incoming)})

    def finalize(self, exchange: HttpExchange) -> None:
        asked = exchange.message(_Named)
        if asked.name not in self._open:
            raise RequestError(404, f"this job has not created an artifact '{asked.name}'")
        created, incoming = self._open.pop(asked.name)
        left = created.expires_at.timestamp() - time.time() if created.expires_at else None
        request = job_api.SaveArtifact(
            incoming.finish(asked.size),
            asked.name,
            retention_days=0 if left is None else max(1, math.ceil(left / 86_400)),
            digest=asked.hash.removeprefix("sha256:"),
            is_zip=created.mime_type == _ZIP,
        )
        exchange.answer_json({"ok": True, "artifact_id": str(self._client.call(request, job_api.Artifact).id)})

    def list_all(self, exchange: HttpExchange) -> None:
        asked = exchange.message(_Filter)
        listed = [
            {
                "workflow_run_backend_id": asked.workflow_run_backend_id,
                "workflow_job_run_backend_id": asked.workflow_job_run_backend_id,
                "database_id": str(one.id),
                "name": one.name,
                "size": str(one.blob.size),
                "created_at": datetime.fromtimestamp(int(one.created_at), UTC),
                "digest": f"sha256:{one.digest}",
            }
            for one in self._all()
            if asked.name_filter in (None, one.name) and asked.id_filter in (None, one.id)
        ]
        exchange.answer_json({"artifacts": listed})

    def get_signed_url(self, exchange: HttpExchange) -> None:
        exchange.answer_json({"signed_url": self._blobs.download_url(exchange, self._named(exchange).blob, _ZIP)})

    def delete(self, exchange: HttpExchange) -> None:
        artifact = self._named(exchange)
        self._client.call(job_api.DeleteArtifact(artifact.id), int)
        exchange.answer_json({"ok": True, "artifact_id": str(artifact.id)})
