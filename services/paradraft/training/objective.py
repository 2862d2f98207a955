"""What a drafter's logits are scored against, and the loss that three of the algorithms share."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

# Both sides are sharpened alike, which favours the likeliest tokens and keeps the logits' scale.
TEMPERATURE = 0.6
WEIGHT_AFTER_MISS = 0.3


class Lesson(NamedTuple):
    """A row for each kept draft of a batch, anchor by anchor."""

    probabilities: Tensor  # the verifier's, over the draft vocabulary, at TEMPERATURE
    columns: Tensor  # of the answer's tokens in that vocabulary, or -1

    def select(self, rows: Tensor) -> "Lesson":
        return Lesson(self.probabilities[rows], self.columns[rows])

    def hits(self, logits: Tensor) -> Tensor:
        """Whether each row's likeliest draft is the answer's token."""
        chosen = logits.detach().gather(1, self.columns.clamp(min=0)[:, None])[:, 0]
        return (chosen == logits.detach().amax(1)) & (self.columns >= 0)

    def cross_entropy(self, log_probabilities: Tensor) -> Tensor:
        return -(log_probabilities * self.probabilities).sum(1) * (self.columns >= 0)


class Score(NamedTuple):
    loss: Tensor
    first_draft_accuracy: Tensor


def sharpen(logits: Tensor) -> Tensor:
    """Log-probabilities at TEMPERATURE."""
    return (logits / TEMPERATURE).log_softmax(1)


def weigh(losses: Tensor, hits: Tensor, kept: Tensor) -> Score:
    """A draft is worth something only when those before it hold."""
    hits = torch.zeros_like(kept).masked_scatter(kept, hits)
    discounts = torch.where(hits, 1.0, WEIGHT_AFTER_MISS).cumprod(1)
    weights = functional.pad(discounts[:, :-1], (1, 0), value=1.0)[kept]
    return Score((losses * weights).sum() / weights.sum(), hits[:, 0].float().mean())
