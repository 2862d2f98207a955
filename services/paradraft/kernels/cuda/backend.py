"""The torch backend, with Triton's kernels and CUDA graphs for its decoders."""

from collections.abc import Iterable

from paradraft.kernels.backend import Decoder
from paradraft.kernels.cuda.decoder import GraphedDecoder
from paradraft.kernels.reference.backend import TorchBackend
from paradraft.models.spec import ModelSpec
from paradraft.models.weights import LayerWeights


class CudaBackend(TorchBackend):
    name = "Triton"

    def decoder(
        self, config: ModelSpec, layers: Iterable[LayerWeights], num_blocks: int
    ) -> Decoder:
        return GraphedDecoder(self, config, layers, num_blocks)
