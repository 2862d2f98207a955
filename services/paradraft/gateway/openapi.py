"""The OpenAPI description. FastAPI cannot see the bodies, because the routes parse their own."""

from collections.abc import Sequence

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic.json_schema import models_json_schema

import paradraft
from paradraft.core.files import Json
from paradraft.gateway.dialects import DIALECTS, dialect_of
from paradraft.text.schema import Schema

_BODIES: dict[str, Sequence[type[Schema]]] = {
    **{path: [route.body] for dialect in DIALECTS for path, route in dialect.routes.items()},
    **{path: query.bodies for dialect in DIALECTS for path, query in dialect.queries.items()},
}
_PLACE = "#/components/schemas/{model}"
_ERROR = {
    "description": "An error, in its dialect's shape",
    "content": {"application/json": {"schema": {"type": "object", "required": ["error"]}}},
}


def describe_api(app: FastAPI, model_names: Sequence[str]) -> Json:
    spec = get_openapi(title=app.title, version=paradraft.__version__, routes=app.routes)
    bodies = [body for choices in _BODIES.values() for body in choices]
    _, found = models_json_schema([(body, "validation") for body in bodies], ref_template=_PLACE)
    spec["components"] = {"schemas": found["$defs"]}
    for body in bodies:
        found["$defs"][body.__name__]["properties"]["model"] = {"enum": list(model_names)}

    for path, operations in spec["paths"].items():
        for operation in operations.values():
            content: Json = {"application/json": {"schema": {"type": "object"}}}
            if path in dialect_of(path).routes:
                content["text/event-stream"] = {}
            elif path == "/metrics":
                content = {"text/plain": {}}
            success = {"description": "Success", "content": content}
            operation["responses"] = {"200": success, "default": _ERROR}
            if path in _BODIES:
                choices = [{"$ref": _PLACE.format(model=body.__name__)} for body in _BODIES[path]]
                content = {"application/json": {"schema": {"anyOf": choices}}}
                operation["requestBody"] = {"required": True, "content": content}
    return spec
