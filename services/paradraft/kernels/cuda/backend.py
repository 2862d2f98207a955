"""The torch backend, with Triton's kernels and CUDA graphs."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from paradraft.core.sampling import Draw
from paradraft.kernels.backend import Capacity, Decoder
from paradraft.kernels.cuda import rowwise, sampling
from paradraft.kernels.cuda.decoder import GraphedDecoder
from paradraft.kernels.cuda.experts import multiply_experts
from paradraft.kernels.layers import Operations
from paradraft.kernels.reference.backend import TorchBackend
from paradraft.kernels.uploads import upload_into
from paradraft.models.layers import LayerWeights
from paradraft.models.spec import ModelSpec


class CudaBackend(TorchBackend):
    name = "Triton"
    has_graphs = True
    operations = Operations(
        rowwise.add_and_norm, rowwise.place_heads, rowwise.activate, multiply_experts
    )

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self.runs_ahead = True  # so that under Triton's interpreter it takes a GPU's paths

    def decoder(
        self, config: ModelSpec, layers: Iterable[LayerWeights], capacity: Capacity
    ) -> Decoder:
        return GraphedDecoder(self, config, layers, capacity)

    def sample(
        self, logits: Tensor, draws: Sequence[Draw], token_ids: Tensor | None = None
    ) -> Tensor:
        packed = logits.new_empty(len(draws) * sampling.DRAW_FIELDS, dtype=torch.long)
        upload_into(packed, sampling.pack_draws(draws))
        return sampling.sample(logits, packed, token_ids)
