"""The real command line, in real processes."""

import json
import re
import subprocess
import sys
import time
from contextlib import contextmanager

import httpx
import openai
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from paradraft.cli import main

PARADRAFT = [sys.executable, "-m", "paradraft"]
ADMIN_KEY = "admins-secret"
CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"


def run_cli(*arguments, **options):
    command = [*PARADRAFT, *map(str, arguments)]
    return subprocess.run(
        command, capture_output=True, text=True, timeout=240, check=False, **options
    )


def parse(*arguments):
    return main.parse([*map(str, arguments)])[1]


def run_here(*arguments):
    """In this process, which saves importing torch again."""
    command, settings = main.parse([*map(str, arguments)])
    command.run(settings)


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@contextmanager
def running(*arguments, program=PARADRAFT, **options):
    """The process, with the first line that it printed as `banner` and its `address`."""
    command = [*program, *map(str, arguments)]
    with psutil.Popen(command, stdout=subprocess.PIPE, text=True, **options) as process:
        try:
            process.banner = process.stdout.readline()
            assert process.banner, "it ended without listening"
            process.address = re.search(r"127\.0\.0\.1:\d+", process.banner)[0]
            yield process
        finally:
            if process.poll() is None:
                process.kill()


@contextmanager
def serving(*arguments, ray=False, **options):
    """Ray takes some seconds more to start, so most tests do without."""
    placement = [] if ray else ["--no-ray"]
    with running("serve", "--port", 0, *placement, *arguments, **options) as process:
        yield Server(process)


def ask(question):
    return [{"role": "user", "content": question}]


def num_accepted(reply):
    return reply["metrics"]["speculative_decoding"]["num_accepted_draft_tokens"]


def without_ids(choices):
    return re.sub(r"call_[0-9a-f]{24}", "", json.dumps(choices))


class Server:
    def __init__(self, process):
        self.process = process
        self.url = f"http://{process.address}"
        self.http = httpx.Client(base_url=self.url, timeout=120)
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key="key", max_retries=0)

    @property
    def model(self):
        return self.client.models.list().data[0].id

    def chat(self, question, *, speculation=True, extra=None, **settings):
        return self.client.chat.completions.create(
            model=self.model,
            messages=[{"role": "user", "content": question}],
            extra_body={"speculation": speculation, **(extra or {})},
            **{"temperature": 0, "max_tokens": 48, **settings},
        )

    def answer(self, question, **settings):
        return self.chat(question, **settings).choices[0].message.content

    def both_ways(self, path, **body):
        """The reply with drafts accepted, which must equal the one without speculation."""
        body = {"temperature": 0, "max_tokens": 40, "return_metrics": True, **body}
        plain, fast = (self.post(path, **body, speculation=on) for on in (False, True))
        assert without_ids(fast["choices"]) == without_ids(plain["choices"])
        assert fast["usage"]["completion_tokens"] == plain["usage"]["completion_tokens"]
        assert num_accepted(fast) > num_accepted(plain) == 0
        return fast

    def post(self, path, **body):
        response = self.http.post(path, json=body)
        assert response.status_code == 200, response.text
        return json.loads(response.text, parse_constant=pytest.fail)

    def chunks(self, path, **body):
        response = self.http.post(path, json={"temperature": 0, **body, "stream": True})
        *events, done = response.text.removesuffix("\n\n").split("\n\n")
        assert done == "data: [DONE]", response.text
        return [json.loads(event[6:], parse_constant=pytest.fail) for event in events]

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        values = [
            sample.value
            for family in families
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        ]
        assert values, f"no metric {name}"
        return sum(values)

    def accepted(self, source="model"):
        return self.metric("paradraft:accepted_tokens_total", source=source)

    def admin(self, path, **body):
        """With a body it is a POST."""
        headers, method = {"authorization": f"Bearer {ADMIN_KEY}"}, "POST" if body else "GET"
        return self.http.request(method, f"/admin/{path}", json=body or None, headers=headers)

    def ready_workers(self, role):
        listed = self.admin("workers").json()
        return [
            psutil.Process(w["pid"]) for w in listed if (w["role"], w["state"]) == (role, "ready")
        ]

    def worker(self, role):
        (found,) = [child for child in self.process.children() if role in child.cmdline()]
        return found
