"""Logging to standard error, as text or as JSON. No line holds a key or a user's text."""

import json
import logging
import os
from contextvars import ContextVar
from datetime import UTC, datetime

from paradraft.core.errors import UserError

FORMAT_VARIABLE = "PARADRAFT_LOG_FORMAT"

request_id: ContextVar[str | None] = ContextVar("request_id", default=None)
requests = logging.getLogger("paradraft.requests")  # a line for each, in JSON logs only


def set_up(service: str) -> None:
    style, handler = os.environ.get(FORMAT_VARIABLE) or "text", logging.StreamHandler()
    if style not in ("text", "json"):
        raise UserError(f"{FORMAT_VARIABLE} must be text or json.")
    as_text = logging.Formatter(f"%(asctime)s {service} %(levelname)s %(message)s")
    handler.setFormatter(_AsJson(service) if style == "json" else as_text)
    logging.basicConfig(handlers=[handler], force=True)
    logging.getLogger("paradraft").setLevel(logging.INFO)
    requests.disabled = style != "json"


class _AsJson(logging.Formatter):
    def __init__(self, service: str) -> None:
        super().__init__()
        self._service = service

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname,
            "service": self._service,
            "pid": record.process,
            "request_id": request_id.get(),
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
            "exception": record.exc_info and self.formatException(record.exc_info),
        }
        return json.dumps({name: value for name, value in line.items() if value is not None})
