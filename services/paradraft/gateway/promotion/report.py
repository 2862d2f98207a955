"""What has been learned, as JSON and as metrics. Neither holds a path or a user's text."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import get_args

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from paradraft.core.files import Json
from paradraft.gateway.promotion.promoter import Promoter
from paradraft.gateway.routing.fleet import Fleet
from paradraft.learning.ledger import Version
from paradraft.learning.presence import Activity


def describe_learning(promoter: Promoter, fleet: Fleet) -> Json:
    ledger, (requests, tokens) = promoter.ledger, _learned_from(promoter)
    recorders = [one.stats.recording for one in fleet.replicas.values() if one.stats]
    return {
        "version": promoter.version,
        "pinned": ledger.is_pinned,
        "trainer": promoter.activity,
        "learned_from": {"requests": requests, "tokens": tokens},
        "recorded": {
            "requests": sum(one.requests for one in recorders),
            "tokens": sum(one.tokens for one in recorders),
            "dropped": sum(sum(one.dropped.values()) for one in recorders),
        },
        "stored": {
            "requests": max((one.stored_requests for one in recorders), default=0),
            "bytes": max((one.stored_bytes for one in recorders), default=0),
        },
        "candidates": _candidates(promoter),
        "versions": list(map(_describe_version, ledger.versions)),
        "history": [
            {
                "time": moment,
                "version": version,
                "drafts": counts.drafts,
                "accepted_length": 1 + counts.accepted / counts.drafts,
            }
            for moment, version, counts in promoter.history.points
            if counts.drafts
        ],
    }


def collect_learning(promoter: Promoter, labels: dict[str, str]) -> Iterator[Metric]:
    names, values = list(labels), list(labels.values())
    requests, tokens = _learned_from(promoter)
    for name, help_text, value in [
        ("learned_version", "That serves, or 0.", promoter.version),
        ("learned_from_requests", "That it trained on.", requests),
        ("learned_from_tokens", "Generated in those.", tokens),
    ]:
        gauge = GaugeMetricFamily(f"paradraft:{name}", help_text, labels=names)
        gauge.add_metric(values, value)
        yield gauge
    states = GaugeMetricFamily("paradraft:trainer_state", "1 for it.", labels=[*names, "state"])
    for state in get_args(Activity):
        states.add_metric([*values, state], state == promoter.activity)
    outcomes = CounterMetricFamily("paradraft:candidates", "Made.", labels=[*names, "outcome"])
    for outcome, count in _candidates(promoter).items():
        outcomes.add_metric([*values, outcome], count)
    yield from (states, outcomes)


def _learned_from(promoter: Promoter) -> tuple[int, int]:
    version = promoter.ledger.find(promoter.version)
    return (version.evidence.requests, version.evidence.tokens) if version else (0, 0)


def _candidates(promoter: Promoter) -> dict[str, int]:
    ledger = promoter.ledger
    return {
        "promoted": ledger.num_promoted,
        "rejected": ledger.num_rejected,
        "rolled_back": ledger.num_rolled_back,
    }


def _describe_version(version: Version) -> Json:
    return {
        "version": version.number,
        "parent": version.parent if isinstance(version.parent, int) else 0,
        "created": int(version.created),
        "standing": version.standing,
        **asdict(version.evidence),
    }
