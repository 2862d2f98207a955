"""What the chart renders, and what it refuses."""

from importlib.metadata import version

import pytest
from cloudcoil.models.keda.v1alpha1 import ScaledObject
from cloudcoil.models.prometheus_operator.v1 import ServiceMonitor

from deployment.chart import (
    AUTOSCALING,
    CHART,
    VALUES_FILES,
    containers,
    helm,
    of_kind,
    pods,
    render,
    variables,
)
from support.processes import parse


def settings_of(container):
    return parse(*container["args"])


@pytest.mark.parametrize("file", VALUES_FILES)
def test_lint(file):
    result = helm("lint", "--strict", CHART, f"--values={CHART / file}")
    assert result.returncode == 0, result.stdout


@pytest.mark.parametrize(
    ("values", "reason"),
    [
        ({"layout": "swarm"}, "/layout"),
        ({"workers": {"replicas": 0}}, "/workers/replicas"),
        ({"workers": {"replica": 2}}, "'replica' not allowed"),
        ({"gateway": {"args": ["--port=9000"]}}, "/gateway/args/0"),
        ({"drafter": "lookup", "sidecar": {"args": ["--threads=1"]}}, "sidecar.args needs"),
        ({"layout": "kuberay", "gateway": {"replicas": 2}}, "one gateway"),
        ({"layout": "kuberay", **AUTOSCALING}, "need a Deployment"),
        ({"autoscaling": {"enabled": True}}, "needs serviceMonitor.enabled"),
        ({"workers": {"replicas": 9}, **AUTOSCALING}, "less than workers.replicas"),
    ],
)
def test_bad_values_are_refused(values, reason):
    result = helm("template", CHART, values=values)
    assert result.returncode
    assert reason in result.stderr


@pytest.mark.parametrize("file", VALUES_FILES)
def test_commands_parse_and_have_time_to_drain(file):
    for pod in pods(render(file, drainSeconds=300)).values():
        for container in pod["spec"]["containers"]:
            hook = container.get("lifecycle", {}).get("preStop")
            seconds = hook["sleep"]["seconds"] if hook else 0
            seconds += settings_of(container).drain_seconds if "args" in container else 0
            assert 300 <= seconds < pod["spec"]["terminationGracePeriodSeconds"]


def test_the_reference_deployment_gives_each_actor_a_gpu():
    objects = render("values-2xa100-ray.yaml", workers={"replicas": 3})
    (cluster,) = of_kind(objects, "RayCluster")
    found = containers(objects)
    args, limits = settings_of(found["gateway"]), found["ray-worker"]["resources"]["limits"]
    assert (args.engine, args.transport, args.drafter_device) == ("vllm", "nccl", "cuda:1")
    assert limits["nvidia.com/gpu"] == 2
    assert args.threads <= limits["cpu"]
    assert args.replicas == cluster["spec"]["workerGroupSpecs"][0]["replicas"] == 3
    assert cluster["spec"]["rayVersion"] == version("ray")
    (token,) = [one for one in found["gateway"]["env"] if one["name"] == "RAY_AUTH_TOKEN"]
    secret = cluster["spec"]["authOptions"]["secretName"]
    assert token["valueFrom"]["secretKeyRef"] == {"name": secret, "key": "auth_token"}


def test_workers_that_share_gpus_share_a_container():
    found = containers(render("values-2xa100.yaml"))
    assert found.keys() == {"gateway", "verifier"}
    args, limits = settings_of(found["verifier"]), found["verifier"]["resources"]["limits"]
    assert (found["verifier"]["args"][0], args.tensor_parallel_size) == (
        "replica",
        limits["nvidia.com/gpu"],
    )


@pytest.mark.parametrize(("drafter", "no_lookup"), [("", False), ("none", True)])
def test_another_model_gets_no_drafter_of_the_default_one(drafter, no_lookup):
    found = containers(render(model="Qwen/Qwen3-0.6B", drafter=drafter))
    assert "drafter" not in found
    args = settings_of(found["verifier"])
    assert (args.drafter_address, not args.lookup) == (None, no_lookup)


def test_secrets_are_random_and_workers_get_only_their_own():
    one, other = render(), render()
    keys = [variables(containers(each)["gateway"], each) for each in (one, other)]
    names = ("PARADRAFT_API_KEY", "PARADRAFT_ADMIN_KEY", "PARADRAFT_WORKER_TOKEN")
    assert len({each[name] for each in keys for name in names}) == 6
    assert variables(containers(one)["verifier"], one).keys() & names == {names[2]}
    assert not of_kind(render(existingSecret="mine"), "Secret")


@pytest.mark.parametrize("model", [ScaledObject, ServiceMonitor])
def test_custom_resources_fit_the_models_made_from_their_definitions(model):
    (resource,) = of_kind(render(**AUTOSCALING), model.__name__)
    model.model_validate(resource, extra="forbid")
