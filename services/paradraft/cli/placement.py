"""Where the replicas of `paradraft serve` run."""

import math
import os
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from paradraft.cli import services
from paradraft.cli.workers import Commands
from paradraft.cluster import ray_cluster
from paradraft.cluster.child import Child
from paradraft.cluster.keeper import Launch
from paradraft.core import logs
from paradraft.core.cores import count_cores
from paradraft.core.errors import UserError
from paradraft.rpc.security import TLS_VARIABLE, TOKEN_VARIABLE, ensure_token

_FOR_WORKERS = (TOKEN_VARIABLE, TLS_VARIABLE, logs.FORMAT_VARIABLE)


@contextmanager
def open_sites(args: Namespace, commands: Commands) -> Iterator[tuple[Sequence[Launch], Commands]]:
    """With the commands, which may have gained a thread count."""
    threads = args.threads or max(1, count_cores() // args.replicas)
    ensure_token()
    if not args.ray_address:
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    if args.no_ray:
        if args.replicas > 1 and commands.num_gpus:
            raise UserError("--replicas needs Ray to share out GPUs. Drop --no-ray.")
        yield [Child] * args.replicas, replace(commands, threads=threads)
        return

    environment = {name: os.environ[name] for name in _FOR_WORKERS if name in os.environ}
    environment |= services.WORKER_ENVIRONMENT
    with ExitStack() as stack:
        if args.ray_address:
            stack.enter_context(ray_cluster.joined_cluster(args.ray_address))
        else:
            environment["HOME"] = str(Path.home())  # the cluster has one of its own
            stack.enter_context(ray_cluster.local_cluster(threads * args.replicas))
        from paradraft.cluster import actors

        nodes = actors.list_nodes()
        if args.ray_address and not args.threads:
            per_node = math.ceil(args.replicas / len(nodes))
            threads = max(1, int(min(node["CPU"] for node in nodes) // per_node))
        num_gpus = sum(node.get("GPU", 0) for node in nodes)
        commands = replace(commands, threads=threads, has_gpus=bool(num_gpus))
        gpus = [commands.num_gpus_with_trainer, *[commands.num_gpus] * (args.replicas - 1)]
        if not args.ray_address and num_gpus < (needed := sum(gpus)):
            raise UserError(
                f"These replicas and devices need {needed} GPUs, and there are {num_gpus:g}."
            )
        shares: list[dict[str, float]] = [
            {"CPU": threads, "GPU": count} if count else {"CPU": threads} for count in gpus
        ]
        sites = actors.reserved_sites(services.run_worker, shares, environment)
        yield stack.enter_context(sites), commands
