"""EAGLE-3, by training-time test: each step of a chain reads the network's own last output."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from paradraft.drafter.config import DrafterConfig
from paradraft.training import objective
from paradraft.training.algorithms.network import Frozen, TrainableNetwork
from paradraft.training.data.batches import Batch, Rows
from paradraft.training.layers import Memory, RMSNorm
from paradraft.training.objective import WEIGHT_AFTER_MISS, Score

Cache = list[list[list[Memory]]]  # by layer, then by the pass that made it, then by answer


class Eagle3(TrainableNetwork):
    max_anchors = 128  # its context passes through the layers, so there is more cost to share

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
        outputs = torch.cat(list(self._unroll(batch, batch.kept)))
        return outputs[_number(batch.kept.T).T[batch.kept]]

    def score(self, batch: Batch, progress: float) -> Score:
        """After a miss it drops chains at random, in place of weighing them all down.

        The loss is the same on average, and takes a third less work.
        """
        lesson, kept = self._teach(batch), batch.kept.clone()
        rows = _number(kept)
        chance = torch.Generator().manual_seed(int(batch.last_rows.sum()))  # so that runs resume
        is_spared = torch.rand(kept.shape, generator=chance).to(kept.device) < WEIGHT_AFTER_MISS
        losses, hits = [], torch.zeros_like(kept)
        for step, outputs in enumerate(self._unroll(batch, kept)):
            own = lesson.select(rows[kept[:, step], step])
            logits = self.logits(outputs, batch)
            losses.append(own.cross_entropy(objective.sharpen(logits)))
            hits[kept[:, step], step] = own.hits(logits)
            kept[:, step + 1 :] &= (hits | is_spared)[:, step, None]
        return Score(torch.cat(losses).mean(), hits[:, 0].float().mean())

    def _unroll(self, batch: Batch, kept: Tensor) -> Iterator[Tensor]:
        """Each step's normed outputs, for the chains that are `kept` when it is its turn."""
        states, cache = self._run_context(batch)
        yield (outputs := self.norm(states))
        for step in range(1, self.config.num_drafts):
            going, went = kept[:, step].clone(), kept[:, step - 1]
            if not going.any():
                return
            fed_back = (outputs if self.config.norm_output else states)[going[went]]
            rows = batch.chain_rows([step - 1], going[:, None])
            states = self._run_chains(fed_back, batch.previous_tokens[going, step], rows, cache)
            yield (outputs := self.norm(states))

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


def _number(kept: Tensor) -> Tensor:
    """Each kept entry's place among the kept ones, row by row."""
    return kept.flatten().cumsum(0).view(kept.shape) - 1
