"""The OpenAPI description. Routes read their own bodies, so each names its models with `describe`."""

from typing import Any

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic import BaseModel

_MODELS = "x-models"
_EVENT = {
    "description": "Each server-sent event. Its data is a JSON object, but for the [DONE] that ends OpenAI's chunks.",
    "type": "object",
    "required": ["data"],
    "properties": {"event": {"type": "string"}, "data": {"type": "string"}},
}


def describe(
    body: type[BaseModel] | None = None, reply: type[BaseModel] | None = None, *, streams: bool | str = False
) -> dict[str, Any]:
    """For a route's `openapi_extra`. `streams` says that it may also answer with events, or with this type."""
    schemas: dict[str, Any] = {}

    def content(model: type[BaseModel]) -> dict[str, Any]:
        # Two protocols may each have a `Message`, so a nested model is named after the body that holds it.
        name = model.__name__
        schema = model.model_json_schema(ref_template=f"#/components/schemas/{name}.{{model}}")
        schemas.update({f"{name}.{inner}": value for inner, value in schema.pop("$defs", {}).items()} | {name: schema})
        return {"application/json": {"schema": {"$ref": f"#/components/schemas/{name}"}}}

    replies = content(reply) if reply else {}
    if streams:
        replies |= {"text/event-stream": {"schema": _EVENT}} if streams is True else {streams: {}}
    operation: dict[str, Any] = {_MODELS: schemas, "responses": {"200": {"content": replies}} if replies else {}}
    if body:
        operation["requestBody"] = {"required": True, "content": content(body)}
    return operation


_ERROR = {
    "description": "A refusal or a failure. The message names the cause.",
    "content": {"application/json": {"schema": {"$ref": "#/components/schemas/Error"}}},
}
_ERROR_SCHEMA = {
    "type": "object",
    "required": ["error"],
    "properties": {
        "error": {
            "description": "Under /api/, as in Ollama, only the message.",
            "type": ["object", "string"],
            "required": ["message", "type"],
            "properties": {
                "message": {"type": "string"},
                "type": {"type": "string"},
                "param": {"type": ["string", "null"]},
                "code": {"type": ["string", "null"]},
            },
        }
    },
}
_KEYS = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "x-api-key": {"type": "apiKey", "in": "header", "name": "x-api-key"},
}


def description(app: FastAPI) -> dict[str, Any]:
    document = get_openapi(title=app.title, version=app.version, summary=app.summary, routes=app.routes)
    schemas = {"Error": _ERROR_SCHEMA}
    for path in document["paths"].values():
        for operation in path.values():
            schemas |= operation.pop(_MODELS, {})
            # FastAPI's own validation errors are turned into ours.
            operation["responses"].pop("422", None)
            operation["responses"] |= {"4XX": _ERROR, "5XX": _ERROR}
    components = document.setdefault("components", {})
    components["schemas"] = components.get("schemas", {}) | schemas
    components["securitySchemes"] = _KEYS
    document["security"] = [{}, *({name: []} for name in _KEYS)]
    return document
