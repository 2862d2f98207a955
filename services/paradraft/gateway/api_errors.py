"""Errors in OpenAI's shape."""

from typing import Any, Literal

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


def turned_away(code: Literal["overloaded", "draining", "unavailable"], message: str) -> ApiError:
    error = ApiError(503, message, code=code)
    error.headers["retry-after"] = str(RETRY_SECONDS)
    return error


def lasting_failure(code: Literal["kills_verifiers", "nan_logits"], message: str) -> ApiError:
    error = ApiError(500, message, code=code)
    error.headers["x-should-retry"] = "false"
    return error
