"""The artifact service, version 4. The ids that a client sends are ignored, since its token gives access to one run."""

import math
import time
from datetime import UTC, datetime
from typing import Annotated
from urllib.parse import quote

from msgspec import Meta, Struct

from stoker.errors import StokerError
from stoker.protocol import job_api
from stoker.worker.actions_toolkit.blobs import BlobService, BlockUpload
from stoker.worker.actions_toolkit.exchange import HttpExchange, RequestError
from stoker.worker.connection import JobApiClient

_ZIP = "application/zip"


class _ArtifactRequest(Struct):
    """The fields of any request that names one artifact."""

    name: str
    mime_type: str = _ZIP
    expires_at: Annotated[datetime, Meta(tz=True)] | None = None
    size: int | None = None
    hash: str = ""


class _ListRequest(Struct):
    workflow_run_backend_id: str = ""
    workflow_job_run_backend_id: str = ""
    name_filter: str | None = None
    id_filter: int | None = None


class ArtifactService:
    """Implements the Twirp methods of the artifact service with calls of the job API."""

    def __init__(self, client: JobApiClient, blobs: BlobService) -> None:
        self._client = client
        self._blobs = blobs
        self._uploads: dict[str, tuple[_ArtifactRequest, BlockUpload]] = {}

    def _list(self) -> list[job_api.StoredArtifact]:
        return self._client.call(job_api.ListArtifacts(), list[job_api.StoredArtifact])

    def _find_by_name(self, exchange: HttpExchange) -> job_api.StoredArtifact:
        name = exchange.message(_ArtifactRequest).name
        if found := next((artifact for artifact in self._list() if artifact.name == name), None):
            return found
        raise RequestError(404, f"the run has no artifact '{name}'")

    def create(self, exchange: HttpExchange) -> None:
        fields = exchange.message(_ArtifactRequest)
        try:
            self._client.call(job_api.CheckArtifact(fields.name), str)
        except StokerError as error:
            raise RequestError(409, str(error)) from None
        self._uploads[fields.name] = fields, (upload := BlockUpload(self._client))
        exchange.answer_json({"ok": True, "signed_upload_url": self._blobs.upload_url(exchange, upload)})

    def finalize(self, exchange: HttpExchange) -> None:
        fields = exchange.message(_ArtifactRequest)
        if fields.name not in self._uploads:
            raise RequestError(404, f"this job has not created an artifact '{fields.name}'")
        created, upload = self._uploads.pop(fields.name)
        left = created.expires_at.timestamp() - time.time() if created.expires_at else None
        request = job_api.SaveArtifact(
            upload.finish(fields.size),
            fields.name,
            retention_days=0 if left is None else max(1, math.ceil(left / 86_400)),
            digest=fields.hash.removeprefix("sha256:"),
            is_zip=created.mime_type == _ZIP,
        )
        exchange.answer_json({"ok": True, "artifact_id": str(self._client.call(request, job_api.StoredArtifact).id)})

    def list_all(self, exchange: HttpExchange) -> None:
        fields = exchange.message(_ListRequest)
        listed = [
            {
                "workflow_run_backend_id": fields.workflow_run_backend_id,
                "workflow_job_run_backend_id": fields.workflow_job_run_backend_id,
                "database_id": str(artifact.id),
                "name": artifact.name,
                "size": str((artifact.raw_file or artifact.blob).size),
                "created_at": datetime.fromtimestamp(int(artifact.created_at), UTC),
                "digest": f"sha256:{artifact.digest}",
            }
            for artifact in self._list()
            if fields.name_filter in (None, artifact.name) and fields.id_filter in (None, artifact.id)
        ]
        exchange.answer_json({"artifacts": listed})

    def get_signed_url(self, exchange: HttpExchange) -> None:
        artifact = self._find_by_name(exchange)
        name = artifact.file_name
        headers = {"Content-Disposition": f"attachment; filename*=UTF-8''{quote(name)}"}
        if name.lower().endswith(".zip"):
            headers["Content-Type"] = _ZIP
        exchange.answer_json(
            {"signed_url": self._blobs.download_url(exchange, artifact.blob, headers, artifact.raw_file)}
        )

    def delete(self, exchange: HttpExchange) -> None:
        artifact = self._find_by_name(exchange)
        self._client.call(job_api.DeleteArtifact(artifact.id), int)
        exchange.answer_json({"ok": True, "artifact_id": str(artifact.id)})
