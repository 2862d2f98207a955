"""What the algorithms share: an embedding, decoder layers with a cache, and a head."""

from abc import ABC, abstractmethod
from typing import cast

import torch
from torch import Tensor

from paradraft.drafter.checkpoint import EMBEDDING, Checkpoint
from paradraft.drafter.rows import ListedRows, NewRows
from paradraft.drafter.sampler import DraftSampler, Sampler
from paradraft.inference.model import place_table
from paradraft.kernels.backend import Backend, Capacity, Decoder, RowFunction
from paradraft.models.layers import Projection
from paradraft.speculation.interface import Draft

ROWS_AT_ONCE = 256  # of a softmax, whose copies in fp32 a graph would hold on to


class Network(ABC):
    def __init__(self, checkpoint: Checkpoint, backend: Backend, num_blocks: int) -> None:
        self.config = checkpoint.config
        self.backend = backend
        self._embedding = cast(Tensor, place_table(checkpoint.tensors[EMBEDDING], backend))
        self._fc = self._load_linear(checkpoint, "fc")
        self._norm = self._load_norm(checkpoint, "norm")
        self._head = self._load_linear(checkpoint, "lm_head")
        self._decoder = self._load_decoder(checkpoint, num_blocks)

    @abstractmethod
    def num_scratch_rows(self, num_drafts: int) -> int:
        """The room that `draft` needs after each sequence's context."""

    @abstractmethod
    def store_context(self, rows: NewRows) -> None: ...

    @abstractmethod
    def draft(self, rows: NewRows, sampler: Sampler, num_drafts: int) -> Tensor:
        """Stores the rows, and draws the tokens after each anchor. Returns their confidences.

        It awaits no result, and with padded rows it uploads nothing, so a graph can hold it.
        """

    def draft_in_one_call(
        self, rows: ListedRows, sampler: DraftSampler, num_drafts: int
    ) -> list[Draft] | None:
        """In place of `draft`, if the backend has a way."""
        return None

    def _draft_independently(self, logits: Tensor, sampler: Sampler, num_drafts: int) -> Tensor:
        sampler.draw(logits)
        return peak_probabilities(logits).view(-1, num_drafts)

    def _load_decoder(self, checkpoint: Checkpoint, num_blocks: int) -> Decoder:
        decoder = self.config.decoder
        layers = map(checkpoint.layer, range(decoder.num_layers))
        return self.backend.decoder(decoder, layers, Capacity(num_blocks))

    def _load_linear(self, checkpoint: Checkpoint, name: str) -> RowFunction:
        tensors = checkpoint.tensors
        return self.backend.linear(
            Projection(tensors[f"{name}.weight"], tensors.get(f"{name}.bias"))
        )

    def _load_norm(self, checkpoint: Checkpoint, name: str) -> RowFunction:
        gain = checkpoint.tensors[f"{name}.weight"]
        return self.backend.rms_norm(gain, self.config.decoder.norm_epsilon)


def peak_probabilities(logits: Tensor) -> Tensor:
    """Stands in for a confidence head."""
    if (num_rows := logits.shape[:-1].numel()) <= ROWS_AT_ONCE:
        return logits.softmax(-1, dtype=torch.float32).amax(-1)
    parts = logits.reshape(num_rows, -1).split(ROWS_AT_ONCE)
    return torch.cat([*map(peak_probabilities, parts)]).view(logits.shape[:-1])
