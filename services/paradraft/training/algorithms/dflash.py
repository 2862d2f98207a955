"""DFlash. A causal block gives the same outputs a slot at a time, so its chains can stop early."""

import torch
from torch import Tensor

from paradraft.drafter.config import DrafterConfig
from paradraft.training.algorithms.network import Frozen, TrainableNetwork
from paradraft.training.chains import Chains
from paradraft.training.data.batches import Batch
from paradraft.training.modules import RMSNorm, root_mean_square


class DFlash(TrainableNetwork):
    def __init__(self, config: DrafterConfig, frozen: Frozen) -> None:
        embedding_scale = root_mean_square(frozen.embedding).item()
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
        num_idle = self.config.num_idle_slots
        if not self.config.is_causal:
            outputs = self._run_slots(chains, 0, num_idle + self.config.num_drafts)
            chains.states, chains.memories = outputs[:, num_idle:], []
        elif num_idle:
            self._run_slots(chains, 0, num_idle)
        return chains

    def draft(self, chains: Chains, step: int) -> Tensor:
        if not self.config.is_causal:
            return self.norm(chains.states[:, step])
        return self.norm(self._run_slots(chains, self.config.num_idle_slots + step, 1)[:, 0])

    def _run_slots(self, chains: Chains, offset: int, count: int) -> Tensor:
        """[chains, count, hidden_size]"""
        rows, anchors = chains.rows(offset, count), chains.previous_tokens(0)
        is_anchor = (rows.positions == rows.anchors).view(-1, count)
        tokens = torch.where(is_anchor, anchors[:, None], self.config.mask_token or 0)
        hidden = self.frozen.embedding[tokens.flatten()]
        for layer, memory in zip(self.layers, chains.memories, strict=True):
            inputs = layer.input_layernorm(hidden)
            layer.self_attn.remember_slots(inputs, rows, memory)
            # Nothing reads the last output of an idle slot.
            if layer is not self.layers[-1] or offset + count > self.config.num_idle_slots:
                hidden = layer(hidden, inputs, rows, memory)
        return hidden.unflatten(0, tokens.shape)
