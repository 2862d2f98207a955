"""The HTTP APIs that clients speak. Each turns a body into a job, and its deltas into a reply."""

from paradraft.gateway.dialects.base import Dialect
from paradraft.gateway.dialects.openai import OpenAi

DIALECTS: list[Dialect] = [OpenAi()]


def dialect_of(path: str) -> Dialect:
    """The first also speaks for the routes that belong to none."""
    return next((dialect for dialect in DIALECTS if path in dialect.routes), DIALECTS[0])
