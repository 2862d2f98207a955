"""EAGLE-3, by training-time test: each step of a chain reads the network's own last output."""

import torch
from torch import Tensor, nn

from paradraft.drafter.config import DrafterConfig
from paradraft.training.algorithms.network import Frozen, TrainableNetwork
from paradraft.training.chains import Chains
from paradraft.training.data.batches import Batch
from paradraft.training.modules import RMSNorm


class Eagle3(TrainableNetwork):
    def __init__(self, config: DrafterConfig, frozen: Frozen) -> None:
        super().__init__(config, frozen)
        epsilon = config.decoder.norm_epsilon
        self.layers[0].add_module("hidden_norm", RMSNorm(config.decoder.hidden_size, epsilon))
        self.input_norm = RMSNorm(config.feature_width, epsilon) if config.norm_before_fc else None
        num_tap_norms = len(config.tap_layers) if config.fc_norm else 0
        self.fc_norm = nn.ModuleList(
            RMSNorm(config.state_width, epsilon) for _ in range(num_tap_norms)
        )

    def read_context(self, batch: Batch) -> Chains:
        """A chain's state starts as the output of the row before its anchor."""
        rows, memories = batch.context, []
        chains = torch.arange(len(batch.last_rows), device=batch.last_rows.device)
        hidden, inputs = self._enter(self._fuse(batch.features), batch.next_tokens)
        for depth, layer in enumerate(self.layers):
            inputs = layer.input_layernorm(hidden) if depth else inputs
            memories.append(layer.self_attn.remember_context(inputs, rows))
            if layer is self.layers[-1]:  # nothing reads the other rows' outputs
                hidden, inputs = (
                    part.index_select(0, batch.last_rows) for part in (hidden, inputs)
                )
                rows = batch.chain_rows(chains, -1)
            hidden = layer(hidden, inputs, rows, memories[depth])
        for memory in memories[:-1]:
            memory.narrow_weights(batch.last_rows_by_answer(chains))
        return Chains(batch, memories, hidden)

    def draft(self, chains: Chains, step: int) -> Tensor:
        if step:
            hidden, inputs = self._enter_step(chains, step)
            rows = chains.rows(step - 1)
            for depth, (layer, memory) in enumerate(zip(self.layers, chains.memories, strict=True)):
                inputs = layer.input_layernorm(hidden) if depth else inputs
                layer.self_attn.remember_slots(inputs, rows, memory)
                hidden = layer(hidden, inputs, rows, memory)
            chains.states = hidden
        outputs = self.norm(chains.states)
        if self.config.norm_output:
            chains.states = outputs
        return outputs

    def _enter_step(self, chains: Chains, step: int) -> tuple[Tensor, Tensor]:
        return self._enter(chains.states, chains.previous_tokens(step))

    def _fuse(self, features: Tensor) -> Tensor:
        features = features.to(self.frozen.head.dtype)
        if self.input_norm:
            features = self.input_norm(features)
        if self.fc_norm:
            taps = zip(self.fc_norm, features.chunk(len(self.fc_norm), dim=1), strict=True)
            features = torch.cat([norm(tap) for norm, tap in taps], dim=1)
        return self._project_features(features)

    def _enter(self, states: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """The residual stream, and what the first layer's attention reads."""
        first = self.layers[0]
        normed = first.get_submodule("hidden_norm")(states)
        pairs = torch.cat([first.input_layernorm(self.frozen.embedding[tokens]), normed], dim=1)
        return (normed if self.config.norm_before_residual else states), pairs
