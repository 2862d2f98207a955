"""What training minimises."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from paradraft.training.batches import Batch
from paradraft.training.network import DSparkNetwork

# Both sides are sharpened alike, which favours the likeliest tokens and keeps the logits' scale.
TEMPERATURE = 0.6
WEIGHT_AFTER_MISS = 0.3
CONFIDENCE_WEIGHT = 0.3


class Score(NamedTuple):
    loss: Tensor
    accepted_length: Tensor  # tokens a step, had these blocks been verified against the answers


def score(network: DSparkNetwork, batch: Batch) -> Score:
    logits, confidence_logits = network(batch)
    token_ids = network.frozen.token_ids
    with torch.no_grad():
        rows, row_of_slot = batch.slot_rows.unique(return_inverse=True)
        teacher_logits = network.teacher_logits(batch.final_states[rows]).div_(TEMPERATURE)
        teacher = functional.embedding(row_of_slot, teacher_logits.softmax(-1))
        columns = torch.searchsorted(token_ids, batch.target_tokens).clamp(max=len(token_ids) - 1)
        in_vocabulary = token_ids[columns] == batch.target_tokens
        is_likeliest = logits.gather(-1, columns[..., None])[..., 0] == logits.amax(-1)
        hits = is_likeliest & in_vocabulary & batch.in_answer
        # A slot is worth something only when those before it hold.
        discounts = torch.where(hits, 1.0, WEIGHT_AFTER_MISS).cumprod(1)
        weights = functional.pad(discounts[:, :-1], (1, 0), value=1.0) * batch.in_answer

    cross_entropy = -((logits / TEMPERATURE).log_softmax(-1) * teacher).sum(-1)
    confidence_loss = functional.binary_cross_entropy_with_logits(
        confidence_logits.float(), hits.float(), reduction="none"
    )
    losses = cross_entropy * in_vocabulary + CONFIDENCE_WEIGHT * confidence_loss
    accepted_length = 1 + hits.cumprod(1).sum(1).float().mean()
    return Score((losses * weights).sum() / weights.sum(), accepted_length)
