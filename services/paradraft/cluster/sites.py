"""Where the replicas of `paradraft serve` run."""

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from paradraft.cluster import ray_cluster
from paradraft.cluster.child import Child
from paradraft.cluster.keeper import Launch
from paradraft.cluster.layout import Layout
from paradraft.core import logs
from paradraft.core.cores import count_cores
from paradraft.core.deployment import WORKER_ENVIRONMENT
from paradraft.core.errors import UserError
from paradraft.core.settings.services import ServeSettings
from paradraft.rpc.security import TLS_VARIABLE, TOKEN_VARIABLE, ensure_token

if TYPE_CHECKING:
    from paradraft.cluster.actors import Run

_FOR_WORKERS = (TOKEN_VARIABLE, TLS_VARIABLE, logs.FORMAT_VARIABLE)


@contextmanager
def open_sites(settings: ServeSettings, run: "Run") -> Iterator[tuple[Sequence[Launch], Layout]]:
    """With the layout, whose threads and GPUs depend on them."""
    threads = settings.threads or max(1, count_cores() // settings.replicas)
    ensure_token()
    if not settings.ray_address:
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    if not settings.ray:
        layout = Layout.for_this_machine(replace(settings, threads=threads))
        if settings.replicas > 1 and layout.num_gpus:
            raise UserError("--replicas needs Ray to share out GPUs. Drop --no-ray.")
        yield [Child] * settings.replicas, layout
        return

    environment = {name: os.environ[name] for name in _FOR_WORKERS if name in os.environ}
    environment |= WORKER_ENVIRONMENT
    with ExitStack() as stack:
        if settings.ray_address:
            stack.enter_context(ray_cluster.joined_cluster(settings.ray_address))
        else:
            environment["HOME"] = str(Path.home())  # the cluster has one of its own
            stack.enter_context(ray_cluster.local_cluster(threads * settings.replicas))
        from paradraft.cluster import actors

        nodes = actors.list_nodes()
        if settings.ray_address and not settings.threads:
            per_node = math.ceil(settings.replicas / len(nodes))
            threads = max(1, int(min(node["CPU"] for node in nodes) // per_node))
        num_gpus = sum(node.get("GPU", 0) for node in nodes)
        layout = Layout(replace(settings, threads=threads), has_gpus=bool(num_gpus))
        gpus = [layout.num_gpus_with_trainer, *[layout.num_gpus] * (settings.replicas - 1)]
        if not settings.ray_address and num_gpus < (needed := sum(gpus)):
            raise UserError(
                f"These replicas and devices need {needed} GPUs, and there are {num_gpus:g}."
            )
        shares: list[dict[str, float]] = [
            {"CPU": threads, "GPU": count} if count else {"CPU": threads} for count in gpus
        ]
        sites = actors.reserved_sites(run, shares, environment)
        yield stack.enter_context(sites), layout
