"""DSpark: DFlash's blocks and two more heads.

A token's Markov state is the sum of three: a projection of its embedding, so that a token which
training never met still gets a useful one, a trained row if it can be drafted, and its row in the
table that the run started from. They fold into a standard table on saving.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from paradraft.drafter.config import DrafterConfig
from paradraft.training.algorithms.dflash import DFlash
from paradraft.training.algorithms.network import Frozen
from paradraft.training.modules import Linear
from paradraft.training.objective import Lesson, Marks

CONFIDENCE_WEIGHT = 0.3

TABLE = "markov_head.markov_w1.weight"
_FOLDED = ("markov_projection.weight", "markov_rows.weight")


class DSpark(DFlash):
    def __init__(self, config: DrafterConfig, frozen: Frozen) -> None:
        super().__init__(config, frozen)
        hidden, rank = config.decoder.hidden_size, config.markov_rank
        self.markov_head, self.confidence_head = nn.ModuleDict(), nn.ModuleDict()
        if rank:
            self.markov_projection = Linear(hidden, rank, bias=False)
            self.markov_rows = nn.Embedding(1 + config.draft_vocab_size, rank, padding_idx=0)
            nn.init.zeros_(self.markov_rows.weight)
            # Training the whole table would cost as much as a layer does.
            table = nn.Embedding(config.decoder.vocab_size, rank).requires_grad_(False)
            self.markov_head["markov_w1"] = table
            self.markov_head["markov_w2"] = Linear(rank, config.draft_vocab_size, bias=False)
        if config.enable_confidence_head:
            num_inputs = hidden + rank * config.confidence_head_with_markov
            self.confidence_head["proj"] = Linear(num_inputs, 1)
        for parameter in [*self.markov_head.parameters(), *self.confidence_head.parameters()]:
            nn.init.zeros_(parameter)

    def logits(self, outputs: Tensor, previous_tokens: Tensor, scale: float = 1) -> Tensor:
        logits = super().logits(outputs, previous_tokens, scale)
        if not self.markov_head:
            return logits
        return logits + self.markov_head["markov_w2"](self._markov_states(previous_tokens) * scale)

    def confidence_logits(self, outputs: Tensor, previous_tokens: Tensor) -> Tensor:
        if self.config.confidence_head_with_markov:
            outputs = torch.cat([outputs, self._markov_states(previous_tokens)], dim=1)
        return self.confidence_head["proj"](outputs)[:, 0].float()

    @torch.no_grad()
    def standard_tensors(self) -> dict[str, Tensor]:
        tensors = super().standard_tensors()
        if self.markov_head:
            every_token = torch.arange(len(tensors[TABLE]), device=tensors[TABLE].device)
            tensors[TABLE] = self._markov_states(every_token)
        return {name: tensor for name, tensor in tensors.items() if name not in _FOLDED}

    def load_standard_tensors(self, tensors: dict[str, Tensor]) -> None:
        super().load_standard_tensors(dict.fromkeys(_FOLDED, torch.zeros(())) | tensors)

    def _mark(self, outputs: Tensor, previous_tokens: Tensor, lesson: Lesson) -> Marks:
        marks = super()._mark(outputs, previous_tokens, lesson)
        if not self.confidence_head:
            return marks
        misjudgement = functional.binary_cross_entropy_with_logits(
            self.confidence_logits(outputs, previous_tokens), marks.acceptance, reduction="none"
        )
        return marks._replace(losses=marks.losses + CONFIDENCE_WEIGHT * misjudgement)

    def _markov_states(self, tokens: Tensor) -> Tensor:
        embedded = self.frozen.embedding[tokens].float() / self._embedding_scale
        trained = self.markov_rows(self.column_of_token[tokens] + 1)
        return self.markov_projection(embedded) + trained + self.markov_head["markov_w1"](tokens)
