"""The OpenAPI description of the API, made from its table of operations."""

import pkgutil
import re
from functools import cache, partial
from typing import Any

import msgspec
from starlette.routing import Route

from stoker import __version__
from stoker.server.web.api.operations import PARAMETERS, PREFIX, ApiOperation
from stoker.server.web.errors import ErrorDocument
from stoker.server.web.routing import RouteFactory, json_response

_DESCRIPTION = (
    "Reading needs a token, except over loopback and for a repository that is marked public. "
    "Every POST needs a token that was made with `stoker token create NAME --write`."
)


_PUBLISHED_NAMES = {
    "AnnotationDocument": "Annotation",
    "ApiJobDetails": "JobInFull",
    "ApiRun": "Run",
    "ApproveBody": "Approve",
    "ApprovedRuns": "Approved",
    "ArtifactDocument": "Artifact",
    "ArtifactList": "Artifacts",
    "BenchReport": "Trends",
    "BenchmarkChange": "Change",
    "BisectionDocument": "Bisection",
    "BlameReport": "Report",
    "BrokenFinding": "Broken",
    "CancelBody": "Cancel",
    "HealthCheckDocument": "Check",
    "HealthFindingDocument": "CheckFinding",
    "DispatchBody": "Dispatch",
    "DispatchInput": "Field",
    "DispatchableWorkflow": "Dispatchable",
    "ErrorDetails": "Problem",
    "ErrorDocument": "Error",
    "EventDocument": "Event",
    "EventList": "Events",
    "EventOutcome": "Outcome",
    "FailureCause": "Cause",
    "FlakyFinding": "Flaky",
    "FleetStatus": "Fleet",
    "GpuDocument": "Gpu",
    "HardwareFinding": "Culprit",
    "HolderDocument": "Holder",
    "Incident": "BenchmarkIncident",
    "IncidentDocument": "Incident",
    "JobDocument": "Job",
    "JobTestResults": "Tests",
    "QuarantineDocument": "Quarantine",
    "QueueStatus": "Queue",
    "ReleasedGpus": "Released",
    "RerunBody": "Rerun",
    "RunList": "Runs",
    "SeriesPoint": "Point",
    "SeriesSummary": "Line",
    "StepDocument": "Step",
    "TryDocument": "Try",
    "UnattributedChange": "Remark",
    "UndecidedFinding": "Undecided",
    "WorkflowList": "Workflows",
}
"""The names of schemas, where they differ from their classes'. Generated clients name their types after these."""
_SCHEMA_NAME = re.compile(rf'(?<=["/])({"|".join(_PUBLISHED_NAMES)})(?=")')


def _response_schema(operation: ApiOperation) -> type | None:
    if not isinstance(operation.response, str):
        return operation.response
    return pkgutil.resolve_name(operation.response) if ":" in operation.response else None


def _describe_parameter(name: str, location: str) -> dict[str, Any]:
    schema, description = PARAMETERS[name]
    return {"name": name, "in": location, "required": location == "path", "description": description, "schema": schema}


def _describe_operation(operation: ApiOperation, references: dict[type, Any]) -> dict[str, Any]:
    def content(schema: type) -> dict[str, Any]:
        return {"application/json": {"schema": references[schema]}}

    schema = _response_schema(operation)
    security: list[dict[str, list[str]]] = [{"token": []}]
    if operation.method == "get":
        security.append({})  # the token is optional
    description: dict[str, Any] = {
        "operationId": operation.handler.__name__,
        "summary": operation.summary,
        "security": security,
        "parameters": [
            *(_describe_parameter(name, "path") for name in re.findall(r"\{(\w+)\}", operation.path)),
            *(_describe_parameter(name, "query") for name in operation.query.split()),
        ],
        "responses": {
            str(operation.status): {
                "description": "Done.",
                "content": content(schema) if schema else {operation.response: {}},
            },
            "default": {"description": "Refused.", "content": content(ErrorDocument)},
        },
    }
    if operation.body:
        is_required = any(field.required for field in msgspec.structs.fields(operation.body))
        description["requestBody"] = {"required": is_required, "content": content(operation.body)}
    return description


def _describe_api(operations: list[ApiOperation]) -> msgspec.Raw:
    schemas: list[type] = [ErrorDocument]
    for operation in operations:
        schemas += filter(None, (_response_schema(operation), operation.body))
    references, components = msgspec.json.schema_components(schemas, ref_template="#/components/schemas/{name}")
    by_schema = dict(zip(schemas, references, strict=True))
    paths = {
        PREFIX + operation.path: {operation.method: _describe_operation(operation, by_schema)}
        for operation in operations
    }
    description = {
        "openapi": "3.1.0",
        "info": {"title": "Stoker", "version": __version__, "description": _DESCRIPTION},
        "paths": paths,
        "components": {"schemas": components, "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}},
    }
    text = msgspec.json.encode(description).decode()
    return msgspec.Raw(_SCHEMA_NAME.sub(lambda name: _PUBLISHED_NAMES[name[1]], text))


def routes(factory: RouteFactory, operations: list[ApiOperation]) -> list[Route]:
    """Return the routes of the API, and that of its description, which is built when it is first asked for."""
    describe = cache(partial(_describe_api, operations))
    description_route = factory.read_only("/openapi.json", lambda _: json_response(describe()))
    return [description_route, *(operation.route(factory) for operation in operations)]
