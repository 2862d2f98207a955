"""Between the web framework and the rest: bodies in, and errors out."""

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from paradraft.core.errors import UserError
from paradraft.gateway.api_errors import ApiError, as_api_error
from paradraft.gateway.dialects import dialect_of

MAX_BODY_BYTES = 4 * 2**20


async def read_body(request: Request) -> bytes:
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > MAX_BODY_BYTES:
                raise ApiError(413, f"The body is larger than {MAX_BODY_BYTES} bytes.")
    except ClientDisconnect as error:
        raise ApiError(400, "The body was cut short.") from error
    return bytes(body)


def error_response(error: ApiError, path: str) -> JSONResponse:
    return JSONResponse(dialect_of(path).describe_error(error), error.status, error.headers)


def install_error_handlers(app: FastAPI) -> None:
    async def respond(request: Request, cause: Exception) -> JSONResponse:
        error = ApiError(500, "The server met an error. Its log has the details.")
        if isinstance(cause, ApiError | UserError):
            error = as_api_error(cause)
        elif isinstance(cause, HTTPException):
            error = ApiError(cause.status_code, cause.detail)
            error.headers |= cause.headers or {}
        return error_response(error, request.scope["path"])

    for kind in (ApiError, UserError, HTTPException, Exception):
        app.add_exception_handler(kind, respond)
