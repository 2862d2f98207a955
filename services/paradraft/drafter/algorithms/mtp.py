"""Multi-token prediction: EAGLE's chain, through a layer that was trained with the model.

A row is one projection of a token's embedding and the model's normed final state before it.
"""

import torch
from torch import Tensor

from paradraft.drafter.algorithms.eagle3 import Eagle3
from paradraft.drafter.checkpoint import Checkpoint
from paradraft.drafter.rows import NewRows
from paradraft.kernels.backend import Backend, Indices, Spans


class Mtp(Eagle3):
    def __init__(self, checkpoint: Checkpoint, backend: Backend, num_blocks: int) -> None:
        super().__init__(checkpoint, backend, num_blocks)
        self._attention_norm = self._load_norm(checkpoint, "attention_norm")

    def store_context(self, rows: NewRows) -> None:
        inputs = self._join(self._fuse(rows.features), rows.next_tokens)
        self._decoder.store_context(self._attention_norm(inputs), rows.spans)

    def _fuse_chain(self, checkpoint: Checkpoint, backend: Backend) -> None:
        return None

    def _fuse(self, features: Tensor) -> Tensor:
        (models_final_norm,) = self._feature_norms
        return models_final_norm(features)

    def _run(self, states: Tensor, tokens: Indices, spans: Spans) -> Tensor:
        return self._decoder.forward(self._join(states, tokens), spans)[0]

    def _join(self, states: Tensor, tokens: Indices) -> Tensor:
        embedded = self._token_norm(self.backend.look_up(self._embedding, tokens))
        return self._fc(torch.cat([embedded, self._state_norm(states)], dim=1))
