"""What a dialect must say. Routing, failover, limits and metrics are the same for all."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

from paradraft.core.files import Json
from paradraft.gateway.api_errors import ApiError
from paradraft.text.completion import ChoiceDelta
from paradraft.text.job import Job
from paradraft.text.planning import JobPlan
from paradraft.text.schema import Schema
from paradraft.text.served_model import ServedModel


class Event(NamedTuple):
    """Of a stream."""

    data: Json | str
    name: str = ""


class Reply(Protocol):
    """Either `whole` is called, or the next three are, in their order."""

    def whole(self, deltas: Sequence[ChoiceDelta]) -> Json: ...

    def opening(self) -> list[Event]: ...

    def events(self, delta: ChoiceDelta) -> list[Event]: ...

    def closing(self, error: ApiError | None) -> list[Event]: ...


class Route(NamedTuple):
    body: type[Schema]  # for /openapi.json
    id_prefix: str


class Call(NamedTuple):
    job: Job
    make_reply: Callable[[JobPlan, str], Reply]  # with the request's id


class Dialect(Protocol):
    @property
    def routes(self) -> Mapping[str, Route]:
        """By path. Each takes a POST."""

    def read_key(self, headers: Mapping[str, str]) -> str: ...

    def parse(self, path: str, body: bytes, api_key: str, model: ServedModel) -> Call: ...

    def describe_error(self, error: ApiError) -> Json: ...
