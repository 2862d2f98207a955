"""The chart's containers as processes, with their arguments, variables and probes."""

import json
from urllib.parse import urlencode

from deployment.chart import AUTOSCALING, containers, of_kind, render, variables
from deployment.island import assert_serves_with_its_drafter, get, open_island
from support.processes import wait_until

SERVICES = ("paradraft", "paradraft-workers")
URL = "http://paradraft:8000"


def probe_commands(container):
    """Each once. The kubelet sends an HTTP probe to the pod's own address."""
    ports = {port["name"]: port["containerPort"] for port in container.get("ports", [])}
    commands = [
        get(f"http://paradraft:{ports[http['port']]}{http['path']}")
        if (http := probe.get("httpGet"))
        else probe["exec"]["command"]
        for name, probe in container.items()
        if name.endswith("Probe")
    ]
    return list(dict.fromkeys(map(tuple, commands)))


def start(island, objects, mounts=None):
    """By container, its process and its variables. `mounts` gives a volume's folder here."""
    started = {}
    for name, container in containers(objects).items():
        moved = {
            one["mountPath"]: (mounts or {}).get(one["name"]) for one in container["volumeMounts"]
        }
        given = {
            key: moved.get(value) or value for key, value in variables(container, objects).items()
        }
        started[name] = island.start_container(container["args"], given), given
    for name, container in containers(objects).items():
        for command in probe_commands(container):
            island.wait_for(command, started[name][1])
    return started


def assert_prometheus_answers_the_autoscaler(island, objects):
    (monitor,), (scaler,) = of_kind(objects, "ServiceMonitor"), of_kind(objects, "ScaledObject")
    labels = {"namespace": "llm", "service": "paradraft", "pod": "one"}  # as the operator sets them
    job = {
        "job_name": "paradraft",
        "scrape_interval": "1s",
        "metrics_path": monitor["spec"]["endpoints"][0]["path"],
        "static_configs": [{"targets": ["paradraft:8000"], "labels": labels}],
    }
    (island.folder / "prometheus.yml").write_text(json.dumps({"scrape_configs": [job]}))
    island.start(["prometheus", "--web.listen-address=127.0.0.1:9090"])
    for trigger in scaler["spec"]["triggers"]:
        address, query = trigger["metadata"]["serverAddress"], trigger["metadata"]["query"]
        command = get(f"{address}/api/v1/query?{urlencode({'query': query})}")
        wait_until(lambda command=command: '"value"' in island.run(command).stdout, 60)
        (sample,) = json.loads(island.output(command))["data"]["result"]
        assert sample["value"][1] == "0"


def test_the_default_layout_serves_and_outlives_its_drafter(tmp_path, smollm):
    objects = render(**AUTOSCALING)
    with open_island(tmp_path, SERVICES) as island:
        started = start(island, objects)
        assert_serves_with_its_drafter(island, URL, started["gateway"][1]["PARADRAFT_API_KEY"])
        assert_prometheus_answers_the_autoscaler(island, objects)

        started["drafter"][0].kill()
        started["drafter"][0].wait()
        for name, container in containers(objects).items():
            for command in probe_commands(container):
                has_failed = bool(island.run(command, started[name][1]).returncode)
                assert has_failed == (name == "drafter")


def test_the_one_container_layout_serves_over_tls(tmp_path, smollm):
    objects = render(layout="one-container", workerTlsSecret="certificate")
    with open_island(tmp_path, SERVICES) as island:
        certify = "openssl req -x509 -newkey rsa:2048 -nodes -keyout tls.key -out tls.crt"
        certify += " -subj /CN=paradraft-worker -addext subjectAltName=DNS:paradraft-worker"
        island.output(certify.split())
        (tmp_path / "ca.crt").symlink_to("tls.crt")
        started = start(island, objects, {"tls": str(tmp_path)})
        assert_serves_with_its_drafter(island, URL, started["gateway"][1]["PARADRAFT_API_KEY"])

        replica, given = started["verifier"]
        (probe,) = probe_commands(containers(objects)["verifier"])
        assert island.run(probe, given | {"PARADRAFT_WORKER_TLS": ""}).returncode
        replica.terminate()
        assert replica.wait(60) == 0
