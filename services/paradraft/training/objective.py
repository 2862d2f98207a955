"""What a drafter's logits are scored against, and the loss."""

from typing import NamedTuple

import torch
from torch import Tensor

# Both sides are sharpened alike, which favours the likeliest tokens and keeps the logits' scale.
TEMPERATURE = 0.6
NUM_TAUGHT = 16  # of the verifier's likeliest tokens. At that temperature the others hardly count
# Acceptance is what counts, but it has hardly any gradient until the drafter is roughly right.
# So cross-entropy has the weight exp(-FADE * acceptance), as in the LK loss.
FADE = 3.0


class Lesson(NamedTuple):
    """A row for each draft. Columns are places in the draft vocabulary."""

    columns: Tensor  # [rows, NUM_TAUGHT]
    probabilities: Tensor  # the verifier's for those columns, at TEMPERATURE
    answered: Tensor  # the column of the answer's token, or -1

    def select(self, rows: Tensor | tuple[Tensor, int]) -> "Lesson":
        return Lesson(*(part[rows] for part in self))


class Marks(NamedTuple):
    """Of each draft."""

    losses: Tensor
    hits: Tensor  # whether its likeliest token is the answer's
    acceptance: Tensor  # the chance that it holds when both sides are sampled


class Score(NamedTuple):
    loss: Tensor
    first_draft_accuracy: Tensor


def teach(logits: Tensor, answered: Tensor) -> Lesson:
    likeliest, columns = logits.topk(min(NUM_TAUGHT, logits.shape[1]), sorted=False)
    return Lesson(columns, (likeliest.float() / TEMPERATURE).softmax(1), answered)


def mark(sharpened_logits: Tensor, lesson: Lesson) -> Marks:
    """The drafts must share a position, since their mean acceptance weighs the loss."""
    log_probabilities = sharpened_logits.log_softmax(1).gather(1, lesson.columns).float()
    cross_entropy = -(log_probabilities * lesson.probabilities).sum(1)
    acceptance = torch.minimum(log_probabilities.exp(), lesson.probabilities).sum(1)
    distance = 2 * (1 - acceptance)
    losses = distance.lerp(cross_entropy, (-FADE * acceptance.detach().mean()).exp())

    logits, is_draftable = sharpened_logits.detach(), lesson.answered >= 0
    hits = logits.gather(1, lesson.answered.clamp(min=0)[:, None])[:, 0] == logits.amax(1)
    return Marks(*(part * is_draftable for part in (losses, hits, acceptance.detach())))
