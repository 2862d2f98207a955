"""Between the web framework and the rest: bodies in, and errors out."""

from collections.abc import Mapping

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from paradraft.core.errors import UserError
from paradraft.gateway.api_errors import ApiError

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


def error_response(error: ApiError, headers: Mapping[str, str] | None = None) -> JSONResponse:
    return JSONResponse(error.body, error.status, headers or error.headers)


def install_error_handlers(app: FastAPI) -> None:
    async def respond(request: Request, error: Exception) -> JSONResponse:
        match error:
            case ApiError():
                return error_response(error)
            case UserError():
                return error_response(ApiError(400, str(error)))
            case HTTPException():
                return error_response(ApiError(error.status_code, error.detail), error.headers)
        return error_response(ApiError(500, "The server met an error. Its log has the details."))

    for kind in (ApiError, UserError, HTTPException, Exception):
        app.add_exception_handler(kind, respond)
