"""The backend in plain torch: the kernels' reference, their fallback, and the base for CUDA."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from paradraft.core.sampling import Draw
from paradraft.kernels.backend import BLOCK_SIZE, Backend, ChainParts, Decoder, Head, RowFunction
from paradraft.kernels.reference.decoder import TorchDecoder
from paradraft.kernels.reference.sampling import row_probabilities, sample_rows, upload
from paradraft.models.spec import ModelSpec
from paradraft.models.weights import LayerWeights, Projection


class TorchBackend:
    name = "torch"
    is_bit_exact = False

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype

    def quantized(self) -> Backend:
        return self

    def head(self, weight: Tensor) -> Head:
        return _TorchHead(self.linear(Projection(weight)))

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

    def bytes_per_weight(self, stored: torch.dtype) -> int:
        return self.dtype.itemsize

    def bytes_per_head_weight(self, stored: torch.dtype, width: int, *, is_tied: bool) -> int:
        return 0 if is_tied and stored == self.dtype else self.dtype.itemsize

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

    def _place(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device, self.dtype)


class _TorchHead:
    def __init__(self, project: RowFunction) -> None:
        self._project = project

    def logits(self, rows: Tensor) -> Tensor:
        return self._project(rows)

    def draw(self, rows: Tensor, draws: Sequence[Draw]) -> Tensor:
        return sample_rows(self._project(rows), draws, None)
