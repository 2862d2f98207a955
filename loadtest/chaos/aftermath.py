"""Whether the server is whole again once the faults are over."""

from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import psutil

from loadtest.chaos.admin import Admin, comes_true
from loadtest.chaos.schedule import ROLES
from loadtest.chaos.strikes import is_gone
from loadtest.figures import Check

SETTLE_SECONDS = 30
SPARE_PROCESSES = 2  # Ray keeps a varying number of idle ones
MEMORY_GROWTH = 1.15
SOURCES = ("model", "lookup", "suffix", "prediction", "markup", "grammar")


class Footprint(NamedTuple):
    num_processes: int
    mebibytes: float


def footprint(server: psutil.Process) -> Footprint:
    """Memory is the proportional set size, which counts shared pages once."""
    sizes = []
    for process in [server, *server.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            if not is_gone(process):
                sizes.append(process.memory_full_info().pss)
    return Footprint(len(sizes), sum(sizes) / 2**20)


def settled(check: Callable[[], Check]) -> Check:
    comes_true(lambda: check().holds, SETTLE_SECONDS)
    return check()


def check_workers(admin: Admin, num_replicas: int) -> Check:
    workers, expected = admin.workers(), num_replicas * len(ROLES)
    num_ready = sum(worker.state == "ready" for worker in workers)
    finding = f"{num_ready} of {len(workers)} workers are ready"
    return Check(num_ready == len(workers) == expected, finding)


def accepted_drafts(admin: Admin) -> dict[int, float]:
    return admin.metric("paradraft:accepted_tokens_total", source="model")


def check_sources(admin: Admin) -> Check:
    """Before any fault, since a restart clears the counts."""
    name = "paradraft:accepted_tokens_total"
    counts = {one: int(sum(admin.metric(name, source=one).values())) for one in SOURCES}
    return Check(all(counts.values()), f"these requests' accepted drafts were {counts}")


def check_drafts(admin: Admin, before: dict[int, float], num_replicas: int) -> Check:
    gains = [int(now - before.get(replica, 0)) for replica, now in accepted_drafts(admin).items()]
    finding = f"afterwards the replicas accepted {gains} tokens of the model's drafts"
    return Check(sum(gain > 0 for gain in gains) == num_replicas, finding)


def check_idle(admin: Admin, num_replicas: int) -> Check:
    running, waiting, cache = (
        list(admin.metric(f"vllm:{name}").values())
        for name in ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
    )
    finding = f"{sum(running):g} requests run, {sum(waiting):g} wait, and KV cache use is {cache}"
    is_reported = len(running) == len(cache) == num_replicas
    return Check(is_reported and not any(running + waiting + cache), finding)


def check_footprint(server: psutil.Process, warm: Footprint) -> Check:
    now = footprint(server)
    return Check(
        abs(now.num_processes - warm.num_processes) <= SPARE_PROCESSES
        and now.mebibytes <= MEMORY_GROWTH * warm.mebibytes,
        f"{now.num_processes} processes hold {now.mebibytes:.0f} MiB "
        f"(after warming up, {warm.num_processes} held {warm.mebibytes:.0f})",
    )
