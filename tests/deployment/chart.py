"""Rendering the Helm chart, and finding things in the result."""

import base64
import json
import os
import subprocess

import yaml

from deployment.island import ROOT

CHART = ROOT / "deploy/helm/paradraft"
VALUES_FILES = sorted(path.name for path in CHART.glob("values*.yaml"))
AUTOSCALING = {
    "serviceMonitor": {"enabled": True, "labels": {"release": "prometheus"}},
    "autoscaling": {"enabled": True, "prometheusUrl": "http://127.0.0.1:9090"},
}
LEARNING = {"enabled": True}
SHARED_LEARNING = LEARNING | {"volume": {"accessMode": "ReadWriteMany", "storageClass": "shared"}}


def helm(*arguments, values=None):
    return subprocess.run(
        ["helm", *map(str, arguments), "--values=-"],
        input=json.dumps(values or {}),
        env={**os.environ, "KUBECONFIG": os.devnull},
        capture_output=True,
        text=True,
        check=False,
    )


def render(file="values.yaml", **values):
    result = helm(
        "template", "paradraft", CHART, "--namespace=llm", f"--values={CHART / file}", values=values
    )
    assert result.returncode == 0, result.stderr
    return list(filter(None, yaml.safe_load_all(result.stdout)))


def of_kind(objects, kind):
    return [item for item in objects if item["kind"] == kind]


def pods(objects):
    """The pods' templates, by component."""
    owners = [deployment["spec"] for deployment in of_kind(objects, "Deployment")]
    for cluster in of_kind(objects, "RayCluster"):
        owners += [cluster["spec"]["headGroupSpec"], *cluster["spec"]["workerGroupSpecs"]]
    templates = [owner["template"] for owner in owners]
    return {pod["metadata"]["labels"]["app.kubernetes.io/component"]: pod for pod in templates}


def containers(objects):
    return {
        container["name"]: container
        for pod in pods(objects).values()
        for container in pod["spec"].get("initContainers", []) + pod["spec"]["containers"]
    }


def variables(container, objects):
    secrets = {item["metadata"]["name"]: item["data"] for item in of_kind(objects, "Secret")}

    def value(variable):
        if "value" in variable:
            return variable["value"]
        source = variable["valueFrom"]["secretKeyRef"]
        return base64.b64decode(secrets[source["name"]][source["key"]]).decode()

    return {variable["name"]: value(variable) for variable in container["env"]}
