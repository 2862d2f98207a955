"""The backend on the C kernels."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from copy import copy

import torch
from torch import Tensor

from paradraft.core.sampling import Draw
from paradraft.kernels.backend import (
    Backend,
    Capacity,
    ChainParts,
    Decoder,
    FusedChain,
    Head,
    Indices,
    KernelSeconds,
    RowFunction,
)
from paradraft.kernels.cpu import decoder, described, layers, rows
from paradraft.kernels.cpu.chain import CChain
from paradraft.kernels.cpu.layouts import LAYOUTS
from paradraft.kernels.cpu.machine import Machine, address_of, check_memory
from paradraft.models.layers import LayerWeights, Projection, Weight
from paradraft.models.spec import ModelSpec


class CBackend:
    device = torch.device("cpu")
    dtype = torch.float32
    is_bit_exact = True
    runs_ahead = has_graphs = False

    def __init__(self, instruction_set: str, num_threads: int) -> None:
        self.name = instruction_set
        self.machine = Machine(instruction_set, num_threads)
        self._quantizes = False

    def quantized(self) -> Backend:
        twin = copy(self)
        twin._quantizes = True
        return twin

    def linear(self, projection: Projection) -> RowFunction:
        matrix = self.machine.arena.matrix(projection, quantize=self._quantizes)
        return layers.CLinear(self.machine, matrix)

    def head(self, projection: Projection) -> Head:
        return layers.CHead(self.machine, projection)

    def look_up(self, table: Weight, ids: Indices) -> Tensor:
        return rows.take_rows(table, ids.tolist() if isinstance(ids, Tensor) else ids)

    def take_in(self, states: Tensor) -> Tensor:
        return rows.take_rows(states if states.is_cpu else states.cpu(), range(states.shape[0]))

    def put_rows(self, table: Tensor, places: Sequence[int], activations: Tensor) -> None:
        rows.put_rows(table, places, activations)

    def read_back(self, states: Tensor, drawn: Tensor | None) -> tuple[Sequence[int], list[int]]:
        return rows.mark_finite_rows(states), [] if drawn is None else drawn.tolist()

    def rms_norm(self, gain: Tensor, epsilon: float) -> RowFunction:
        return layers.CNorm(self.machine, gain, epsilon)

    def fuse_chain(self, parts: ChainParts) -> FusedChain | None:
        return CChain(self.machine, parts) if self._quantizes else None  # it rounds the embedding

    def decoder(
        self, config: ModelSpec, layers: Iterable[LayerWeights], capacity: Capacity
    ) -> Decoder:
        return decoder.CDecoder(self.machine, config, layers, capacity, quantize=self._quantizes)

    def unit_bytes(self, config: ModelSpec) -> Capacity:
        return described.unit_bytes(config)

    def bytes_per_weight(self, stored: str) -> float:
        if stored in LAYOUTS:
            return LAYOUTS[stored].bytes_per_weight
        return 1 if self._quantizes else 2 if stored in ("BF16", "F16") else 4

    def bytes_per_head_weight(self, stored: str, width: int, *, is_tied: bool) -> float:
        has_rough_copy = stored not in LAYOUTS and width <= layers.MAX_SCREENED_WIDTH
        return self.bytes_per_weight(stored) + has_rough_copy

    def sample(
        self, logits: Tensor, draws: Sequence[Draw], token_ids: Tensor | None = None
    ) -> Tensor:
        return layers.sample(self.machine, logits, draws, token_ids)

    def probabilities(self, logits: Tensor, draws: Sequence[Draw]) -> Tensor:
        shape = len(draws), logits.shape[1]
        source, output = address_of(logits, *shape), torch.empty(shape)
        status = self.machine.kernels.probabilities(
            self.machine.pool, source, *shape, layers.describe_draws(draws), output.data_ptr()
        )
        check_memory(status)
        return output

    def working(self) -> AbstractContextManager[None]:
        return self.machine

    def seconds(self) -> KernelSeconds:
        spent = self.machine.seconds
        matmuls = spent.decoder - spent.attention
        return KernelSeconds(matmuls, spent.attention, spent.linear, spent.sampling)
