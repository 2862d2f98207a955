"""EAGLE-3: one pass a token.

A row pairs the verifier's state at one position with the token after it, and predicts the token
after that. Beyond the context no such state exists, so each row takes the output of the one before.
"""

import torch
from torch import Tensor

from paradraft.drafter.algorithms.network import Network, peak_probabilities
from paradraft.drafter.checkpoint import Checkpoint
from paradraft.drafter.rows import ListedRows, NewRows
from paradraft.drafter.sampler import DraftSampler, Sampler
from paradraft.kernels.backend import Backend, ChainParts, FusedChain, Indices, Spans
from paradraft.speculation.interface import Draft


class Eagle3(Network):
    def __init__(self, checkpoint: Checkpoint, backend: Backend, num_blocks: int) -> None:
        super().__init__(checkpoint, backend, num_blocks)
        self._token_norm = self._load_norm(checkpoint, "layers.0.input_layernorm")
        self._state_norm = self._load_norm(checkpoint, "layers.0.hidden_norm")
        names = ["input_norm"] if self.config.norm_before_fc else []
        if self.config.fc_norm:
            names = [f"fc_norm.{tap}" for tap in range(len(self.config.tap_layers))]
        self._feature_norms = [self._load_norm(checkpoint, name) for name in names]
        self._fused = self._fuse_chain(checkpoint, backend)

    def _fuse_chain(self, checkpoint: Checkpoint, backend: Backend) -> FusedChain | None:
        parts = ChainParts(
            self._embedding,
            self._token_norm,
            self._state_norm,
            self._decoder,
            self._norm,
            self._head,
            checkpoint.token_ids,
            self.config.norm_before_residual,
            self.config.norm_output,
        )
        return backend.fuse_chain(parts)

    def num_scratch_rows(self, num_drafts: int) -> int:
        return num_drafts - 1

    def store_context(self, rows: NewRows) -> None:
        self._run(self._fuse(rows.features), rows.next_tokens, rows.spans)

    def draft_in_one_call(
        self, rows: ListedRows, sampler: DraftSampler, num_drafts: int
    ) -> list[Draft] | None:
        if not self._fused or sampler.wants_distributions:
            return None
        states = self._fuse(rows.features)
        return sampler.draw_chains(self._fused, states, rows.next_tokens, rows.spans, num_drafts)

    def draft(self, rows: NewRows, sampler: Sampler, num_drafts: int) -> Tensor:
        outputs = self._run(self._fuse(rows.features), rows.next_tokens, rows.spans)
        states = rows.take_last(outputs, 1)
        tokens: Indices = []
        chances = []
        for step in range(num_drafts):
            if step:
                states = self._run(states, tokens, rows.scratch(step - 1, 1))
            normed = self._norm(states)
            logits = self._head(normed)
            tokens = sampler.draw(logits)
            chances.append(peak_probabilities(logits))
            if self.config.norm_output:
                states = normed
        return torch.stack(chances, dim=1)

    def _fuse(self, features: Tensor) -> Tensor:
        if norms := self._feature_norms:
            parts = zip(norms, features.chunk(len(norms), dim=1), strict=True)
            features = torch.cat([norm(part.contiguous()) for norm, part in parts], dim=1)
        return self._fc(features)

    def _run(self, states: Tensor, tokens: Indices, spans: Spans) -> Tensor:
        normed = self._state_norm(states)
        embedded = self._token_norm(self.backend.look_up(self._embedding, tokens))
        residual = normed if self.config.norm_before_residual else states
        pairs = torch.cat([embedded, normed], dim=1)
        return self._decoder.forward(residual, spans, first_input=pairs)[0]
