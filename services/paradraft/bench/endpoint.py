"""Timing one streamed request to an OpenAI endpoint."""

import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import httpx

from paradraft.bench.counters import Counters, parse_counters
from paradraft.bench.events import read_events
from paradraft.core.errors import UserError
from paradraft.text.prompt_files import Chat

TIMEOUT = httpx.Timeout(600, connect=5)
NO_KEEP_ALIVE = httpx.Limits(max_keepalive_connections=0)  # llama.cpp hangs up after a stream

_WARM_UP = Chat([{"role": "user", "content": "Count from one to ten."}])


class Run(NamedTuple):
    text: str
    num_tokens: int
    first_token_seconds: float
    total_seconds: float
    counters: Counters
    floor_seconds: float | None = None  # measured straight after it


@dataclass(frozen=True)
class Contender:
    """An endpoint, asked in one way."""

    name: str
    client: httpx.Client
    model: str
    speculation: bool | None  # None for another maker's server, which is asked as it stands
    is_bit_exact: bool = False
    engine: str = "native"
    is_seeded: bool = True
    cache_salt: str | None = None  # by default a new one for each request

    @property
    def is_local(self) -> bool:
        return self.client.base_url.host in ("127.0.0.1", "::1", "localhost")

    def sharing_prefixes(self) -> "Contender":
        """Its requests then reuse one another's system prompt, as another maker's server does."""
        return replace(self, cache_salt=secrets.token_hex(8))

    def warm_up(self, settings: dict[str, Any]) -> None:
        self.stream(_WARM_UP, {**settings, "max_tokens": 16})

    def try_prompt(self, chat: Chat, settings: dict[str, Any]) -> None:
        """Hangs up once it is accepted. The text is marked, or a peer would have it cached."""
        marked = [{**one, "content": f"~{one['content'][1:]}"} for one in chat.messages]
        body = self._body(chat, settings) | {"messages": marked}
        with (
            explaining_failure(self.name),
            self.client.stream("POST", "v1/chat/completions", json=body) as response,
        ):
            check_status(response)

    def run(self, chat: Chat, settings: dict[str, Any]) -> Run:
        """With its counters, which are right only while the server has no other request."""
        before = self.read_counters()
        run = self.stream(chat, settings)
        return run._replace(counters=self.read_counters().since(before))

    def stream(self, chat: Chat, settings: dict[str, Any]) -> Run:
        with explaining_failure(self.name):
            return self._stream(self._body(chat, settings))

    def _body(self, chat: Chat, settings: dict[str, Any]) -> dict[str, Any]:
        body = {"model": self.model, **chat.fields, **settings}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        if self.speculation is not None:
            # The salt keeps a prompt's second run from profiting by its first.
            salt = self.cache_salt or secrets.token_hex(8)
            body |= {"speculation": self.speculation, "cache_salt": salt}
        if not self.is_seeded:
            body.pop("seed", None)
        return body

    def _stream(self, body: dict[str, Any]) -> Run:
        text, num_tokens, first_token, has_tokens = "", None, None, False
        began = time.perf_counter()
        with self.client.stream("POST", "v1/chat/completions", json=body) as response:
            check_status(response)
            for event in read_events(response.iter_bytes()):
                if "error" in event:
                    raise UserError(f"{self.name} failed in mid-stream: {event['error']}")
                for choice in event.get("choices") or ():
                    text += _text_of(choice["delta"])
                    has_tokens |= bool(choice.get("token_ids"))  # whose text may be held back
                if (text or has_tokens) and first_token is None:
                    first_token = time.perf_counter() - began
                if event.get("usage"):
                    num_tokens = event["usage"]["completion_tokens"]
        total = time.perf_counter() - began
        if num_tokens is None:
            raise UserError(f"{self.name} sent no usage, so its tokens cannot be counted.")
        return Run(text, num_tokens, first_token or total, total, Counters())

    def read_counters(self) -> Counters:
        with explaining_failure(self.name):
            return parse_counters(self.client.get("metrics").text)


def _text_of(delta: dict[str, Any]) -> str:
    functions = [call.get("function") or {} for call in delta.get("tool_calls") or ()]
    calls = ((one.get("name") or "") + (one.get("arguments") or "") for one in functions)
    reasoning = delta.get("reasoning_content") or delta.get("reasoning") or ""
    return reasoning + (delta.get("content") or "") + "".join(calls)


def find_contenders(url: str, model: str | None, api_key: str | None) -> list[Contender]:
    """Plain and speculative decoding for Paradraft, and the one way for any other server."""
    url = url.rstrip("/").removesuffix("/v1")
    headers = {"authorization": f"Bearer {api_key}"} if api_key else {}
    with explaining_failure(url):
        client = httpx.Client(base_url=url, headers=headers, timeout=TIMEOUT, limits=NO_KEEP_ALIVE)
        listed = check_status(client.get("v1/models")).json()["data"][0]
        model = model or listed["id"]
    name = url.partition("://")[2]
    if listed.get("owned_by") != "paradraft":
        return [Contender(name, client, model, None)]
    kind = bool(listed.get("bit_exact")), listed.get("engine", "native")
    return [
        Contender(f"{name} plain", client, model, False, *kind),
        Contender(f"{name} speculative", client, model, True, *kind),
    ]


def check_status(response: httpx.Response) -> httpx.Response:
    if not response.is_success:
        response.read()
        raise UserError(f"{response.url} answered {response.status_code}: {response.text[:500]}")
    return response


@contextmanager
def explaining_failure(name: str) -> Iterator[None]:
    try:
        yield
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise UserError(f"Cannot reach {name}: {error}. Is a server running there?") from error
    except (ValueError, LookupError, TypeError) as error:
        raise UserError(f"{name} does not answer as an OpenAI endpoint: {error!r}") from error
