"""The gateway's own Prometheus metrics, under vLLM's names where it has them."""

import time
from collections.abc import Iterator, Sequence
from typing import Literal

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from paradraft.core.deployment import Supervision
from paradraft.core.durations import BUCKET_SECONDS
from paradraft.gateway.promotion.promoter import Promoter
from paradraft.gateway.promotion.report import collect_learning
from paradraft.gateway.replica_metrics import describe_replicas
from paradraft.gateway.routing.fleet import Fleet

_FAILURES = ("overloaded", "draining", "unavailable", "kills_verifiers", "nan_logits")


class Metrics(Collector):
    def __init__(
        self, model: str, fleet: Fleet, supervision: Supervision | None, promoter: Promoter | None
    ) -> None:
        self._registry = CollectorRegistry()
        self._labels = {"model_name": model, "engine": "0"}
        self._fleet, self._supervision, self._promoter = fleet, supervision, promoter
        self.first_token = self._histogram("time_to_first_token", "Until the first token.")
        self.between_steps = self._histogram("inter_token_latency", "Between a stream's steps.")
        self.per_token = self._histogram("request_time_per_output_token", "After the first.")
        self.end_to_end = self._histogram("e2e_request_latency", "Until the last token.")
        self._successes = self._counter("vllm:request_success", "Finished.", "finished_reason", ())
        self._failures = self._counter("paradraft:failed_requests", "5xx.", "reason", _FAILURES)
        self._swaps = self._counter(
            "paradraft:drafter_swaps", "Asked for.", "outcome", ("done", "refused")
        )
        self.resumptions = Counter(
            "paradraft:resumed_streams",
            "Choices that went on after their verifier was lost.",
            list(self._labels),
            registry=self._registry,
        ).labels(**self._labels)
        self._registry.register(self)

    def timer(self, arrival: float) -> "Timer":
        return Timer(self, arrival)

    def count_success(self, finish_reason: str) -> None:
        self._successes.labels(*self._labels.values(), finish_reason).inc()

    def count_failure(self, code: str | None) -> None:
        if code in _FAILURES:
            self._failures.labels(*self._labels.values(), code).inc()

    def count_swap(self, outcome: Literal["done", "refused"]) -> None:
        self._swaps.labels(*self._labels.values(), outcome).inc()

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        names, values = list(self._labels), list(self._labels.values())
        ready = GaugeMetricFamily("paradraft:replicas_ready", "Their number.", labels=names)
        ready.add_metric(values, len(self._fleet.ready))
        restarts = CounterMetricFamily(
            "paradraft:worker_restarts", "By paradraft serve.", labels=[*names, "role"]
        )
        for role, count in self._supervision.restarts.items() if self._supervision else ():
            restarts.add_metric([*values, role], count)
        cpu = CounterMetricFamily("paradraft:gateway_cpu_seconds", "All threads'.", labels=names)
        cpu.add_metric(values, time.process_time())
        yield from (ready, restarts, cpu)
        if self._promoter:
            yield from collect_learning(self._promoter, self._labels)
        yield from describe_replicas(self._fleet, self._labels["model_name"])

    def _counter(self, name: str, help_text: str, label: str, values: Sequence[str]) -> Counter:
        counter = Counter(name, help_text, [*self._labels, label], registry=self._registry)
        for value in values:  # from 0, or the first increase would go unseen
            counter.labels(*self._labels.values(), value)
        return counter

    def _histogram(self, name: str, help_text: str) -> Histogram:
        return Histogram(
            f"vllm:{name}_seconds",
            help_text,
            list(self._labels),
            buckets=BUCKET_SECONDS,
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
