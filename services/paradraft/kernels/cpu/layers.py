"""Layers that work row by row, on the C kernels."""

import ctypes
from collections.abc import Sequence

import torch
from torch import Tensor

from paradraft.core.sampling import Draw
from paradraft.kernels.cpu import library
from paradraft.kernels.cpu.machine import Machine, address_of, check_memory
from paradraft.models.layers import Projection

MAX_SCREENED_WIDTH = 4096  # beyond it, the error bounds are too loose to rule out enough tokens


class CLinear:
    def __init__(self, machine: Machine, matrix: library.Matrix) -> None:
        self._machine, self.matrix = machine, matrix

    def __call__(self, rows: Tensor) -> Tensor:
        machine, matrix, num_rows = self._machine, self.matrix, rows.shape[0]
        output = torch.empty(num_rows, matrix.num_outputs)
        source = address_of(rows, num_rows, matrix.num_inputs)
        machine.kernels.linear(machine.pool, matrix, source, output.data_ptr(), num_rows)
        return output


class CNorm:
    def __init__(self, machine: Machine, gain: Tensor, epsilon: float) -> None:
        self._machine, self._width, self._epsilon = machine, len(gain), epsilon
        self.gains = machine.arena.floats(gain)

    def __call__(self, rows: Tensor) -> Tensor:
        machine, shape = self._machine, (rows.shape[0], self._width)
        source, output = address_of(rows, *shape), torch.empty(shape)
        machine.kernels.rms_norm(
            machine.pool, source, self.gains, output.data_ptr(), *shape, self._epsilon
        )
        return output


class CHead:
    """csrc/head.h says how it draws."""

    def __init__(self, machine: Machine, projection: Projection) -> None:
        exact, weight = machine.arena.matrix(projection), projection.weight
        self._machine, self._exact = machine, CLinear(machine, exact)
        self._head = None  # blocks are as small as a rough copy
        if isinstance(weight, Tensor) and exact.num_inputs <= MAX_SCREENED_WIDTH:
            self._head = machine.arena.head(exact, weight)

    def logits(self, rows: Tensor) -> Tensor:
        return self._exact(rows)

    def draw(self, rows: Tensor, draws: Sequence[Draw]) -> Tensor:
        machine, num_rows = self._machine, len(draws)
        # These two cut-offs depend on the other logits.
        if self._head is None or any(draw.top_k or draw.top_p < 1 for draw in draws):
            return sample(machine, self.logits(rows), draws)
        source = address_of(rows, num_rows, self._exact.matrix.num_inputs)
        columns = (ctypes.c_int32 * num_rows)()
        status = machine.kernels.draw(
            machine.pool, self._head, source, num_rows, describe_draws(draws), columns
        )
        check_memory(status)
        return torch.frombuffer(columns, dtype=torch.int32)


def sample(
    machine: Machine, logits: Tensor, draws: Sequence[Draw], token_ids: Tensor | None = None
) -> Tensor:
    shape = len(draws), logits.shape[1]
    ids = None if token_ids is None else address_of(token_ids, shape[1], dtype=torch.int32)
    columns = (ctypes.c_int32 * len(draws))()
    status = machine.kernels.sample(
        machine.pool, address_of(logits, *shape), *shape, ids, describe_draws(draws), columns
    )
    check_memory(status)
    return torch.frombuffer(columns, dtype=torch.int32)


def describe_draws(draws: Sequence[Draw]) -> ctypes.Array[library.Draw]:
    return (library.Draw * len(draws))(*(library.Draw(*draw) for draw in draws))
