"""Errors in OpenAI's shape."""

from collections.abc import Mapping
from typing import Any, Literal

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from paradraft.errors import UserError

RETRY_SECONDS = 1


class ApiError(Exception):
    """Clients retry a 5xx, so bad input must never be one."""

    def __init__(
        self, status: int, message: str, *, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.code = status, code
        self.headers: dict[str, str] = {}
        kind = "invalid_request_error" if status < 500 else "server_error"
        self.body: dict[str, Any] = {
            "error": {"message": message, "type": kind, "param": param, "code": code}
        }

    def response(self, headers: Mapping[str, str] | None = None) -> JSONResponse:
        return JSONResponse(self.body, self.status, headers or self.headers)


def turned_away(code: Literal["overloaded", "draining", "unavailable"], message: str) -> ApiError:
    error = ApiError(503, message, code=code)
    error.headers["retry-after"] = str(RETRY_SECONDS)
    return error


def install_error_handlers(app: FastAPI) -> None:
    async def respond(request: Request, error: Exception) -> JSONResponse:
        match error:
            case ApiError():
                return error.response()
            case UserError():
                return ApiError(400, str(error)).response()
            case HTTPException():
                return ApiError(error.status_code, error.detail).response(error.headers)
        return ApiError(500, "The server met an error. Its log has the details.").response()

    for kind in (ApiError, UserError, HTTPException, Exception):
        app.add_exception_handler(kind, respond)
