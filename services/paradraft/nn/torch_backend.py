"""The backend in plain torch: the kernels' reference, their fallback, and the path for CUDA."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from paradraft.nn.backend import BLOCK_SIZE, Decoder, RowFunction, Span, blocks_for, slots_of
from paradraft.nn.config import AttentionMask, DecoderConfig
from paradraft.nn.torch_sampling import row_probabilities, sample_row
from paradraft.nn.weights import LayerWeights, Projection
from paradraft.sampling import Draw


class TorchBackend:
    name = "torch"
    is_bit_exact = False

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype

    def linear(self, projection: Projection) -> RowFunction:
        bias = None if projection.bias is None else self._place(projection.bias)
        return partial(functional.linear, weight=self._place(projection.weight), bias=bias)

    def rms_norm(self, gain: Tensor, epsilon: float) -> RowFunction:
        gain = self._place(gain)
        return partial(functional.rms_norm, normalized_shape=[len(gain)], weight=gain, eps=epsilon)

    def decoder(
        self, config: DecoderConfig, layers: Iterable[LayerWeights], num_blocks: int
    ) -> Decoder:
        return TorchDecoder(
            [
                TorchLayer(self, config, weights, mask, num_blocks)
                for weights, mask in zip(layers, config.masks, strict=True)
            ]
        )

    def bytes_per_block(self, config: DecoderConfig) -> int:
        values_per_token = 2 * config.num_layers * config.num_kv_heads * config.head_dim
        return BLOCK_SIZE * values_per_token * self.dtype.itemsize

    def sample(
        self, logits: Tensor, draws: Sequence[Draw], token_ids: Tensor | None = None
    ) -> list[int]:
        rows = zip(logits, draws, strict=True)
        return torch.stack([sample_row(row, draw, token_ids) for row, draw in rows]).tolist()

    def probabilities(self, logits: Tensor, draws: Sequence[Draw]) -> Tensor:
        return torch.stack(list(map(row_probabilities, logits, draws)))

    def working(self) -> AbstractContextManager[None]:
        return nullcontext()

    def _place(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device, self.dtype)


class TorchBatch:
    """The spans as index tensors."""

    def __init__(self, spans: Sequence[Span], device: torch.device) -> None:
        self.spans = spans
        positions = [span.position + row for span in spans for row in range(span.num_rows)]
        slots = [slot for s in spans for slot in slots_of(s.blocks, s.start, s.start + s.num_rows)]
        self.positions = torch.tensor(positions, device=device)
        self.slots = torch.tensor(slots, device=device)
        self.blocks = [
            torch.tensor(span.blocks[: blocks_for(span.start + span.num_rows)], device=device)
            for span in spans
        ]


class TorchLayer:
    def __init__(
        self,
        backend: TorchBackend,
        config: DecoderConfig,
        weights: LayerWeights,
        mask: AttentionMask,
        num_blocks: int,
    ) -> None:
        def norm(gain: Tensor | None) -> RowFunction:
            return (lambda x: x) if gain is None else backend.rms_norm(gain, config.norm_epsilon)

        self._config = config
        self._mask = mask
        self._attention_norm, self._mlp_norm = norm(weights.attention_norm), norm(weights.mlp_norm)
        self._query_norm, self._key_norm = norm(weights.query_norm), norm(weights.key_norm)
        self._qkv, self._output = backend.linear(weights.qkv), backend.linear(weights.output)
        self._gate, self._up = backend.linear(weights.gate), backend.linear(weights.up)
        self._down = backend.linear(weights.down)
        shape = (2, num_blocks, BLOCK_SIZE, config.num_kv_heads, config.head_dim)
        self._keys, self._values = torch.empty(shape, device=backend.device, dtype=backend.dtype)

    def forward(self, hidden: Tensor, batch: TorchBatch, source: Tensor | None) -> Tensor:
        source = self._attention_norm(hidden) if source is None else source
        queries = self.project_and_cache(source, batch)
        queries_by_span = queries.split([span.num_rows for span in batch.spans])
        attended = list(map(self._attend, queries_by_span, batch.spans, batch.blocks))
        hidden = hidden + self._output(torch.cat(attended))
        normed = self._mlp_norm(hidden)
        return hidden + self._down(functional.silu(self._gate(normed)) * self._up(normed))

    def project_and_cache(self, rows: Tensor, batch: TorchBatch) -> Tensor:
        """Caches the rows' keys and values, and returns their queries."""
        config = self._config
        heads = self._qkv(rows).unflatten(1, (-1, config.head_dim))
        queries, keys, values = heads.split([config.num_heads, *2 * [config.num_kv_heads]], dim=1)
        keys = config.rope.rotate(self._key_norm(keys), batch.positions)
        self._keys.flatten(0, 1)[batch.slots] = keys
        self._values.flatten(0, 1)[batch.slots] = values
        return config.rope.rotate(self._query_norm(queries), batch.positions)

    def _attend(self, queries: Tensor, span: Span, blocks: Tensor) -> Tensor:
        end = span.start + span.num_rows
        places = torch.arange(end, device=queries.device)
        distance = places[span.start :, None] - places
        visible = distance < (self._mask.window or end)
        if self._mask.causal:
            visible &= distance >= 0
        keys, values = (cache[blocks].flatten(0, 1)[:end] for cache in (self._keys, self._values))
        queries, keys, values = (x.transpose(0, 1)[None] for x in (queries, keys, values))
        attended = functional.scaled_dot_product_attention(
            queries, keys, values, visible, enable_gqa=True
        )
        return attended[0].transpose(0, 1).flatten(1)


class TorchDecoder:
    def __init__(self, layers: list[TorchLayer]) -> None:
        self._layers = layers

    def forward(
        self,
        hidden: Tensor,
        spans: Sequence[Span],
        tap_layers: Sequence[int] = (),
        first_input: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        batch = TorchBatch(spans, hidden.device)
        taps = hidden.new_empty(len(hidden), len(tap_layers), hidden.shape[1])
        for depth in range(len(self._layers) + 1):
            if depth in tap_layers:
                taps[:, tap_layers.index(depth)] = hidden
            if depth < len(self._layers):
                hidden = self._layers[depth].forward(hidden, batch, None if depth else first_input)
        return hidden, taps

    def store_context(self, context: Tensor, spans: Sequence[Span]) -> None:
        batch = TorchBatch(spans, context.device)
        for layer in self._layers:
            layer.project_and_cache(context, batch)
