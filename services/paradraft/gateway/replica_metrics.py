"""Each verifier's figures as Prometheus metrics. The label `engine` is its replica's number."""

from collections.abc import Iterator, Mapping
from itertools import accumulate
from typing import get_args

from prometheus_client import Metric
from prometheus_client.utils import floatToGoString

from paradraft.core.durations import BUCKET_SECONDS
from paradraft.core.generation import OffReason
from paradraft.gateway.routing.fleet import Fleet
from paradraft.rpc.verifier_pb2 import Durations, GetStatsResponse, RecorderStats

_BOUNDS = [*map(floatToGoString, BUCKET_SECONDS), "+Inf"]


class _Families:
    def __init__(self, model: str) -> None:
        self.by_name: dict[str, Metric] = {}
        self.labels = {"model_name": model, "engine": "0"}  # of what is added next

    def gauge(self, name: str, help_text: str, value: float, **labels: str) -> None:
        self._family(name, help_text, "gauge").add_sample(name, self.labels | labels, value)

    def counter(self, name: str, help_text: str, value: float, **labels: str) -> None:
        family = self._family(name, help_text, "counter")
        family.add_sample(f"{name}_total", self.labels | labels, value)

    def counters(self, name: str, help_text: str, label: str, values: Mapping[str, float]) -> None:
        for key, value in values.items():
            self.counter(name, help_text, value, **{label: key})

    def histogram(self, name: str, help_text: str, durations: Durations) -> None:
        family = self._family(name, help_text, "histogram")
        for bound, count in zip(_BOUNDS, accumulate(durations.counts), strict=False):
            family.add_sample(f"{name}_bucket", self.labels | {"le": bound}, count)
        family.add_sample(f"{name}_count", {**self.labels}, sum(durations.counts))
        family.add_sample(f"{name}_sum", {**self.labels}, durations.seconds)

    def _family(self, name: str, help_text: str, kind: str) -> Metric:
        if name not in self.by_name:
            self.by_name[name] = Metric(name, help_text, kind)
        return self.by_name[name]


def describe_replicas(fleet: Fleet, model: str) -> Iterator[Metric]:
    add = _Families(model)
    for number in sorted({0, *fleet.replicas}):
        add.labels["engine"], replica = str(number), fleet.replicas.get(number)
        stats = replica.stats if replica else None
        waiting = (stats.num_waiting if stats else 0) + (0 if number else fleet.num_waiting)
        add.gauge("vllm:num_requests_waiting", "Requests in the queue.", waiting)
        if replica:
            add.gauge("paradraft:replica_ready", "1 while it takes requests.", replica.is_ready)
        if stats:
            _add_engine(add, stats)
            _add_speculation(add, stats)
        if stats and stats.HasField("recording"):
            _add_recording(add, stats.recording)
    yield from add.by_name.values()


def _add_engine(add: _Families, stats: GetStatsResponse) -> None:
    add.gauge("vllm:num_requests_running", "Requests in the batch.", stats.num_running)
    add.gauge("vllm:kv_cache_usage_perc", "Share of KV blocks in use.", stats.kv_cache_usage)
    add.counter("vllm:prompt_tokens", "Prompt tokens.", stats.prompt_tokens)
    add.counter("vllm:generation_tokens", "Generated tokens.", stats.generation_tokens)
    add.counter("vllm:num_preemptions", "Sequences that gave up their blocks.", stats.preemptions)
    add.counter("vllm:prefix_cache_queries", "Tokens looked up.", stats.prefix_cache_queries)
    add.counter("vllm:prefix_cache_hits", "Tokens found.", stats.prefix_cache_hits)
    add.histogram("paradraft:step_seconds", "A step, with its draft round.", stats.steps)
    if stats.weight_bytes:
        add.gauge("paradraft:weight_bytes", "Of the weights in a step.", stats.weight_bytes)
    if stats.decode_steps:
        add.counter("paradraft:decode_steps", "Steps without a prompt.", stats.decode_steps)
        add.counters("paradraft:decode_seconds", "Their time.", "stage", stats.decode_seconds)


def _add_speculation(add: _Families, stats: GetStatsResponse) -> None:
    add.gauge("paradraft:drafter_available", "1 while it answers.", stats.drafter_available)
    add.counter("paradraft:drafter_misses", "Times it was late or gone.", stats.drafter_misses)
    add.histogram("paradraft:draft_round_seconds", "A round, with its hop.", stats.rounds)
    if stats.HasField("speed_up"):
        add.gauge("paradraft:speculation_speedup", "Estimated, net.", stats.speed_up)
    for reason in get_args(OffReason):
        is_why = reason == stats.speculation_off_reason
        add.gauge("paradraft:speculation_off", "1 for why no rounds run.", is_why, reason=reason)

    verified, accepted = stats.verified_by_position, stats.accepted_by_position
    add.counter("vllm:spec_decode_num_drafts", "Verified drafts.", stats.drafts)
    add.counter("vllm:spec_decode_num_draft_tokens", "Verified draft tokens.", sum(verified))
    add.counter("vllm:spec_decode_num_accepted_tokens", "Accepted draft tokens.", sum(accepted))
    add.counters("paradraft:accepted_tokens", "By source.", "source", stats.accepted_by_source)
    for kind, counts in (("verified", verified), ("accepted", accepted)):
        by_position = {str(at): count for at, count in enumerate(counts) if verified[at]}
        name = f"vllm:spec_decode_num_{kind}_tokens_per_pos"
        add.counters(name, f"Draft tokens {kind}, by position.", "position", by_position)


def _add_recording(add: _Families, stats: RecorderStats) -> None:
    add.counter("paradraft:recorded_requests", "To learn from.", stats.requests)
    add.counter("paradraft:recorded_tokens", "Generated in those.", stats.tokens)
    add.counters("paradraft:dropped_records", "Requests not recorded.", "reason", stats.dropped)
    add.gauge("paradraft:store_requests", "In the store, of all replicas.", stats.stored_requests)
    add.gauge("paradraft:store_bytes", "Of the store.", stats.stored_bytes)
