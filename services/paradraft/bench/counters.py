"""What a server's metrics say about the steps behind a request."""

from collections import Counter
from dataclasses import dataclass, field

from prometheus_client.parser import text_string_to_metric_families

GATEWAY = "gateway"  # not a stage of the step, but it takes the same cores

_WANTED = ("vllm:spec_decode", "paradraft:decode", "paradraft:gateway_cpu", "paradraft:weight")


@dataclass
class Counters:
    """The first two are vLLM's, and the rest Paradraft's on its C kernels."""

    num_drafts: int = 0
    accepted_by_position: Counter[int] = field(default_factory=Counter)
    num_timed_steps: int = 0
    seconds_by_stage: dict[str, float] = field(default_factory=dict)
    weight_bytes: int = 0

    def since(self, earlier: "Counters") -> "Counters":
        before = earlier.seconds_by_stage
        return Counters(
            self.num_drafts - earlier.num_drafts,
            self.accepted_by_position - earlier.accepted_by_position,
            self.num_timed_steps - earlier.num_timed_steps,
            {stage: total - before.get(stage, 0) for stage, total in self.seconds_by_stage.items()},
            self.weight_bytes,
        )


def parse_counters(metrics: str) -> Counters:
    """Summed over the replicas."""
    found = Counters()
    lines = [line for line in metrics.split("\n") if line.startswith(_WANTED)]
    for family in text_string_to_metric_families("\n".join(lines)):
        for name, labels, value, *_ in family.samples:
            match name:
                case "vllm:spec_decode_num_drafts_total":
                    found.num_drafts += int(value)
                case "vllm:spec_decode_num_accepted_tokens_per_pos_total":
                    found.accepted_by_position[int(labels["position"])] += int(value)
                case "paradraft:decode_steps_total":
                    found.num_timed_steps += int(value)
                case "paradraft:decode_seconds_total" | "paradraft:gateway_cpu_seconds_total":
                    stage = labels.get("stage", GATEWAY)
                    found.seconds_by_stage[stage] = found.seconds_by_stage.get(stage, 0) + value
                case "paradraft:weight_bytes":
                    found.weight_bytes = int(value)
    return found
