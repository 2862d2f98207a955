"""DSpark: DFlash's blocks, its two heads, and a loss in three parts.

The Markov table is built on the verifier's embedding, so that a token which training never met
still gets a useful row. That too folds into a standard table on saving.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from paradraft.drafter.config import DrafterConfig
from paradraft.training import objective
from paradraft.training.algorithms.dflash import DFlash
from paradraft.training.algorithms.network import Frozen
from paradraft.training.data.batches import Batch
from paradraft.training.layers import Linear
from paradraft.training.objective import Score

# The weight of the distance; cross-entropy has the rest. The distance is what acceptance depends
# on, but it has hardly any gradient until the drafter is roughly right.
FIRST_DISTANCE_WEIGHT, LAST_DISTANCE_WEIGHT = 0.0, 0.9
CONFIDENCE_WEIGHT = 0.3

_TABLE, _PROJECTION = "markov_head.markov_w1.weight", "markov_projection.weight"


class DSpark(DFlash):
    def __init__(self, config: DrafterConfig, frozen: Frozen) -> None:
        super().__init__(config, frozen)
        hidden, rank = config.decoder.hidden_size, config.markov_rank
        self.markov_head, self.confidence_head = nn.ModuleDict(), nn.ModuleDict()
        if rank:
            self.markov_projection = Linear(hidden, rank, bias=False)
            self.markov_head["markov_w1"] = nn.Embedding(config.decoder.vocab_size, rank)
            self.markov_head["markov_w2"] = Linear(rank, config.draft_vocab_size, bias=False)
        if config.enable_confidence_head:
            num_inputs = hidden + rank * config.confidence_head_with_markov
            self.confidence_head["proj"] = Linear(num_inputs, 1)
        for parameter in [*self.markov_head.parameters(), *self.confidence_head.parameters()]:
            nn.init.zeros_(parameter)

    def logits(self, outputs: Tensor, batch: Batch) -> Tensor:
        if not self.markov_head:
            return super().logits(outputs, batch)
        bias = self.markov_head["markov_w2"](self._markov_states(batch.previous_tokens[batch.kept]))
        return super().logits(outputs, batch) + bias

    def confidence_logits(self, outputs: Tensor, batch: Batch) -> Tensor:
        if self.config.confidence_head_with_markov:
            markov_states = self._markov_states(batch.previous_tokens[batch.kept])
            outputs = torch.cat([outputs, markov_states], dim=1)
        return self.confidence_head["proj"](outputs)[:, 0].float()

    def score(self, batch: Batch, progress: float) -> Score:
        outputs, lesson = self(batch), self._teach(batch)
        logits = self.logits(outputs, batch)
        log_probabilities, in_vocabulary = objective.sharpen(logits), lesson.columns >= 0
        distance = (log_probabilities.exp() - lesson.probabilities).abs().sum(1)
        weight = FIRST_DISTANCE_WEIGHT + progress * (LAST_DISTANCE_WEIGHT - FIRST_DISTANCE_WEIGHT)
        losses = (1 - weight) * lesson.cross_entropy(log_probabilities)
        losses = losses + weight * distance * in_vocabulary
        if self.confidence_head:
            acceptance = (1 - distance.detach().float() / 2).clamp(0, 1) * in_vocabulary
            losses = losses + CONFIDENCE_WEIGHT * functional.binary_cross_entropy_with_logits(
                self.confidence_logits(outputs, batch), acceptance, reduction="none"
            )
        return objective.weigh(losses, lesson.hits(logits), batch.kept)

    @torch.no_grad()
    def standard_tensors(self) -> dict[str, Tensor]:
        tensors = super().standard_tensors()
        if tensors.pop(_PROJECTION, None) is not None:
            every_token = torch.arange(len(tensors[_TABLE]), device=tensors[_TABLE].device)
            tensors[_TABLE] = self._markov_states(every_token)
        return tensors

    def load_standard_tensors(self, tensors: dict[str, Tensor]) -> None:
        super().load_standard_tensors({_PROJECTION: torch.zeros(()), **tensors})

    def _markov_states(self, tokens: Tensor) -> Tensor:
        embedded = self.frozen.embedding[tokens].float() / self._embedding_scale
        return self.markov_projection(embedded) + self.markov_head["markov_w1"](tokens)
