"""P-EAGLE: after its first draft, a chain reads a learned mask in place of its last output."""

import torch
from torch import Tensor, nn

from paradraft.drafter.config import DrafterConfig
from paradraft.training.algorithms.eagle3 import Eagle3
from paradraft.training.algorithms.network import Frozen
from paradraft.training.chains import Chains


class PEagle(Eagle3):
    def __init__(self, config: DrafterConfig, frozen: Frozen) -> None:
        super().__init__(config, frozen)
        self.mask_hidden = nn.Parameter(torch.randn(1, 1, config.feature_width))
        self._scales["mask_hidden"] = 1 / frozen.feature_scales

    def _enter_step(self, chains: Chains, step: int) -> tuple[Tensor, Tensor]:
        state = self._fuse(self.mask_hidden[0] / self.frozen.feature_scales)
        hidden, inputs = self._enter(state, chains.going.new_tensor([self.config.mask_token]))
        return hidden.expand(len(chains.going), -1), inputs.expand(len(chains.going), -1)
