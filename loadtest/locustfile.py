"""A user who streams chat completions. Run it with `locust -f loadtest/locustfile.py`."""

import json
import os
import random
import time
from collections.abc import Iterable

from locust import HttpUser, between, task

QUESTIONS = [
    "A crate holds {n} apples. How many apples are in 7 crates? Explain each step.",
    "Write a Python function that returns the first {n} square numbers.",
    "Suggest how to spend a free afternoon in a new city with {n} dollars.",
]


class ChatUser(HttpUser):
    host = "http://127.0.0.1:8000"
    wait_time = between(0.5, 2)

    def on_start(self) -> None:
        if api_key := os.environ.get("PARADRAFT_API_KEY"):
            self.client.headers["authorization"] = f"Bearer {api_key}"
        self.model = self.client.get("/v1/models").json()["data"][0]["id"]

    @task
    def chat(self) -> None:
        question = random.choice(QUESTIONS).format(n=random.randint(10, 99))
        body = {
            "model": self.model,
            "messages": [{"role": "user", "content": question}],
            "max_tokens": 128,
            "temperature": 0.7,
            "stream": True,
        }
        began = time.perf_counter()
        # The headers come with the first token, so Locust's own timing is the time to that.
        reply = self.client.post("/v1/chat/completions", json=body, stream=True, name="first token")
        is_complete = reply.ok and _finishes(reply.iter_lines())
        self.environment.events.request.fire(
            request_type="SSE",
            name="whole answer",
            response_time=1000 * (time.perf_counter() - began),
            response_length=0,
            exception=None if is_complete else RuntimeError("the stream did not finish"),
        )


def _finishes(lines: Iterable[bytes]) -> bool:
    events = [json.loads(line[6:]) for line in lines if line.startswith(b"data: {")]
    return any(choice["finish_reason"] for event in events for choice in event.get("choices", ()))
