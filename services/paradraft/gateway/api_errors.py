"""Errors with an HTTP status. A dialect gives them their shape."""

from typing import Literal

from paradraft.core.errors import UserError

RETRY_SECONDS = 1


class ApiError(Exception):
    """Clients retry a 5xx, so bad input must never be one."""

    def __init__(
        self, status: int, message: str, *, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code
        self.headers: dict[str, str] = {}


def as_api_error(error: ApiError | UserError) -> ApiError:
    if isinstance(error, ApiError):
        return error
    status = 404 if error.code == "model_not_found" else 400
    return ApiError(status, str(error), param=error.param, code=error.code)


def turned_away(code: Literal["overloaded", "draining", "unavailable"], message: str) -> ApiError:
    error = ApiError(503, message, code=code)
    error.headers["retry-after"] = str(RETRY_SECONDS)
    return error


def lasting_failure(code: Literal["kills_verifiers", "nan_logits"], message: str) -> ApiError:
    error = ApiError(500, message, code=code)
    error.headers["x-should-retry"] = "false"
    return error
