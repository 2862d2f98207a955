"""One streamed answer, as its client sees it."""

import os
import time
from dataclasses import dataclass, field

import requests

from loadtest.dialects import CHAT, READERS, Json
from paradraft.bench.events import read_events

TIMEOUT_SECONDS = 120  # of silence. A request may wait 60 s for a replica


@dataclass
class Answer:
    request: Json
    began: float
    ended: float = 0
    text: str = ""
    arrivals: list[float] = field(default_factory=list)  # of each piece of the text
    num_tokens: int = 0
    hung_up: bool = False
    error: str | None = None
    retry_after: float | None = None  # only if it was refused for overload

    @property
    def total_ms(self) -> float:
        return 1000 * (self.ended - self.began)

    @property
    def first_token_ms(self) -> float | None:
        return 1000 * (self.arrivals[0] - self.began) if self.arrivals else None

    @property
    def per_token_ms(self) -> float | None:
        """By the server's count of tokens, since one piece may hold several."""
        if not self.arrivals or self.num_tokens < 2:
            return None
        return 1000 * (self.ended - self.arrivals[0]) / (self.num_tokens - 1)


class Client:
    def __init__(self, url: str) -> None:
        self._url = url.rstrip("/").removesuffix("/v1")
        self._http = requests.Session()
        self._http.trust_env = False  # a proxy would be measured too
        if api_key := os.environ.get("PARADRAFT_API_KEY"):
            self._http.headers["authorization"] = f"Bearer {api_key}"

    def ask(self, request: Json, hang_up_after: int | None = None) -> Answer:
        """A request may name its `path`. `hang_up_after` counts pieces of text."""
        body = {**request, "stream": True}
        if (path := body.pop("path", CHAT)) == CHAT:
            body["stream_options"] = {"include_usage": True}
        answer = Answer(request, began=time.monotonic())
        try:
            with self._http.post(
                self._url + path, json=body, stream=True, timeout=TIMEOUT_SECONDS
            ) as response:
                if response.ok:
                    _read_stream(response, answer, hang_up_after)
                else:
                    _read_refusal(response, answer)
        except (requests.RequestException, ValueError) as error:
            answer.error = f"{type(error).__name__}: {error}"
        answer.ended = time.monotonic()
        return answer


def _read_stream(response: requests.Response, answer: Answer, hang_up_after: int | None) -> None:
    has_finished, read = False, READERS[answer.request.get("path", CHAT)]
    for event in read_events(response.iter_content(chunk_size=None)):
        if (news := read(event, answer.request)).error:
            answer.error = f"in mid-stream: {news.error}"
            return
        has_finished |= news.has_finished
        answer.num_tokens = news.num_tokens or answer.num_tokens
        if news.text:
            answer.text += news.text
            answer.arrivals.append(time.monotonic())
        if len(answer.arrivals) == hang_up_after and not has_finished:
            answer.hung_up = True
            return
    if not (has_finished and answer.num_tokens):
        answer.error = "the stream ended without its finish reason and usage"


def _read_refusal(response: requests.Response, answer: Answer) -> None:
    answer.error = f"status {response.status_code}: {response.text[:300]}"
    if "retry-after" in response.headers and response.json()["error"]["code"] == "overloaded":
        answer.retry_after = float(response.headers["retry-after"])
