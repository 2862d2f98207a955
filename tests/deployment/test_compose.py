"""docker-compose.yml as Compose reads it, with its services run as processes."""

import json
from pathlib import Path

import pytest

from deployment.chart import containers, render
from deployment.island import ROOT, assert_serves_with_its_drafter, get, open_island
from support.processes import parse

SECRETS = {
    "PARADRAFT_WORKER_TOKEN": "for-workers",
    "PARADRAFT_API_KEY": "for-clients",
    "PARADRAFT_ADMIN_KEY": "for-admins",
}
CPU = ("drafter", "verifier", "gateway")


@pytest.fixture
def island(tmp_path):
    with open_island(tmp_path, CPU) as island:
        yield island


def config(*profiles):
    command = ["docker-compose", f"--file={ROOT}/docker-compose.yml", "--env-file=/dev/null"]
    return [*command, *(f"--profile={name}" for name in profiles), "config", "--format=json"]


def read_services(island, *profiles):
    return json.loads(island.output(config(*profiles), SECRETS))["services"]


def test_it_has_no_default_token(island):
    result = island.run(config())
    assert result.returncode
    assert "PARADRAFT_WORKER_TOKEN is missing" in result.stderr


def test_profiles_publish_on_loopback_and_mount_files_that_exist(island):
    assert read_services(island).keys() == set(CPU)
    services = read_services(island, "gpu", "monitoring")
    assert services.keys() == {*CPU, "gpu", "prometheus", "grafana"}
    ports = [port for service in services.values() for port in service.get("ports", [])]
    assert {port["host_ip"] for port in ports} == {"127.0.0.1"}
    volumes = [volume for service in services.values() for volume in service["volumes"]]
    assert {Path(one["source"]).exists() for one in volumes if one["type"] == "bind"} == {True}


def test_the_gpu_service_is_the_charts_reference_deployment(island):
    ours = parse(*read_services(island, "gpu")["gpu"]["command"])
    gateway = containers(render("values-2xa100-ray.yaml"))["gateway"]
    charts = parse(*gateway["args"])
    for name in ("model", "drafter", "engine", "transport", "drafter_device", "max_model_len"):
        assert getattr(ours, name) == getattr(charts, name)


def test_prometheus_may_use_the_gateways_name_without_any_key(island):
    services = read_services(island, "gpu")
    for name in ("gateway", "gpu"):
        assert parse(*services[name]["command"]).allowed_hosts == ("gateway",)


def test_its_commands_serve_and_pass_their_health_checks(island, smollm):
    services, processes, checks = read_services(island), [], []
    for name in reversed(CPU):
        service = services[name]
        variables = {name: value for name, value in service["environment"].items() if value}
        processes.append(island.start_container(service["command"], variables))
        checks.append((service["healthcheck"]["test"][1:], variables))
    for check in checks:
        island.wait_for(*check)

    assert_serves_with_its_drafter(island, "http://gateway:8000", "for-clients")
    assert "verifier" in island.output(get("http://gateway:8000/admin/workers", "for-admins"))

    for process, check in zip(processes, checks, strict=True):
        process.terminate()
        assert process.wait(60) == 0
        assert island.run(*check).returncode
