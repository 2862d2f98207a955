"""How well speculation did on an answer."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from paradraft.text.completion import ChoiceDelta


@dataclass(frozen=True, kw_only=True)
class SpeculationMetrics:
    """Under vLLM's names."""

    mean_acceptance_length: float  # tokens from a step that verified a draft
    draft_acceptance_rate: float
    acceptance_histogram: list[int]  # such steps, by the number of drafts that they accepted
    num_spec_steps: int
    num_draft_tokens: int
    num_accepted_draft_tokens: int
    num_spec_tokens: int  # in the longest draft


class Usage:
    def __init__(self, deltas: Iterable[ChoiceDelta] = ()) -> None:
        self.num_tokens = self.num_reasoning_tokens = self._num_draft_tokens = (
            self._longest_draft
        ) = 0
        self._drafts_by_accepted = Counter[int]()
        for delta in deltas:
            self.count(delta)

    def count(self, delta: ChoiceDelta) -> None:
        self.num_tokens += len(delta.tokens)
        self.num_reasoning_tokens += delta.num_reasoning_tokens
        if delta.num_draft_tokens:
            self._num_draft_tokens += delta.num_draft_tokens
            self._longest_draft = max(self._longest_draft, delta.num_draft_tokens)
            self._drafts_by_accepted[len(delta.tokens) - 1] += 1

    @property
    def speculation(self) -> SpeculationMetrics:
        histogram = [self._drafts_by_accepted[n] for n in range(self._longest_draft + 1)]
        num_accepted = sum(length * count for length, count in enumerate(histogram))
        return SpeculationMetrics(
            mean_acceptance_length=1 + num_accepted / max(1, sum(histogram)),
            draft_acceptance_rate=num_accepted / max(1, self._num_draft_tokens),
            acceptance_histogram=histogram,
            num_spec_steps=sum(histogram),
            num_draft_tokens=self._num_draft_tokens,
            num_accepted_draft_tokens=num_accepted,
            num_spec_tokens=self._longest_draft,
        )
