"""The backend on the C kernels."""

import ctypes
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from copy import copy
from functools import partial

import torch
from torch import Tensor

from paradraft.nn import c_decoder, c_library
from paradraft.nn.backend import Backend, Decoder, Head, KernelSeconds, RowFunction
from paradraft.nn.c_machine import Machine, address_of, check_memory
from paradraft.nn.config import DecoderConfig
from paradraft.nn.weights import LayerWeights, Projection
from paradraft.sampling import Draw


class CBackend:
    device = torch.device("cpu")
    dtype = torch.float32
    is_bit_exact = True

    def __init__(self, instruction_set: str, num_threads: int) -> None:
        self.name = instruction_set
        self.machine = Machine(instruction_set, num_threads)
        self._quantizes = False

    def for_guessing(self) -> Backend:
        twin = copy(self)
        twin._quantizes = True
        return twin

    def linear(self, projection: Projection) -> RowFunction:
        matrix = self.machine.arena.matrix(projection, quantize=self._quantizes)
        return partial(_multiply, self.machine, matrix)

    def head(self, weight: Tensor) -> Head:
        return _ScreenedHead(self, weight)

    def rms_norm(self, gain: Tensor, epsilon: float) -> RowFunction:
        machine, gains, width = self.machine, self.machine.arena.floats(gain), len(gain)

        def normalize(rows: Tensor) -> Tensor:
            num_rows = rows.shape[0]
            output = torch.empty(num_rows, width)
            source, target = address_of(rows, num_rows, width), output.data_ptr()
            machine.kernels.rms_norm(machine.pool, source, gains, target, num_rows, width, epsilon)
            return output

        return normalize

    def decoder(
        self, config: DecoderConfig, layers: Iterable[LayerWeights], num_blocks: int
    ) -> Decoder:
        return c_decoder.CDecoder(
            self.machine, config, layers, num_blocks, quantize=self._quantizes
        )

    def bytes_per_block(self, config: DecoderConfig) -> int:
        return c_decoder.bytes_per_block(config)

    def indices(self, values: Sequence[int]) -> Tensor:
        return torch.tensor(values)

    def sample(
        self, logits: Tensor, draws: Sequence[Draw], token_ids: Tensor | None = None
    ) -> Tensor:
        num_rows, width = len(draws), logits.shape[1]
        columns = (ctypes.c_int32 * num_rows)()
        status = self.machine.kernels.sample(
            self.machine.pool,
            address_of(logits, num_rows, width),
            num_rows,
            width,
            None if token_ids is None else address_of(token_ids, width, dtype=torch.int32),
            _describe_draws(draws),
            columns,
        )
        check_memory(status)
        return torch.frombuffer(columns, dtype=torch.int32)

    def probabilities(self, logits: Tensor, draws: Sequence[Draw]) -> Tensor:
        shape = len(draws), logits.shape[1]
        source, output = address_of(logits, *shape), torch.empty(shape)
        status = self.machine.kernels.probabilities(
            self.machine.pool, source, *shape, _describe_draws(draws), output.data_ptr()
        )
        check_memory(status)
        return output

    def working(self) -> AbstractContextManager[None]:
        return self.machine

    def seconds(self) -> KernelSeconds:
        spent = self.machine.seconds
        matmuls = spent.decoder - spent.attention
        return KernelSeconds(matmuls, spent.attention, spent.linear, spent.sampling)


class _ScreenedHead:
    """csrc/head.h says how it draws."""

    def __init__(self, backend: CBackend, weight: Tensor) -> None:
        self._backend, self._machine = backend, backend.machine
        self._head, self._width = backend.machine.arena.head(weight), weight.shape[1]

    def logits(self, rows: Tensor) -> Tensor:
        return _multiply(self._machine, self._head.exact, rows)

    def draw(self, rows: Tensor, draws: Sequence[Draw]) -> Tensor:
        if any(draw.top_k or draw.top_p < 1 for draw in draws):  # these depend on the other logits
            return self._backend.sample(self.logits(rows), draws)
        source, columns = address_of(rows, len(draws), self._width), (ctypes.c_int32 * len(draws))()
        status = self._machine.kernels.draw(
            self._machine.pool, self._head, source, len(draws), _describe_draws(draws), columns
        )
        check_memory(status)
        return torch.frombuffer(columns, dtype=torch.int32)


def _multiply(machine: Machine, matrix: c_library.Matrix, rows: Tensor) -> Tensor:
    num_rows = rows.shape[0]
    output = torch.empty(num_rows, matrix.num_outputs)
    source = address_of(rows, num_rows, matrix.num_inputs)
    machine.kernels.linear(machine.pool, matrix, source, output.data_ptr(), num_rows)
    return output


def _describe_draws(draws: Sequence[Draw]) -> ctypes.Array[c_library.Draw]:
    return (c_library.Draw * len(draws))(*draws)
