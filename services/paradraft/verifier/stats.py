"""An engine's running totals, in plain numbers that another thread may read at any time."""

from dataclasses import dataclass, field

from paradraft.core.generation import LONGEST_DRAFT
from paradraft.speculation.interface import Draft
from paradraft.speculation.recording import RecorderStats
from paradraft.speculation.sources import LOCAL_SOURCES


@dataclass
class EngineStats:
    prompt_tokens: int = 0
    generation_tokens: int = 0
    preemptions: int = 0
    prefix_cache_queries: int = 0  # in tokens, as are the hits
    prefix_cache_hits: int = 0
    drafts: int = 0
    verified_by_position: list[int] = field(default_factory=lambda: [0] * LONGEST_DRAFT)
    accepted_by_position: list[int] = field(default_factory=lambda: [0] * LONGEST_DRAFT)
    accepted_by_source: dict[str, int] = field(
        default_factory=lambda: dict.fromkeys(
            ["model", *(one.name for one in LOCAL_SOURCES), "grammar"], 0
        )
    )
    decode_steps: int = 0
    decode_seconds: dict[str, float] = field(default_factory=dict, compare=False)  # by stage
    weight_bytes: int = 0
    recording: RecorderStats | None = None

    def count_step(self, stages: dict[str, float]) -> None:
        self.decode_steps += 1
        totals = self.decode_seconds
        self.decode_seconds = {name: totals.get(name, 0) + stages[name] for name in stages}

    def count_draft(self, draft: Draft, num_accepted: int) -> None:
        self.drafts += 1
        self.accepted_by_source[draft.source] += num_accepted
        verified, accepted = self.verified_by_position, self.accepted_by_position
        for position in range(len(draft.tokens)):
            verified[position] += 1
        for position in range(num_accepted):
            accepted[position] += 1
