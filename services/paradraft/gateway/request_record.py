"""A completion's id, and its line in the log. That has only figures: errors may quote text."""

import time
import uuid
from contextlib import aclosing

from paradraft.core import logs
from paradraft.core.errors import UserError
from paradraft.gateway.api_errors import ApiError, as_api_error
from paradraft.gateway.dialects import dialect_of
from paradraft.gateway.metrics import Metrics
from paradraft.text.running import Deltas

CLIENT_LEFT = 499


class RequestRecord:
    def __init__(self, path: str, metrics: Metrics) -> None:
        self.id = dialect_of(path).routes[path].id_prefix + uuid.uuid4().hex
        self.arrival = time.monotonic()
        self._path, self._metrics = path, metrics
        self._num_tokens = 0
        logs.request_id.set(self.id)

    def refuse(self, cause: ApiError | UserError) -> ApiError:
        error = as_api_error(cause)
        error.headers["x-request-id"] = self.id
        self._metrics.count_failure(error.code)
        self._log(error.status, error.code)
        return error

    async def follow(self, pieces: Deltas) -> Deltas:
        status: int | None = CLIENT_LEFT
        try:
            async with aclosing(pieces):
                async for piece in pieces:
                    self._num_tokens += len(piece.tokens)
                    yield piece
            status = 200
        except (ApiError, UserError) as error:
            status = None
            raise self.refuse(error) from None
        except Exception:
            status = 500
            raise
        finally:
            if status:
                self._log(status)

    def _log(self, status: int, code: str | None = None) -> None:
        fields: dict[str, object] = {
            "path": self._path,
            "status": status,
            "code": code,
            "tokens": self._num_tokens,
        }
        fields |= {"request_id": self.id, "seconds": round(time.monotonic() - self.arrival, 3)}
        logs.requests.info("A request ended.", extra={"fields": fields})
