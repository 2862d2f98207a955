"""The alert rules and the dashboard, in promtool and in a Prometheus that scrapes a real server."""

import json
import math
import re
import socket
import subprocess
from contextlib import suppress
from pathlib import Path

import httpx
import psutil
import pytest
import yaml

from support.processes import TEXT, serving, wait_until

ROOT = Path(__file__).parents[2]
FOLDER = ROOT / "deploy/monitoring"
GROUPS = yaml.safe_load((FOLDER / "alerts.yml").read_text())["groups"]
RULES = {rule["alert"]: rule["expr"] for group in GROUPS for rule in group["rules"]}
DASHBOARD = json.loads((FOLDER / "grafana/dashboards/paradraft.json").read_text())
QUERIES = [target["expr"] for panel in DASHBOARD["panels"] for target in panel.get("targets", ())]
ADMIN = {"authorization": "Bearer admin"}


class Prometheus:
    def __init__(self, address):
        self.http = httpx.Client(base_url=f"http://{address}/api/v1", timeout=60)

    def query(self, expression):
        response = self.http.get("/query", params={"query": expression})
        assert response.status_code == 200, response.text
        return response.json()["data"]["result"]

    def has_data(self, expression):
        return any(math.isfinite(float(one["value"][1])) for one in self.query(expression))

    def has_scraped(self):
        with suppress(httpx.TransportError, AssertionError):  # while it starts
            return self.has_data("up == 1")

    def firing(self):
        alerts = self.http.get("/alerts").json()["data"]["alerts"]
        return {one["annotations"]["summary"] for one in alerts if one["state"] == "firing"}


@pytest.fixture(scope="module")
def server(tiny_model, tiny_drafter, tmp_path_factory):
    flags = ("--no-ray", "--admin-key", "admin", "--draft-timeout-ms", 5000, "--threads", 1)
    flags += ("--learn", tmp_path_factory.mktemp("learned"))
    with serving(tiny_model, "--drafter", tiny_drafter, *flags) as running:
        yield running


@pytest.fixture(scope="module")
def prometheus(server, tmp_path_factory):
    """With the shipped files, but for the addresses and a quicker pace."""
    folder = tmp_path_factory.mktemp("prometheus")
    config = (FOLDER / "prometheus.yml").read_text().replace("15s", "1s")
    config = config.replace("gateway:8000", server.process.address)
    (folder / "prometheus.yml").write_text(config.replace("/etc/prometheus", str(FOLDER)))
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    command = [
        "prometheus",
        f"--config.file={folder}/prometheus.yml",
        f"--storage.tsdb.path={folder}/data",
        f"--web.listen-address={address}",
    ]
    with subprocess.Popen(command) as process:
        try:
            client = Prometheus(address)
            wait_until(client.has_scraped, 90)
            yield client
        finally:
            process.kill()


def generate(server):
    """The bias makes the text repeat, so that drafts are accepted."""
    server.post(TEXT, prompt="ab" * 40, max_tokens=40, temperature=0, logit_bias={"9": 100})
    server.post(TEXT, prompt="Hello", max_tokens=100, ignore_eos=True)


@pytest.mark.parametrize(
    "arguments",
    [
        "check config --syntax-only prometheus.yml",
        "check rules alerts.yml",
        "test rules alerts.test.yml",
    ],
)
def test_promtool_passes(arguments):
    subprocess.run(["promtool", *arguments.split()], cwd=FOLDER, check=True)


def test_every_alert_has_a_rule_test_and_a_row_in_the_runbook():
    tested = re.findall(r'alertname="(\w+)"', (FOLDER / "alerts.test.yml").read_text())
    rows = re.findall(
        r"^\| `(Paradraft\w+)`", (ROOT / "docs/guides/operating.md").read_text(), re.M
    )
    assert set(tested) == set(RULES)
    assert rows == list(RULES)


def test_every_series_in_a_rule_exists_before_its_first_event(server, prometheus):
    """Prometheus sees no increase in a counter that first appears at 1."""
    generate(server)
    selectors = set(re.findall(r"(?:paradraft|vllm):\w+(?:{.*?})?", " ".join(RULES.values())))
    assert len(selectors) >= len(RULES)
    with suppress(AssertionError):  # the next line says which are missing
        wait_until(lambda: all(map(prometheus.has_data, selectors)))
    assert [one for one in selectors if not prometheus.has_data(one)] == []


def test_a_killed_drafter_fires_an_alert_and_every_panel_has_data(server, prometheus):
    variables = {"$gateway": server.process.address, "$__rate_interval": "5m"}
    empty = {re.sub(r"\$\w+", lambda name: variables[name[0]], query) for query in QUERIES}

    def generate_until_only(*allowed):
        def has_filled_them():
            generate(server)
            empty.difference_update([query for query in empty if prometheus.has_data(query)])
            return all(any(word in query for word in allowed) for query in empty)

        with suppress(AssertionError):
            wait_until(has_filled_them, 60)
        assert has_filled_them(), empty

    generate_until_only("ALERTS")
    assert prometheus.firing() == set()

    workers = server.http.get("/admin/workers", headers=ADMIN).json()
    (drafter,) = [worker["pid"] for worker in workers if worker["role"] == "drafter"]
    psutil.Process(drafter).kill()
    wait_until(prometheus.firing, 90)
    assert prometheus.firing() == {"A drafter was restarted."}
    generate_until_only()

    groups = prometheus.http.get("/rules").json()["data"]["groups"]
    health = {rule["name"]: rule["health"] for group in groups for rule in group["rules"]}
    assert health == dict.fromkeys(RULES, "ok")
