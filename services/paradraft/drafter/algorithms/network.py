"""What the four algorithms share: an embedding, decoder layers with a cache, and a head."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from paradraft.drafter.checkpoint import EMBEDDING, Checkpoint
from paradraft.nn.backend import Backend, RowFunction, Span
from paradraft.nn.weights import Projection, assemble_layer
from paradraft.sampling import Draw, Sampling
from paradraft.speculation.interface import Draft


class NewRows(NamedTuple):
    """Several sequences' new context, end to end. Each one's last next token is its anchor."""

    features: Tensor  # [rows, taps * the verifier's hidden size]
    next_tokens: list[int]
    spans: list[Span]

    @property
    def last_rows(self) -> list[int]:
        return [end - 1 for end in accumulate(span.num_rows for span in self.spans)]

    def scratch(self, offset: int, num_rows: int) -> list[Span]:
        """Rows at `offset` from each sequence's anchor. The next round writes over them."""
        return [
            Span(blocks, start + length + offset, position + length + offset, num_rows)
            for blocks, start, position, length in self.spans
        ]

    def draws(self, samplings: Sequence[Sampling], offsets: Sequence[int]) -> list[Draw]:
        """For the drafts at `offsets` of each sequence in turn."""
        return [
            sampling.draw_at(span.position + span.num_rows + 1 + offset)
            for span, sampling in zip(self.spans, samplings, strict=True)
            for offset in offsets
        ]


class Network(ABC):
    def __init__(self, checkpoint: Checkpoint, backend: Backend, num_blocks: int) -> None:
        self.config = checkpoint.config
        self.backend = backend
        self._token_ids = checkpoint.token_ids.to(backend.device, torch.int32)
        self._token_of_column: list[int] = checkpoint.token_ids.tolist()
        self._embedding = checkpoint.tensors[EMBEDDING].to(backend.device)
        self._fc = self._load_linear(checkpoint, "fc")
        self._norm = self._load_norm(checkpoint, "norm")
        self._head = self._load_linear(checkpoint, "lm_head")
        decoder = self.config.decoder
        layers = (
            assemble_layer(checkpoint.tensors, f"layers.{layer}.")
            for layer in range(decoder.num_layers)
        )
        self._decoder = backend.decoder(decoder, layers, num_blocks)

    @abstractmethod
    def num_scratch_rows(self, num_drafts: int) -> int:
        """The room that `draft` needs after each sequence's context."""

    @abstractmethod
    def store_context(self, rows: NewRows) -> None: ...

    @abstractmethod
    def draft(self, rows: NewRows, samplings: Sequence[Sampling], num_drafts: int) -> list[Draft]:
        """Stores the rows, and guesses the tokens after each anchor."""

    def _draft_independently(
        self, rows: NewRows, samplings: Sequence[Sampling], logits: Tensor
    ) -> list[Draft]:
        """`logits` holds equally many rows for each sequence in turn."""
        count = len(logits) // len(samplings)
        tokens = self._draw(logits, rows.draws(samplings, range(count)))
        chances = peak_probabilities(logits).tolist()
        starts = range(0, len(tokens), count)
        return [Draft(tokens[i : i + count], chances[i : i + count]) for i in starts]

    def _draw(self, logits: Tensor, draws: Sequence[Draw]) -> list[int]:
        """The verifier's ids, which are also what the embedding takes."""
        columns = self.backend.sample(logits, draws, self._token_ids)
        return [self._token_of_column[column] for column in columns]

    def _look_up(self, table: Tensor, indices: list[int]) -> Tensor:
        rows = table.index_select(0, torch.tensor(indices, device=self.backend.device))
        return rows.to(self.backend.dtype)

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
    return logits.softmax(-1, dtype=torch.float32).amax(-1)


def join_steps(tokens: list[list[int]], chances: Tensor) -> list[Draft]:
    """From tokens by step and sequence, and their chances by sequence and step."""
    by_sequence = zip(zip(*tokens, strict=True), chances.tolist(), strict=True)
    return [Draft(list(chain), row) for chain, row in by_sequence]
