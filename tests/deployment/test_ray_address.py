"""`--ray-address`, against a cluster on loopback that another process holds."""

import os
import subprocess
import sys

import psutil
import pytest

from deployment.chart import pods, render
from support.processes import (
    ADMIN_KEY,
    PARADRAFT,
    TEXT,
    has_ended,
    run_cli,
    running,
    serving,
    wait_until,
)

CLUSTER = """
import os, sys
from paradraft.cluster.ray_cluster import local_cluster
with local_cluster(num_cpus=6):
    import ray
    print(ray.get_runtime_context().gcs_address, os.environ["RAY_AUTH_TOKEN"], flush=True)
    for _ in sys.stdin:
        print(ray.available_resources().get("CPU", 0), flush=True)
"""


def test_it_joins_with_the_token_reserves_its_cpus_and_leaves_nothing(tiny_model, tiny_drafter):
    def free_cpus():
        print(file=cluster.stdin, flush=True)
        return float(cluster.stdout.readline())

    with running(program=[sys.executable, "-c", CLUSTER], stdin=-1) as cluster:
        env = os.environ | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}  # stays on loopback
        flags = [tiny_model, "--drafter", tiny_drafter, "--ray-address", cluster.address]
        refused = run_cli("serve", "--port=0", *flags, env=env | {"RAY_AUTH_TOKEN": "wrong"})
        assert (refused.returncode, "Traceback" in refused.stderr) == (2, False), refused.stderr

        env["RAY_AUTH_TOKEN"] = cluster.banner.split()[1]
        with serving(*flags, "--threads=2", "--admin-key", ADMIN_KEY, ray=True, env=env) as server:
            assert (
                server.post(TEXT, prompt="a", ignore_eos=True)["usage"]["completion_tokens"] == 16
            )
            workers = [psutil.Process(one["pid"]) for one in server.admin("workers").json()]
            assert len({*workers} & {*cluster.children(recursive=True)}) == 2
            wait_until(lambda: free_cpus() == 4)
        wait_until(lambda: all(map(has_ended, workers)) and free_cpus() == 6, 90)


@pytest.mark.parametrize(
    "is_as_rendered", [True, False], ids=["the chart's pod", "containers apart"]
)
def test_the_gateways_container_finds_the_head_only_among_its_processes(tiny_model, is_as_rendered):
    """Each container has a PID namespace of its own, unless the pod shares one."""
    head = pods(render("values-2xa100-ray.yaml"))["gateway"]["spec"]
    is_shared = is_as_rendered and head.get("shareProcessNamespace")
    apart = ["unshare", "--map-current-user", "--pid", "--fork", "--kill-child", "--mount-proc"]
    with running(program=[sys.executable, "-c", CLUSTER], stdin=-1) as cluster:
        env = os.environ | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}  # stays on loopback
        env["RAY_AUTH_TOKEN"] = cluster.banner.split()[1]
        program = [*([] if is_shared else apart), *PARADRAFT]
        flags = [tiny_model, "--ray-address", cluster.address, "--threads=1"]
        if is_as_rendered:
            with serving(*flags, ray=True, env=env, program=program) as server:
                assert server.post(TEXT, prompt="a", max_tokens=1)["usage"]["completion_tokens"]
        else:
            env["RAY_gcs_server_request_timeout_seconds"] = "5"
            command = [*program, "serve", "--port=0", *flags]
            refused = subprocess.run(command, env=env, capture_output=True, text=True, timeout=200)
            assert refused.returncode == 2
            assert "No node info found" in refused.stderr, refused.stderr
