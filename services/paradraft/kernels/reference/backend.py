"""The backend in plain torch: the kernels' reference, their fallback, and the base for CUDA."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from paradraft.core.errors import UserError
from paradraft.core.sampling import Draw
from paradraft.kernels.backend import BLOCK_SIZE, Backend, ChainParts, Decoder, Head, RowFunction
from paradraft.kernels.reference.decoder import TorchDecoder
from paradraft.kernels.reference.sampling import row_probabilities, sample_rows
from paradraft.kernels.uploads import upload
from paradraft.models.spec import ModelSpec
from paradraft.models.tensors import BLOCK_TYPES
from paradraft.models.weights import DTYPES, LayerWeights, Projection, Weight, format_of


class TorchBackend:
    name = "torch"
    is_bit_exact = has_graphs = False

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype
        self.runs_ahead = device.type == "cuda"

    def quantized(self) -> Backend:
        return self

    def head(self, weight: Weight) -> Head:
        return _TorchHead(self.linear(Projection(weight)), self)

    def linear(self, projection: Projection) -> RowFunction:
        bias = None if projection.bias is None else self._place(projection.bias)
        return partial(functional.linear, weight=self._place(projection.weight), bias=bias)

    def rms_norm(self, gain: Tensor, epsilon: float) -> RowFunction:
        gain = self._place(gain)
        return partial(functional.rms_norm, normalized_shape=[len(gain)], weight=gain, eps=epsilon)

    def decoder(
        self, config: ModelSpec, layers: Iterable[LayerWeights], num_blocks: int
    ) -> Decoder:
        return TorchDecoder(self, config, layers, num_blocks)

    def fuse_chain(self, parts: ChainParts) -> None:
        return None

    def bytes_per_block(self, config: ModelSpec) -> int:
        values_per_token = 2 * config.num_layers * config.num_kv_heads * config.head_dim
        return BLOCK_SIZE * values_per_token * self.dtype.itemsize

    def bytes_per_weight(self, stored: str) -> float:
        self._check_format(stored)
        return self.dtype.itemsize

    def bytes_per_head_weight(self, stored: str, width: int, *, is_tied: bool) -> float:
        return 0 if is_tied and DTYPES.get(stored) == self.dtype else self.bytes_per_weight(stored)

    def indices(self, values: Sequence[int]) -> Tensor:
        return upload(values, self.device)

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

    def _place(self, weight: Weight) -> Tensor:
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
