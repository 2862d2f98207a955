"""What all users share: asking, telling Locust the times, and obeying Retry-After."""

import time
from random import Random

from locust import User, between

from loadtest.dialects import Json
from loadtest.streams import Answer, Client


class StreamingUser(User):
    abstract = True
    host = "http://127.0.0.1:8000"
    wait_time = between(0.5, 2)

    def on_start(self) -> None:
        self.client = Client(self.host)
        self.random = Random()

    def ask(self, request: Json, hang_up_after: int | None = None) -> Answer:
        answer = self.client.ask(request, hang_up_after)
        self._record("first token", answer.first_token_ms)
        self._record("per output token", answer.per_token_ms)
        self._record(_outcome(answer), answer.total_ms, answer)
        if answer.retry_after:
            time.sleep(answer.retry_after)
        return answer

    def _record(self, name: str, milliseconds: float | None, answer: Answer | None = None) -> None:
        if milliseconds is not None:
            self.environment.events.request.fire(
                request_type="SSE",
                name=name,
                response_time=milliseconds,
                response_length=len(answer.text) if answer else 0,
                exception=answer.error if answer else None,
                answer=answer,
            )


def _outcome(answer: Answer) -> str:
    if answer.retry_after is not None:
        return "refused"
    return "hung up" if answer.hung_up else "whole answer"
