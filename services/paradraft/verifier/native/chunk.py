"""A sequence's share of a step."""

from typing import NamedTuple

from paradraft.speculation.interface import NO_DRAFT, Draft
from paradraft.verifier.native.sequence import SequenceState


class Chunk(NamedTuple):
    """Committed tokens from `start` to `end`, then a draft."""

    sequence: SequenceState
    start: int
    end: int
    draft: Draft = NO_DRAFT

    @property
    def num_rows(self) -> int:
        return self.end - self.start + len(self.draft.tokens)

    @property
    def is_decoding(self) -> bool:
        return self.end - self.start == 1 and self.end > len(self.sequence.request.prompt)

    @property
    def num_draws(self) -> int:
        """The last rows, whose next tokens are drawn. None in the middle of a prompt."""
        sequence, _, end, draft = self
        return 1 + len(draft.tokens) if len(sequence.tokens) == end < sequence.max_length else 0

    @property
    def needs_logits(self) -> bool:
        """Besides its draws."""
        sequence = self.sequence
        has_logprobs = sequence.request.num_logprobs is not None
        return bool(
            (has_logprobs or sequence.processor or self.draft.distributions) and self.num_draws
        )
