"""What a dialect must say. Routing, failover, limits and metrics are the same for all."""

import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

from paradraft.core.files import Json
from paradraft.gateway.api_errors import ApiError
from paradraft.text.completion import ChoiceDelta
from paradraft.text.job import Job
from paradraft.text.planning import JobPlan, Limits
from paradraft.text.schema import Schema
from paradraft.text.served_model import ServedModel


class Event(NamedTuple):
    """Of a stream."""

    data: Json | str
    name: str = ""


COMMENT = Event("")  # which a client never sees


class Reply(Protocol):
    """Either `whole` is called, or a stream has its `opening`, the others, and its `closing`."""

    def whole(self, deltas: Sequence[ChoiceDelta]) -> Json: ...

    def opening(self) -> list[Event]: ...

    def events(self, delta: ChoiceDelta) -> list[Event]: ...

    def heartbeat(self) -> Event:
        """For a stream that has been silent, so that nobody gives up on it."""

    def closing(self, error: ApiError | None) -> list[Event]: ...


class Route(NamedTuple):
    body: type[Schema]  # for /openapi.json
    id_prefix: str


class Query(NamedTuple):
    """A route that generates nothing."""

    bodies: Sequence[type[Schema]]
    answer: Callable[[bytes, ServedModel, Limits], Json]


class Call(NamedTuple):
    job: Job
    make_reply: Callable[[JobPlan, str], Reply]  # with the request's id


class Dialect(Protocol):
    @property
    def routes(self) -> Mapping[str, Route]:
        """By path. Each takes a POST."""

    @property
    def queries(self) -> Mapping[str, Query]: ...

    def read_key(self, headers: Mapping[str, str]) -> str: ...

    def parse(self, path: str, body: bytes, api_key: str, model: ServedModel) -> Call: ...

    def describe_error(self, error: ApiError) -> Json: ...


def read_usual_key(headers: Mapping[str, str]) -> str:
    """OpenAI's clients send a bearer token, and Anthropic's a header of their own."""
    scheme, _, key = headers.get("authorization", "").partition(" ")
    return key if scheme.lower() == "bearer" else headers.get("x-api-key", "")


def make_id(kind: str) -> str:
    return f"{kind}_{secrets.token_hex(12)}"
