"""What the chart renders with `learning.enabled`, and what it refuses."""

import pytest

from deployment.chart import (
    AUTOSCALING,
    CHART,
    LEARNING,
    SHARED_LEARNING,
    VALUES_FILES,
    containers,
    helm,
    of_kind,
    pods,
    render,
    variables,
)
from support.processes import parse

ONE_GPU = {"limits": {"nvidia.com/gpu": 1}}


def with_trainer(**trainer):
    return {"learning": LEARNING | {"trainer": trainer}}


def selects(selector, pod):
    return selector["matchLabels"].items() <= pod["metadata"]["labels"].items()


@pytest.mark.parametrize("values", [{}, {"learning": None}])  # as after --reuse-values
def test_it_is_off_by_default(values):
    assert "learn" not in str(render(existingSecret="keys", **values))


@pytest.mark.parametrize(
    ("values", "reason"),
    [
        ({"drafter": "self", "layout": "kuberay"}, "is a language model"),
        ({"model": "Qwen/Qwen3-0.6B"}, "from the drafter lookup in the sidecar layout"),
        ({"drafter": "none", "layout": "one-container"}, "no drafter worker"),
        ({"workers": {"args": ["--drafter-in-process"]}}, "swaps drafters"),
        ({"gateway": {"args": ["--learn=/models/mine"]}}, "Remove --learn=/models/mine"),
        ({"workers": {"replicas": 2}}, "ReadWriteMany"),
        ({"gateway": {"replicas": 2}}, "ReadWriteMany"),
        (AUTOSCALING, "ReadWriteMany"),
        ({"gateway": {"nodeSelector": {"pool": "web"}}}, "asks for pool=web"),
        (with_trainer(device="cuda:0"), "trainer.resources.limits gives the trainer's pod 0"),
        (with_trainer(resources=ONE_GPU), "would lie idle"),
        (
            {"layout": "kuberay", "workers": {"resources": ONE_GPU}}
            | with_trainer(device="cuda:1"),
            "workers.resources.limits gives the trainer's pod 1",
        ),
        ({"layout": "kuberay"} | with_trainer(args=["--threads=1"]), "runs in a worker's pod"),
        ({"learning": {"folder": "../models"}}, "/learning/folder"),
        ({"learning": {"volume": {"accessMode": "ReadWriteOncePod"}}}, "/volume/accessMode"),
    ],
)
def test_what_cannot_learn_is_refused(values, reason):
    result = helm("template", CHART, values={"learning": LEARNING} | values)
    assert result.returncode
    assert reason in result.stderr


@pytest.mark.parametrize("file", VALUES_FILES)
def test_every_layout_shares_one_folder_on_the_workers_node(file):
    objects = render(file, learning=LEARNING)
    (claim,), found = of_kind(objects, "PersistentVolumeClaim"), pods(objects)
    assert ("trainer" in found) != bool(of_kind(objects, "RayCluster"))
    for name, container in containers(objects).items():
        assert {"name": "learning", "mountPath": "/learning"} in container["volumeMounts"]
        if name in ("gateway", "verifier", "trainer"):
            assert parse(*container["args"]).learn == "/learning/learned"

    earlier = pods(render(file)).values()  # which an upgrade finds on any node
    for name, pod in found.items():
        spec, source = pod["spec"], {"claimName": claim["metadata"]["name"]}
        assert {"name": "learning", "persistentVolumeClaim": source} in spec["volumes"]
        assert spec["tolerations"] == found["workers"]["spec"]["tolerations"]
        (term,) = spec["affinity"]["podAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]
        joins = {other for other in found if selects(term["labelSelector"], found[other])}
        assert joins == (found.keys() if name == "workers" else {"workers"})
        assert not any(selects(term["labelSelector"], old) for old in earlier)


def test_a_shared_volume_lets_replicas_spread():
    objects = render(learning=SHARED_LEARNING, gateway={"replicas": 2}, **AUTOSCALING)
    (claim,) = of_kind(objects, "PersistentVolumeClaim")
    assert claim["spec"]["accessModes"] == ["ReadWriteMany"]
    assert claim["spec"]["storageClassName"] == "shared"
    assert not any("affinity" in pod["spec"] for pod in pods(objects).values())


def test_a_claim_of_the_users_is_mounted_and_not_made():
    objects = render(learning=LEARNING | {"volume": {"existingClaim": "mine"}})
    assert not of_kind(objects, "PersistentVolumeClaim")
    volume = {"name": "learning", "persistentVolumeClaim": {"claimName": "mine"}}
    assert all(volume in pod["spec"]["volumes"] for pod in pods(objects).values())


def test_the_trainer_is_alone_and_guarded_like_a_verifier():
    objects = render(learning=LEARNING, workerTlsSecret="certificate")
    found, pod = containers(objects), pods(objects)["trainer"]
    trainer, verifier = found["trainer"], found["verifier"]
    no_gpus = {"NVIDIA_VISIBLE_DEVICES": "void"}
    assert variables(trainer, objects) == variables(verifier, objects) | no_gpus
    for field in ("securityContext", "volumeMounts"):
        assert trainer[field] == verifier[field]
    policies = of_kind(objects, "NetworkPolicy")
    (policy,) = [one["spec"] for one in policies if selects(one["spec"]["podSelector"], pod)]
    assert selects(policy["ingress"][0]["from"][0]["podSelector"], pod)  # it calls the verifiers
    deployments = of_kind(objects, "Deployment")
    (owner,) = [one["spec"] for one in deployments if selects(one["spec"]["selector"], pod)]
    assert (owner["replicas"], owner["strategy"]) == (1, {"type": "Recreate"})


def test_the_trainer_takes_a_gpu_of_its_pod():
    objects = render(**with_trainer(device="cuda:0", resources=ONE_GPU))
    trainer = containers(objects)["trainer"]
    assert parse(*trainer["args"]).learn_device == "cuda:0"
    assert trainer["resources"]["limits"]["nvidia.com/gpu"] == 1
    assert "NVIDIA_VISIBLE_DEVICES" not in variables(trainer, objects)
    objects = render("values-2xa100-ray.yaml", **with_trainer(device="cuda:1"))
    assert parse(*containers(objects)["gateway"]["args"]).learn_device == "cuda:1"


def test_kuberay_may_learn_from_nothing():
    objects = render(model="Qwen/Qwen3-0.6B", layout="kuberay", learning=LEARNING)
    settings = parse(*containers(objects)["gateway"]["args"])
    assert (settings.drafter, settings.has_trainer) == ("lookup", True)
