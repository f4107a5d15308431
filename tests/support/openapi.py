"""Checks requests and replies against GitHub's own OpenAPI description of its REST API."""

import json
import re
from datetime import datetime
from functools import cache

import jsonschema
import pytest
from support.shared import ROOT

_VERSION = re.search(r"^version=(.+)", (ROOT / ".ci/setup/github.sh").read_text(), re.M)[1]
_FILE = ROOT / f".tools/github-openapi-{_VERSION}.json"
_FORMATS = jsonschema.FormatChecker(["email"])
_TIME = r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(?:Z|[+-]\d\d:\d\d)"
# Its schema says date-time, and its text that it takes a search's range.
_CREATED = {"type": "string", "pattern": rf"^(?:(?:[<>]=?)?{_TIME}|{_TIME}\.\.{_TIME})$"}
_MINIMAL_VALUES = {"object": dict, "array": list, "string": str, "integer": int, "boolean": bool}
_MINIMAL_VALUES["time"] = lambda: "2020-01-01T00:00:00Z"


def require_description():
    if not _FILE.exists():
        pytest.skip("GitHub's OpenAPI description is missing: run 'sh -eu .ci/setup/github.sh'")


@_FORMATS.checks("date-time", ValueError)
def _is_time(value):
    return not isinstance(value, str) or bool(re.fullmatch(_TIME, value) and datetime.fromisoformat(value))


@cache
def _description():
    return json.loads(_FILE.read_bytes())


def subscription_needs():
    """Return what the description of each webhook event says of permissions, in lower case."""
    require_description()
    events = (hook["post"] for hook in _description()["x-webhooks"].values())
    return {event["x-github"]["subcategory"]: event["summary"].lower().partition("\n\nto ")[2] for event in events}


def _resolve(node):
    while "$ref" in node:
        _, *keys = node["$ref"].split("/")
        node = _description()
        for key in keys:
            node = node[key]
    if len(node.get("allOf", ())) > 1:  # the parts are merged, since each alone would reject the others' fields
        parts = list(map(_resolve, node["allOf"]))
        properties = {name: part for each in parts for name, part in each.get("properties", {}).items()}
        required = [name for each in parts for name in each.get("required", ())]
        return {"type": "object", "properties": properties, "required": required}
    return node


def _properties(schema):
    """Return a schema's properties, including the few that it requires but does not describe."""
    return {name: {"nullable": True} for name in schema.get("required", ())} | schema["properties"]


def _strict(schema):
    """Convert a schema to JSON Schema, which has no `nullable`, and make it reject fields that it does not describe."""
    schema = dict(_resolve(schema))
    if "properties" in schema:
        schema["properties"] = {name: _strict(part) for name, part in _properties(schema).items()}
        schema.setdefault("additionalProperties", False)
    if "items" in schema:
        schema["items"] = _strict(schema["items"])
    for key in {"oneOf", "anyOf"} & schema.keys():
        schema[key] = list(map(_strict, schema[key]))
    return {"anyOf": [{"type": "null"}, schema]} if schema.pop("nullable", False) else schema


def _fill_required(schema, given):
    schema = _resolve(schema)
    if "discriminator" in schema:
        return _fill_required(schema["oneOf"][0], given)
    if "properties" in schema and isinstance(given, dict):
        parts = _properties(schema)
        required = {name: _minimal_value(parts[name]) for name in schema.get("required", ()) if name not in given}
        return required | {name: _fill_required(parts.get(name, {}), value) for name, value in given.items()}
    return [_fill_required(schema["items"], item) for item in given] if "items" in schema else given


def _minimal_value(schema):
    schema = _resolve(schema)
    if "oneOf" in schema and not schema.get("nullable"):
        return _minimal_value(schema["oneOf"][0])
    if schema.get("nullable") or "enum" in schema:
        return None if schema.get("nullable") else schema["enum"][0]
    kind = "time" if schema.get("format") == "date-time" else schema["type"]
    return _fill_required(schema, _MINIMAL_VALUES[kind]())


class Operation:
    """One method on one path. `request`, `body` and `reply` each return a list of problems."""

    def __init__(self, template, method):
        self.template = template
        self.pattern = re.compile(re.sub(r"\{(\w+)\}", r"(?P<\1>[^/]+)", template))
        self._spec = _description()["paths"][template][method.lower()]

    def request(self, path, query):
        described = {
            (parameter["in"], parameter["name"]): parameter
            for parameter in map(_resolve, self._spec.get("parameters", ()))
        }
        given = {("path", name): text for name, text in self.pattern.fullmatch(path).groupdict().items()}
        given |= {("query", name): text for name, text in query.items()}
        problems = [
            f"{key} is missing"
            for key, parameter in described.items()
            if parameter.get("required") and key not in given
        ]
        for key, text in given.items():
            if key not in described:
                problems.append(f"{key} is not described")
                continue
            schema = _CREATED if key == ("query", "created") else _strict(described[key]["schema"])
            is_json = schema.get("type") != "string" and re.fullmatch(r"\d+|true|false", text)
            problems += _errors(schema, json.loads(text) if is_json else text)
        return problems

    def body(self, value):
        if "requestBody" not in self._spec:
            return _unexpected_body(value)
        if value is None and not self._spec["requestBody"].get("required"):
            return []
        return _errors(_strict(self._spec["requestBody"]["content"]["application/json"]["schema"]), value)

    def filled(self, status, given):
        """Return a reply's body, with a minimal value in each required field that was left out."""
        return _fill_required(self._content(status), given)

    def reply(self, status, headers, body):
        """Check a reply. Any request can get a 304, a redirect or the usual error, though few operations list those."""
        if status == 304:
            return _unexpected_body(body)
        if str(status) not in self._spec["responses"]:
            if status not in (301, 401, 403, 404, 422, 429) and status < 500:
                return [f"the status {status} is not described"]
            return _errors(_strict({"$ref": "#/components/schemas/basic-error"}), body)
        described = _resolve(self._spec["responses"][str(status)])
        problems = [
            f"{name} is not described"
            for name in {"Link", "Location"} & headers.keys() - {*described.get("headers", ())}
        ]
        if "content" not in described:
            return problems + _unexpected_body(body)
        return problems + _errors(self._schema(status), body)

    @cache  # noqa: B019
    def _schema(self, status):
        return _strict(self._content(status))

    def _content(self, status):
        return _resolve(self._spec["responses"][str(status)])["content"]["application/json"]["schema"]


def _unexpected_body(body):
    return [] if body is None else ["a body is not described"]


def _errors(schema, value):
    errors = jsonschema.Draft4Validator(schema, format_checker=_FORMATS).iter_errors(value)
    return [f"{error.json_path}: {error.message[:300]}" for error in map(_best_cause, errors)]


def _best_cause(error):
    return jsonschema.exceptions.best_match([error])


@cache
def operation(template, method="GET"):
    return Operation(template, method)
