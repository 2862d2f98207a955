"""docker-compose.yml as Compose reads it, with its services run as processes."""

import json
from pathlib import Path

import pytest

from deployment.chart import containers, render
from deployment.island import ROOT, USER, assert_serves_with_its_drafter, get, open_island
from support.processes import parse, wait_until

SECRETS = {
    "PARADRAFT_WORKER_TOKEN": "for-workers",
    "PARADRAFT_API_KEY": "for-clients",
    "PARADRAFT_ADMIN_KEY": "for-admins",
}
CPU = ("drafter", "verifier", "gateway")
PLAIN = {"COMPOSE_FILE": f"{ROOT}/docker-compose.yml"}
LEARNING = {"COMPOSE_FILE": f"{ROOT}/docker-compose.yml:{ROOT}/docker-compose.learn.yml"}


@pytest.fixture
def island(tmp_path):
    with open_island(tmp_path, CPU) as island:
        yield island


def config(*profiles):
    command = ["docker-compose", "--env-file=/dev/null"]
    return [*command, *(f"--profile={name}" for name in profiles), "config", "--format=json"]


def read_services(island, *profiles, files=PLAIN):
    return json.loads(island.output(config(*profiles), SECRETS | files))["services"]


def test_it_has_no_default_token(island):
    result = island.run(config(), PLAIN)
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


def test_learning_adds_a_volume_and_a_trainer_and_changes_no_command(island):
    plain, services = (read_services(island, "gpu", files=files) for files in (PLAIN, LEARNING))
    assert "learn" not in json.dumps(plain).replace(str(ROOT), "").lower()
    assert services.pop("volume-owner")["command"] == ["chown", f"{USER}:{USER}", "/learning"]
    assert services.keys() == {*plain, "trainer"}
    for service in services.values():
        mounts = {one["target"]: (one["type"], one["source"]) for one in service["volumes"]}
        assert mounts == {"/models": ("volume", "models"), "/learning": ("volume", "learning")}
        assert service["depends_on"]["volume-owner"]["condition"].endswith("successfully")
    for name, service in plain.items():
        assert services[name]["command"] == service["command"]
        for field in ("environment", "depends_on"):
            assert service.get(field, {}).items() <= services[name][field].items()
    for field in ("build", "cap_drop", "security_opt", "restart"):
        assert services["trainer"][field] == plain["verifier"][field]
    assert not parse(*services["trainer"]["command"], "--learn=learned").dedicated
    folders = {services[name]["environment"]["PARADRAFT_LEARN"] for name in ("verifier", "gpu")}
    assert len(folders) == 2  # they serve different models


def test_its_commands_serve_record_and_pass_their_health_checks(island, smollm):
    def has_recorded_for_its_trainer():
        found = json.loads(island.output(get("http://gateway:8000/learning", "for-clients")))
        return (
            found["learning"]["recorded"]["requests"] and found["learning"]["trainer"] != "absent"
        )

    services, processes, checks = read_services(island, files=LEARNING), [], []
    for name in ("trainer", *reversed(CPU)):
        service = services[name]
        variables = {
            name: value.replace("/learning/", f"{island.folder}/")
            for name, value in service["environment"].items()
            if value
        }
        processes.append(island.start_container(service["command"], variables))
        checks.append((service["healthcheck"]["test"][1:], variables))
    for check in checks:
        island.wait_for(*check)

    assert_serves_with_its_drafter(island, "http://gateway:8000", "for-clients")
    assert "verifier" in island.output(get("http://gateway:8000/admin/workers", "for-admins"))
    wait_until(has_recorded_for_its_trainer)

    for process, check in zip(processes, checks, strict=True):
        process.terminate()
        assert process.wait(60) == 0
        assert island.run(*check).returncode
