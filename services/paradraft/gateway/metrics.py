"""Prometheus metrics, under vLLM's names where it has them."""

import time
from collections.abc import Iterator, Mapping
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from paradraft.generation import OffReason
from paradraft.rpc.verifier_pb2 import GetStatsResponse

_SECONDS = [step * 10.0**power for power in range(-3, 3) for step in (1, 2.5, 5)]


class Metrics:
    """Latencies are measured here. The engine's figures are fetched for each scrape."""

    def __init__(self, model: str) -> None:
        self._registry = CollectorRegistry()
        self._labels = {"model_name": model, "engine": "0"}
        self.first_token = self._histogram("time_to_first_token", "Until the first token.")
        self.between_steps = self._histogram("inter_token_latency", "Between a stream's steps.")
        self.per_token = self._histogram("request_time_per_output_token", "After the first.")
        self.end_to_end = self._histogram("e2e_request_latency", "Until the last token.")
        self._successes = Counter(
            "vllm:request_success",
            "Finished requests.",
            [*self._labels, "finished_reason"],
            registry=self._registry,
        )

    def timer(self, arrival: float) -> "Timer":
        return Timer(self, arrival)

    def count_success(self, finish_reason: str) -> None:
        self._successes.labels(*self._labels.values(), finish_reason).inc()

    def render(self, stats: GetStatsResponse | None) -> bytes:
        engine = generate_latest(_EngineCollector(stats, self._labels)) if stats else b""
        return generate_latest(self._registry) + engine

    def _histogram(self, name: str, help_text: str) -> Histogram:
        return Histogram(
            f"vllm:{name}_seconds",
            help_text,
            list(self._labels),
            buckets=_SECONDS,
            registry=self._registry,
        ).labels(**self._labels)


class Timer:
    """Times the steps of one choice."""

    def __init__(self, metrics: Metrics, arrival: float) -> None:
        self._metrics = metrics
        self._arrival = self._first = self._previous = arrival
        self._num_tokens = 0

    def observe(self, num_tokens: int, finish_reason: str | None) -> None:
        metrics, now = self._metrics, time.monotonic()
        if self._num_tokens:
            metrics.between_steps.observe(now - self._previous)
        else:
            metrics.first_token.observe(now - self._arrival)
            self._first = now
        self._previous = now
        self._num_tokens += num_tokens
        if finish_reason:
            metrics.end_to_end.observe(now - self._arrival)
            metrics.count_success(finish_reason)
            if self._num_tokens > 1:
                metrics.per_token.observe((now - self._first) / (self._num_tokens - 1))


class _EngineCollector(Collector):
    def __init__(self, stats: GetStatsResponse, labels: dict[str, str]) -> None:
        self._stats = stats
        self._labels = labels

    def collect(self) -> Iterator[Metric]:
        stats = self._stats
        gauges = [
            ("vllm:num_requests_running", "Requests in the batch.", stats.num_running),
            ("vllm:num_requests_waiting", "Requests in the queue.", stats.num_waiting),
            ("vllm:kv_cache_usage_perc", "Share of KV blocks in use.", stats.kv_cache_usage),
            ("paradraft:drafter_available", "1 while it answers.", stats.drafter_available),
        ]
        if stats.HasField("speed_up"):
            gauges.append(("paradraft:speculation_speedup", "Estimated, net.", stats.speed_up))
        verified, accepted = stats.verified_by_position, stats.accepted_by_position
        counters = [
            ("vllm:prompt_tokens", "Prompt tokens.", stats.prompt_tokens),
            ("vllm:generation_tokens", "Generated tokens.", stats.generation_tokens),
            ("vllm:num_preemptions", "Sequences that gave up their blocks.", stats.preemptions),
            ("vllm:prefix_cache_queries", "Tokens looked up.", stats.prefix_cache_queries),
            ("vllm:prefix_cache_hits", "Tokens found.", stats.prefix_cache_hits),
            ("vllm:spec_decode_num_drafts", "Verified drafts.", stats.drafts),
            ("vllm:spec_decode_num_draft_tokens", "Verified draft tokens.", sum(verified)),
            ("vllm:spec_decode_num_accepted_tokens", "Accepted draft tokens.", sum(accepted)),
            ("paradraft:drafter_misses", "Times it was late or gone.", stats.drafter_misses),
        ]
        for family_type, rows in ((GaugeMetricFamily, gauges), (CounterMetricFamily, counters)):
            for name, help_text, value in rows:
                family = family_type(name, help_text, labels=list(self._labels))
                family.add_metric(list(self._labels.values()), value)
                yield family

        labels = [*self._labels, "reason"]
        off = GaugeMetricFamily(
            "paradraft:speculation_off", "1 for why no rounds run.", labels=labels
        )
        for reason in get_args(OffReason):
            off.add_metric([*self._labels.values(), reason], reason == stats.speculation_off_reason)
        yield off

        by_position = {str(at): count for at, count in enumerate(accepted) if verified[at]}
        yield self._accepted(
            "vllm:spec_decode_num_accepted_tokens_per_pos", "position", by_position
        )
        yield self._accepted("paradraft:accepted_tokens", "source", stats.accepted_by_source)

    def _accepted(self, name: str, label: str, counts: Mapping[str, int]) -> Metric:
        help_text = f"Accepted draft tokens, by {label}."
        family = CounterMetricFamily(name, help_text, labels=[*self._labels, label])
        for value, count in counts.items():
            family.add_metric([*self._labels.values(), value], count)
        return family
