"""The OpenAPI schema, made from the records that the routes read and write."""

from typing import Any

import msgspec

from capkit import __version__
from capkit.decoding.options import DecodingOptions
from capkit.serve.answers import Captioned, Error, Failed, Health, ListedModel
from capkit.serve.controls import CONTROL_NAMES
from capkit.serve.conversation import ChatRequest, ResponsesRequest

Schema = dict[str, Any]

_RECORDS = (Captioned, Failed, Error, Health, ListedModel, ChatRequest, ResponsesRequest)
_BINARY = {"type": "string", "format": "binary"}


def _reference(record: type) -> Schema:
    return {"$ref": f"#/components/schemas/{record.__name__}"}


def _object(**properties: Schema) -> Schema:
    return {"type": "object", "properties": properties, "required": list(properties)}


def _array(items: Schema) -> Schema:
    return {"type": "array", "items": items}


def _json(schema: Schema) -> Schema:
    return {"application/json": {"schema": schema}}


def _operation(name: str, summary: str, answer: Schema, body: Schema | None = None, **more: Any) -> Schema:
    """Describe one route. `answer` and `body` give the content for each media type."""
    responses = {
        "200": {"description": "Success.", "content": answer},
        "default": {"description": "An error.", "content": _json(_object(error=_reference(Error)))},
    }
    operation = {"operationId": name, "summary": summary, "responses": responses, **more}
    if body:
        operation["requestBody"] = {"required": True, "content": body}
    return operation


def _captions_operation(controls: dict[str, Schema]) -> Schema:
    results = _object(results=_array({"anyOf": [_reference(Captioned), _reference(Failed)]}))
    return _operation(
        "caption",
        "Caption the image in the body, or each file of a form.",
        answer=_json({"anyOf": [_reference(Captioned), results]}),
        body={"image/*": {"schema": _BINARY}, "multipart/form-data": {"schema": _object(image=_array(_BINARY))}},
        parameters=[{"name": name, "in": "query", "schema": schema} for name, schema in controls.items()],
    )


def _openai_operation(name: str, api_name: str, request: type, controls: dict[str, Schema]) -> Schema:
    reply = {"type": "object", "description": f"As in OpenAI's {api_name} API."}
    return _operation(
        name,
        f"Caption images through OpenAI's {api_name} API.",
        answer={**_json(reply), "text/event-stream": {}},
        body=_json({"allOf": [_reference(request), {"type": "object", "properties": controls}]}),
    )


def build_schema(needs_key: bool) -> Schema:
    """Return the OpenAPI 3.1 document of the API. The page's own routes are no part of it."""
    _, records = msgspec.json.schema_components(_RECORDS, ref_template="#/components/schemas/{name}")
    _, option_records = msgspec.json.schema_components([DecodingOptions])
    controls = {name: option_records["DecodingOptions"]["properties"][name] for name in CONTROL_NAMES}
    model = _reference(ListedModel)
    any_name = {"name": "name", "in": "path", "required": True, "schema": {"type": "string"}}
    paths = {
        "/v1/captions": {"post": _captions_operation(controls)},
        "/v1/chat/completions": {"post": _openai_operation("chat", "chat completions", ChatRequest, controls)},
        "/v1/responses": {"post": _openai_operation("respond", "Responses", ResponsesRequest, controls)},
        "/v1/models": {"get": _operation("listModels", "List the one model.", _json(_object(data=_array(model))))},
        "/v1/models/{name}": {"get": _operation("getModel", "Describe it.", _json(model), parameters=[any_name])},
        "/health": {"get": _operation("health", "Say whether it works.", _json(_reference(Health)), security=[])},
        "/metrics": {"get": _operation("metrics", "Give Prometheus's metrics.", {"text/plain": {}})},
    }
    return {
        "openapi": "3.1.0",
        "info": {"title": "capkit", "version": __version__},
        "paths": paths,
        "components": {"schemas": records, "securitySchemes": {"apiKey": {"type": "http", "scheme": "bearer"}}},
        "security": [{"apiKey": []}] if needs_key else [],
    }
