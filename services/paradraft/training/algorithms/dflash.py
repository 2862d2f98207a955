"""DFlash. A causal block gives the same outputs a slot at a time, so its chains can stop early."""

from collections.abc import Sequence

import torch
from torch import Tensor

from paradraft.drafter.config import DrafterConfig
from paradraft.training.algorithms.network import Frozen, TrainableNetwork
from paradraft.training.chains import Chains
from paradraft.training.data.batches import Batch
from paradraft.training.modules import RMSNorm


class DFlash(TrainableNetwork):
    def __init__(self, config: DrafterConfig, frozen: Frozen) -> None:
        embedding_scale = frozen.embedding.float().square().mean().sqrt().item()
        super().__init__(config, frozen, branch_scale=frozen.loudness * embedding_scale)
        self._embedding_scale = embedding_scale
        self.hidden_norm = RMSNorm(config.decoder.hidden_size, config.decoder.norm_epsilon)

    def read_context(self, batch: Batch) -> Chains:
        """A chain's state is the outputs of a block that had to be run whole."""
        features = batch.features.to(self.frozen.head.dtype)
        context = self.hidden_norm(self._project_features(features))
        memories = [
            layer.self_attn.remember_context(context, batch.context) for layer in self.layers
        ]
        chains = Chains(batch, memories, context.new_empty(len(batch.last_rows), 0))
        if not self.config.is_causal:
            offsets = range(self.config.num_idle_slots + self.config.num_drafts)
            chains.states = torch.stack(self._run_slots(chains, offsets), dim=1)
            chains.memories = []
        return chains

    def draft(self, chains: Chains, step: int) -> Tensor:
        if not self.config.is_causal:
            return self.norm(chains.states[:, step])
        offset = self.config.num_idle_slots + step
        return self.norm(self._run_slots(chains, range(offset if step else 0, offset + 1))[0])

    def _run_slots(self, chains: Chains, offsets: Sequence[int]) -> list[Tensor]:
        """The outputs of those that are not idle."""
        anchors = chains.previous_tokens(0)
        masks = torch.full_like(anchors, self.config.mask_token or 0)
        slots = [
            (self.frozen.embedding[masks if offset else anchors], chains.rows(offset))
            for offset in offsets
        ]
        for layer, memory in zip(self.layers, chains.memories, strict=True):
            normed = [(hidden, layer.input_layernorm(hidden), rows) for hidden, rows in slots]
            for _, inputs, rows in normed:
                layer.self_attn.remember_slot(inputs, rows, memory)
            first_read = self.config.num_idle_slots if layer is self.layers[-1] else 0
            slots = [
                (layer(hidden, inputs, rows, memory), rows)
                for hidden, inputs, rows in normed
                if rows.offset >= first_read
            ]
        return [hidden for hidden, _ in slots]
