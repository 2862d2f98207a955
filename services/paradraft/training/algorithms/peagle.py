"""P-EAGLE, by conditional drop-token sampling: ever fewer chains go on to each further draft."""

import random

import torch
from torch import Tensor, nn

from paradraft.drafter.config import DrafterConfig
from paradraft.training.algorithms.eagle3 import Eagle3
from paradraft.training.algorithms.network import Frozen, TrainableNetwork
from paradraft.training.data.batches import Batch, Chains
from paradraft.training.objective import Score


class PEagle(Eagle3):
    keep_ratio = 0.7
    least_share = 0.2

    def __init__(self, config: DrafterConfig, frozen: Frozen) -> None:
        super().__init__(config, frozen)
        self.mask_hidden = nn.Parameter(torch.randn(1, 1, config.feature_width))
        self._scales["mask_hidden"] = 1 / frozen.feature_scales

    def score(self, batch: Batch, progress: float) -> Score:
        return TrainableNetwork.score(
            self, batch, progress
        )  # one pass cannot wait to see what misses

    def choose_chains(self, anchors: range, rng: random.Random) -> Chains:
        """A draft is kept only if the one before it is, so a chain has no gaps."""
        chosen = list(super().choose_chains(anchors, rng))  # in random order
        chains = dict.fromkeys(chosen, 1)
        for depth in range(1, self.config.num_drafts):
            share = max(self.keep_ratio**depth, self.least_share)
            chains |= dict.fromkeys(chosen[: round(len(chosen) * share)], depth + 1)
        return chains

    def forward(self, batch: Batch) -> Tensor:
        first_outputs, cache = self._run_context(batch)
        is_mask = batch.kept.clone()
        is_mask[:, 0] = False
        rows = batch.chain_rows(range(-1, self.config.num_drafts - 1), is_mask)
        mask_state = self._fuse(self.mask_hidden[0] / self.frozen.feature_scales)
        tokens = torch.full_like(rows.positions, self.config.mask_token or 0)
        mask_outputs = self._run_chains(mask_state.expand(len(tokens), -1), tokens, rows, cache)

        outputs = first_outputs.new_zeros(*is_mask.shape, first_outputs.shape[1])
        outputs[:, 0], outputs[is_mask] = first_outputs, mask_outputs
        return self.norm(outputs[batch.kept])
