"""The chart against a real Kubernetes API server. There is no node, so no pod starts."""

import json
import secrets

import pytest
import yaml

from deployment.chart import (
    AUTOSCALING,
    CHART,
    LEARNING,
    SHARED_LEARNING,
    VALUES_FILES,
    pods,
    render,
)
from deployment.island import open_island

CUSTOM_KINDS = {"RayCluster", "ScaledObject", "ServiceMonitor"}
EVERYTHING = {
    "gateway": {"replicas": 2, "nodeSelector": {"pool": "web"}},
    "image": {"pullSecrets": [{"name": "registry"}]},
    "env": [{"name": "HF_TOKEN", "valueFrom": {"secretKeyRef": {"name": "hub", "key": "token"}}}],
    "existingSecret": "keys",
    "workerTlsSecret": "certificate",
    "modelCacheClaim": "models",
    "service": {"type": "LoadBalancer", "port": 80},
    "networkPolicy": {"clients": [{"namespaceSelector": {}}], "egress": []},
    "learning": SHARED_LEARNING,
    **AUTOSCALING,
}
CHECK = ["kubectl", "create", "--dry-run=server", "--validate=strict", "--warnings-as-errors"]
CHECK += ["--namespace=llm", "--filename=-"]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder, token = tmp_path_factory.mktemp("cluster"), secrets.token_hex()
    (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    with open_island(folder) as island:
        island.output(["openssl", "genrsa", "-out", "accounts.key"])
        island.start(["etcd", "--logger=zap", "--log-level=error"])
        island.start(
            [
                "kube-apiserver",
                "--etcd-servers=http://127.0.0.1:2379",
                "--bind-address=127.0.0.1",
                "--advertise-address=127.0.0.1",
                "--endpoint-reconciler-type=none",
                "--cert-dir=.",
                "--token-auth-file=tokens.csv",
                "--service-account-issuer=https://localhost",
                "--service-account-key-file=accounts.key",
                "--service-account-signing-key-file=accounts.key",
            ]
        )
        for arguments in [
            "set-cluster here --server=https://127.0.0.1:6443",
            f"set clusters.here.certificate-authority {folder}/apiserver.crt",
            f"set-credentials admin --token={token}",
            "set-context here --cluster=here --user=admin",
            "use-context here",
        ]:
            island.output(["kubectl", "config", *arguments.split()])
        island.wait_for(["kubectl", "get", "--raw=/readyz"])
        for arguments in [
            "create namespace llm",
            "label namespace llm pod-security.kubernetes.io/enforce=restricted",
            "create serviceaccount default --namespace=llm",
        ]:
            island.output(["kubectl", *arguments.split()])
        yield island


def as_manifest(objects):
    """With each template as a pod too, which checks those inside a RayCluster."""
    items = [item for item in objects if item["kind"] not in CUSTOM_KINDS]
    for name, pod in pods(objects).items():
        metadata = {**pod["metadata"], "name": name}
        items.append({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": pod["spec"]})
    return yaml.safe_dump_all(items)


@pytest.mark.parametrize(
    ("file", "values"),
    [
        *((file, values) for file in VALUES_FILES for values in ({}, {"learning": LEARNING})),
        ("values.yaml", EVERYTHING),
    ],
)
def test_it_is_accepted_in_a_restricted_namespace(cluster, file, values):
    created = cluster.output(CHECK, input=as_manifest(render(file, **values)))
    assert "pod/gateway created" in created
    assert "pod/workers created" in created


def test_the_server_refuses_an_unknown_field_in_a_ray_pod(cluster):
    objects = render("values-2xa100-ray.yaml", workers={"tolerations": [{"kee": "gpu"}]})
    assert 'unknown field "spec.tolerations[0].kee"' in (
        cluster.run(CHECK, input=as_manifest(objects)).stderr
    )


def test_an_upgrade_keeps_the_secrets(cluster):
    def upgrade(replicas):
        command = ["helm", "upgrade", "--install", "chat", CHART, "--namespace=llm"]
        cluster.output([*command, f"--set=workers.replicas={replicas}"])
        command = ["kubectl", "get", "--namespace=llm", "--output=json"]
        names = ["secret/chat-paradraft", "deployment/chat-paradraft-workers"]
        secret, workers = json.loads(cluster.output([*command, *names]))["items"]
        assert workers["spec"]["replicas"] == replicas
        return secret["data"]

    assert upgrade(replicas=1) == upgrade(replicas=2)


def test_the_learning_volume_outlasts_the_release_and_is_taken_up_again(cluster):
    def identify_claim_after(*arguments):
        cluster.output(["helm", *arguments, "--namespace=llm"])
        command = ["kubectl", "get", "--namespace=llm", "--output=json"]
        claim = json.loads(cluster.output([*command, "pvc/tutor-paradraft-learning"]))["metadata"]
        assert "deletionTimestamp" not in claim
        return claim["uid"]

    install = ("upgrade", "--install", "tutor", CHART)
    on, off = (*install, "--set=learning.enabled=true"), (*install, "--set=learning.enabled=false")
    steps = [on, off, on, ("uninstall", "tutor"), on]
    assert len({identify_claim_after(*step) for step in steps}) == 1
