"""What a server says of itself, through its admin routes and metrics."""

import time
from collections.abc import Callable
from typing import NamedTuple

import requests
from prometheus_client.parser import text_string_to_metric_families

from loadtest.dialects import Json
from loadtest.server import Server
from loadtest.streams import TIMEOUT_SECONDS

POLL_SECONDS = 0.25
PATIENCE_SECONDS = 120  # for anything that must wait for a worker to restart


class Worker(NamedTuple):
    role: str
    replica: int
    pid: int | None
    state: str


class Admin:
    def __init__(self, server: Server) -> None:
        self._url = server.url
        self._http = requests.Session()
        self._http.trust_env = False
        # A connection that idles between faults could expire just as it is used again.
        self._http.headers.update(authorization=f"Bearer {server.admin_key}", connection="close")

    def workers(self) -> list[Worker]:
        rows = self._get("/admin/workers").json()
        return [Worker(row["role"], int(row["replica"]), row["pid"], row["state"]) for row in rows]

    def drafter(self) -> Json:
        return self._get("/admin/drafter").json()

    def swap(self, source: str) -> requests.Response:
        url = f"{self._url}/admin/drafter"
        return self._http.post(url, json={"source": source}, timeout=TIMEOUT_SECONDS)

    def metric(self, name: str, **labels: str) -> dict[int, float]:
        """By replica."""
        lines = [line for line in self._get("/metrics").text.split("\n") if line.startswith(name)]
        values: dict[int, float] = {}
        for family in text_string_to_metric_families("\n".join(lines)):
            for sample in family.samples:
                if sample.name == name and labels.items() <= sample.labels.items():
                    replica = int(sample.labels["engine"])
                    values[replica] = values.get(replica, 0) + sample.value
        return values

    def _get(self, path: str) -> requests.Response:
        response = self._http.get(self._url + path, timeout=TIMEOUT_SECONDS)
        response.raise_for_status()
        return response


def comes_true(condition: Callable[[], object], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(POLL_SECONDS)
    return True
