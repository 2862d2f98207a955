"""The backend in plain torch: the kernels' reference, their fallback, and the base for CUDA."""

import math
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from paradraft.core.errors import UserError
from paradraft.core.sampling import Draw
from paradraft.kernels.backend import (
    BLOCK_SIZE,
    Backend,
    Capacity,
    ChainParts,
    Decoder,
    Head,
    Indices,
    RowFunction,
    log_shape,
)
from paradraft.kernels.reference.decoder import TorchDecoder
from paradraft.kernels.reference.operations import OPERATIONS
from paradraft.kernels.reference.sampling import row_probabilities, sample_rows
from paradraft.kernels.uploads import upload
from paradraft.models.layers import DTYPES, LayerWeights, Projection, Weight, format_of
from paradraft.models.spec import ModelSpec
from paradraft.models.tensors import BLOCK_TYPES


class TorchBackend:
    name = "torch"
    is_bit_exact = has_graphs = False
    operations = OPERATIONS

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype
        self.runs_ahead = device.type == "cuda"

    def quantized(self) -> Backend:
        return self

    def head(self, projection: Projection) -> Head:
        return _TorchHead(self.linear(projection), self)

    def linear(self, projection: Projection) -> RowFunction:
        bias = None if projection.bias is None else self.place(projection.bias)
        product = partial(functional.linear, weight=self.place(projection.weight), bias=bias)
        if cap := projection.cap:
            return lambda rows: product(rows).div_(cap).tanh_().mul_(cap)
        return product

    def look_up(self, table: Weight, ids: Indices) -> Tensor:
        ids = ids if isinstance(ids, Tensor) else upload(ids, self.device)
        return table.index_select(0, ids).to(self.dtype)

    def take_in(self, states: Tensor) -> Tensor:
        return states.flatten(1).to(self.device, self.dtype).contiguous()

    def put_rows(self, table: Tensor, places: Sequence[int], activations: Tensor) -> None:
        table[upload(places, self.device)] = activations.to(table.dtype)

    def read_back(self, states: Tensor, drawn: Tensor | None) -> tuple[Sequence[int], list[int]]:
        found = torch.cat([states.sum(1).isfinite(), *([] if drawn is None else [drawn])]).tolist()
        return found[: len(states)], found[len(states) :]

    def rms_norm(self, gain: Tensor, epsilon: float) -> RowFunction:
        gain = self.place(gain)
        return partial(functional.rms_norm, normalized_shape=[len(gain)], weight=gain, eps=epsilon)

    def decoder(
        self, config: ModelSpec, layers: Iterable[LayerWeights], capacity: Capacity
    ) -> Decoder:
        return TorchDecoder(self, config, layers, capacity)

    def fuse_chain(self, parts: ChainParts) -> None:
        return None

    def unit_bytes(self, config: ModelSpec) -> Capacity:
        full, sliding = (
            sum(2 * one.num_kv_heads * one.head_dim for one in config.list_caches(sliding=kind))
            for kind in (False, True)
        )
        state = sum(
            one.key_dim * one.value_width + math.prod(log_shape(one)) for one in config.recurrents
        )
        per_value = BLOCK_SIZE * self.dtype.itemsize
        return Capacity(full * per_value, sliding * per_value, state * torch.float32.itemsize)

    def bytes_per_weight(self, stored: str) -> float:
        self._check_format(stored)
        return self.dtype.itemsize

    def bytes_per_head_weight(self, stored: str, width: int, *, is_tied: bool) -> float:
        return 0 if is_tied and DTYPES.get(stored) == self.dtype else self.bytes_per_weight(stored)

    def sample(
        self, logits: Tensor, draws: Sequence[Draw], token_ids: Tensor | None = None
    ) -> Tensor:
        return sample_rows(logits, draws, token_ids)

    def probabilities(self, logits: Tensor, draws: Sequence[Draw]) -> Tensor:
        return row_probabilities(logits, draws)

    def working(self) -> AbstractContextManager[None]:
        # Each thread has a current GPU of its own, where graphs and Triton's kernels run.
        return torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext()

    def seconds(self) -> None:
        return None

    def place(self, weight: Weight) -> Tensor:
        self._check_format(format_of(weight))
        return weight.to(self.dtype).to(self.device)

    def _check_format(self, stored: str) -> None:
        """Only fp32 holds the weights of blocks exactly."""
        if stored in BLOCK_TYPES and self.dtype != torch.float32:
            raise UserError(
                f"Weights in {stored} run only on --device cpu. A GPU needs the model in 16 bits."
            )


class _TorchHead:
    def __init__(self, project: RowFunction, backend: Backend) -> None:
        self._project, self._backend = project, backend

    def logits(self, rows: Tensor) -> Tensor:
        return self._project(rows)

    def draw(self, rows: Tensor, draws: Sequence[Draw]) -> Tensor:
        return self._backend.sample(self._project(rows), draws)
