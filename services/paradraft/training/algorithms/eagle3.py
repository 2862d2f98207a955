"""EAGLE-3, by training-time test: each step of a chain reads the network's own last output."""

import torch
from torch import Tensor, nn

from paradraft.drafter.config import DrafterConfig
from paradraft.training.algorithms.network import Frozen, Network
from paradraft.training.batches import Batch, Rows
from paradraft.training.layers import Memory, RMSNorm

Cache = list[list[list[Memory]]]  # by layer, then by the pass that made it, then by answer


class Eagle3(Network):
    def __init__(self, config: DrafterConfig, frozen: Frozen) -> None:
        super().__init__(config, frozen)
        epsilon = config.decoder.norm_epsilon
        self.layers[0].add_module("hidden_norm", RMSNorm(config.decoder.hidden_size, epsilon))
        self.input_norm = RMSNorm(config.feature_width, epsilon) if config.norm_before_fc else None
        num_tap_norms = len(config.tap_layers) if config.fc_norm else 0
        self.fc_norm = nn.ModuleList(
            RMSNorm(config.state_width, epsilon) for _ in range(num_tap_norms)
        )

    def forward(self, batch: Batch) -> Tensor:
        states, cache = self._run_context(batch)
        outputs = [self.norm(states)]
        for step, tokens in enumerate(batch.previous_tokens.unbind(1)[1:]):
            fed_back = outputs[-1] if self.config.norm_output else states
            states = self._run_chains(fed_back, tokens, batch.chain_rows([step]), cache)
            outputs.append(self.norm(states))
        return torch.stack(outputs, dim=1)[batch.kept]

    def _run_context(self, batch: Batch) -> tuple[Tensor, Cache]:
        """Also returns the output of the row before each anchor, which is its first draft's."""
        rows = batch.context
        hidden, inputs = self._enter(self._fuse(batch.features), batch.next_tokens)
        cache: Cache = []
        for depth, layer in enumerate(self.layers):
            inputs = layer.input_layernorm(hidden) if depth else inputs
            cache.append([layer.self_attn.remember(inputs, rows)])
            if layer is self.layers[-1]:  # nothing reads the other rows' outputs
                hidden, inputs = hidden[batch.last_rows], inputs[batch.last_rows]
                rows = batch.chain_rows([-1])
            hidden = layer(hidden, inputs, rows, cache[depth])
        return hidden, cache

    def _run_chains(self, states: Tensor, tokens: Tensor, rows: Rows, cache: Cache) -> Tensor:
        hidden, inputs = self._enter(states, tokens)
        for depth, layer in enumerate(self.layers):
            inputs = layer.input_layernorm(hidden) if depth else inputs
            cache[depth].append(layer.self_attn.remember(inputs, rows))
            hidden = layer(hidden, inputs, rows, cache[depth])
        return hidden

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
