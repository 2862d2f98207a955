"""A whole round as one CUDA graph: one copy in, one launch and one copy out, whatever the batch."""

from array import array
from bisect import bisect_left
from collections.abc import Sequence
from functools import partial
from itertools import product

import torch
from torch import Tensor

from paradraft.core.sampling import Draw
from paradraft.drafter.algorithms.network import Network
from paradraft.drafter.rows import PaddedRows
from paradraft.drafter.sampler import pack_drafts, read_drafts
from paradraft.kernels.backend import PaddedSpans, Span
from paradraft.kernels.cuda import sampling
from paradraft.kernels.cuda.graphs import Replay, open_recorder
from paradraft.kernels.uploads import upload_into
from paradraft.speculation.interface import Draft, DraftRequest
from paradraft.speculation.states import STATE_DTYPE, gather

BATCHES = (1, 2, 4, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256)
TABLE_FIELDS = 5  # those of PaddedSpans, and where the sequence's rows end


class GraphedRounds:
    """The graphs read one array: a table of the sequences, their tokens, draws, and then blocks."""

    def __init__(
        self, network: Network, token_ids: Tensor, block_size: int, num_blocks: int
    ) -> None:
        self._network, self._token_ids = network, token_ids
        self.max_rows = block_size + 1  # of a sequence: what its last draft can have added
        self._lengths = sorted({1, -(-block_size // 2), block_size})
        config, device = network.config, network.backend.device
        shape = BATCHES[-1] * self.max_rows, len(config.tap_layers), config.state_width
        self._states = torch.zeros(shape, dtype=STATE_DTYPE, device=device)
        length = sum(self._count_inputs(BATCHES[-1], block_size)) + num_blocks
        self._inputs = torch.zeros(length, dtype=torch.long, device=device)
        capture, self._replays = open_recorder(device), dict[tuple[int, int], Replay]()
        for size in product(reversed(BATCHES), reversed(self._lengths)):  # small ones reuse memory
            self._replays[size] = capture(partial(self._run, *size))

    def choose_length(self, requests: Sequence[DraftRequest], num_drafts: int) -> int | None:
        """That of the graph that can serve them, if one can."""
        if len(requests) > BATCHES[-1] or any(one.wants_distributions for one in requests):
            return None
        return next((length for length in self._lengths if length >= num_drafts), None)

    def draft(
        self, requests: Sequence[DraftRequest], spans: Sequence[Span], length: int
    ) -> list[Draft]:
        table, tokens, draws, blocks = list[int](), list[int](), list[Draw](), array("q")
        for request, (own_blocks, start, position, num_rows, _, _, _) in zip(
            requests, spans, strict=True
        ):
            tokens += request.context.next_tokens
            table += len(blocks), start + num_rows, position + num_rows, num_rows, len(tokens)
            blocks.extend(own_blocks)
            draws += request.sampling.draws_from(position + num_rows + 1, length)

        batch, packed = BATCHES[bisect_left(BATCHES, len(requests))], array("q")
        parts = array("q", table), array("q", tokens), sampling.pack_draws(draws)
        for part, size in zip(parts, self._count_inputs(batch, length), strict=True):
            packed += part + array("q", [0]) * (size - len(part))
        upload_into(self._inputs, packed + blocks)
        states = [request.context.states for request in requests]
        self._states[: len(tokens)].copy_(gather(states), non_blocking=True)
        (drafts,) = self._replays[batch, length]()
        return read_drafts(drafts, requests)

    def _count_inputs(self, batch: int, length: int) -> list[int]:
        return [batch * TABLE_FIELDS, batch * self.max_rows, batch * length * sampling.DRAW_FIELDS]

    def _run(self, batch: int, length: int) -> list[Tensor]:
        sizes = self._count_inputs(batch, length)
        table, tokens, draws, blocks = self._inputs.split([*sizes, len(self._inputs) - sum(sizes)])
        table = table.view(batch, TABLE_FIELDS)
        offsets = torch.arange(-self.max_rows, 0, device=table.device)
        order = (table[:, -1:] + offsets).clamp(min=0).flatten()  # padding repeats any other row
        rows = PaddedRows(
            self._states.index_select(0, order).flatten(1).to(self._network.backend.dtype),
            tokens.index_select(0, order),
            PaddedSpans(table, blocks, self.max_rows),
        )
        sampler = _PaddedSampler(draws.view(batch, length, -1), self._token_ids)
        confidences = self._network.draft(rows, sampler, length)
        return [pack_drafts(sampler.tokens, confidences)]


class _PaddedSampler:
    def __init__(self, draws: Tensor, token_ids: Tensor) -> None:
        self.tokens: list[Tensor] = []  # [sequences, count] from each draw
        self._draws, self._token_ids = draws, token_ids

    def draw(self, logits: Tensor) -> Tensor:
        first, count = sum(drawn.shape[1] for drawn in self.tokens), len(logits) // len(self._draws)
        columns = sampling.sample(logits, self._draws[:, first : first + count], self._token_ids)
        tokens = self._token_ids.index_select(0, columns)
        self.tokens.append(tokens.view(-1, count))
        return tokens

    def temperatures(self) -> Tensor:
        return sampling.read_temperatures(self._draws[:, 0])
