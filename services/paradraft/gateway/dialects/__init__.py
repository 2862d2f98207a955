"""The HTTP APIs that clients speak. Each turns a body into a job, and its deltas into a reply."""

from paradraft.gateway.dialects.anthropic import Anthropic
from paradraft.gateway.dialects.base import Dialect
from paradraft.gateway.dialects.openai import OpenAi
from paradraft.gateway.dialects.responses import Responses

DIALECTS: list[Dialect] = [OpenAi(), Responses(), Anthropic()]


def dialect_of(path: str) -> Dialect:
    """The first also speaks for the routes that belong to none."""
    owners = (one for one in DIALECTS if path in one.routes or path in one.queries)
    return next(owners, DIALECTS[0])
