"""DFlash2's layers, in which attention and MLP each lie between two convolutions along the block.

They are put together from what every backend has, so no kernel knows of them.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from paradraft.drafter.checkpoint import Checkpoint
from paradraft.kernels.backend import Backend, BlockCopy, Capacity, Decoder, Spans
from paradraft.models.layers import LayerWeights, Mlp, Projection
from paradraft.models.spec import ModelSpec


class ConvolvedDecoder:
    """A `Decoder` whose spans are blocks, all equally long."""

    def __init__(self, checkpoint: Checkpoint, backend: Backend, num_blocks: int) -> None:
        depths = range(checkpoint.config.decoder.num_layers)
        self._layers = [_Layer(checkpoint, depth, backend, num_blocks) for depth in depths]

    def forward(
        self,
        hidden: Tensor,
        spans: Spans,
        tap_layers: Sequence[int] = (),
        first_input: Tensor | None = None,
        layer_inputs: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        assert not tap_layers
        assert first_input is None
        for layer in self._layers:
            hidden = layer.forward(hidden, spans)
        return hidden, hidden.new_empty(len(hidden), 0, hidden.shape[1])

    def store_context(self, context: Tensor, spans: Spans) -> None:
        for layer in self._layers:
            layer.attention.store_context(context, spans)

    def copy_blocks(self, copies: Sequence[BlockCopy]) -> None:
        for layer in self._layers:
            layer.attention.copy_blocks(copies)


class _Layer:
    def __init__(
        self, checkpoint: Checkpoint, depth: int, backend: Backend, num_blocks: int
    ) -> None:
        spec, prefix = checkpoint.config.decoder, f"layers.{depth}."
        weights = checkpoint.layer(depth)
        assert weights.mlp
        self.attention = _load_attention(spec, depth, weights, backend, num_blocks)
        self._attention_norm = backend.rms_norm(weights.mixer_norm, spec.norm_epsilon)
        self._mlp_norm = backend.rms_norm(weights.mlp_norm, spec.norm_epsilon)
        self._gate, self._up, self._down = map(backend.linear, weights.mlp)
        self._around_attention = _Convolutions(checkpoint, f"{prefix}attention_conv", backend)
        self._around_mlp = _Convolutions(checkpoint, f"{prefix}mlp_conv", backend)

    def forward(self, hidden: Tensor, spans: Spans) -> Tensor:
        def attend(rows: Tensor) -> Tensor:
            return self.attention.forward(torch.zeros_like(rows), spans, first_input=rows)[0]

        hidden = hidden + self._around_attention(attend, self._attention_norm(hidden), len(spans))
        return hidden + self._around_mlp(self._mlp, self._mlp_norm(hidden), len(spans))

    def _mlp(self, rows: Tensor) -> Tensor:
        return self._down(functional.silu(self._gate(rows)) * self._up(rows))


def _load_attention(
    spec: ModelSpec, depth: int, weights: LayerWeights, backend: Backend, num_blocks: int
) -> Decoder:
    """A layer whose MLP is one unit of zeros, so that it adds only its attention."""
    zeros = weights.mlp_norm.new_zeros(1, spec.hidden_size)
    bare = replace(weights, mlp=Mlp(Projection(zeros), Projection(zeros), Projection(zeros.T)))
    alone = replace(spec, num_layers=1, layers=(replace(spec.layers[depth], mlp_width=1),))
    return backend.decoder(alone, [bare], Capacity(num_blocks))


class _Convolutions:
    """One before a function and one after it. The input adds to the kernels of both."""

    def __init__(self, checkpoint: Checkpoint, name: str, backend: Backend) -> None:
        sizes = checkpoint.config.dflash2
        assert sizes is not None
        base = checkpoint.tensors[f"{name}.base_kernel"].to(backend.device, backend.dtype)
        self._base = base.unflatten(2, (-1, sizes.conv_group_size))  # [2, lag, group, channel]
        projection = Projection(checkpoint.tensors[f"{name}.kernel_projection.weight"])
        self._project = backend.linear(projection)

    def __call__(self, inner: Callable[[Tensor], Tensor], rows: Tensor, num_spans: int) -> Tensor:
        kernels = self._base + self._project(rows).view(num_spans, -1, *self._base.shape[:3], 1)
        before, after = kernels.flatten(-2).unbind(2)
        return _convolve(inner(_convolve(rows, before)), after)


def _convolve(rows: Tensor, kernels: Tensor) -> Tensor:
    """`kernels` is [span, slot, lag, channel]. No slot reads one of another span."""
    slots = rows.view_as(kernels[:, :, 0])
    mixed = (slots * kernels[:, :, 0]).contiguous()
    for lag in range(1, kernels.shape[2]):
        mixed[:, lag:].addcmul_(slots[:, :-lag], kernels[:, lag:, lag])
    return mixed.flatten(0, 1)
