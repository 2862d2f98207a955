"""Decoder layers with a paged KV cache, in plain torch."""

from collections.abc import Iterable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from paradraft.kernels.backend import BLOCK_SIZE, Backend, RowFunction, Span, Spans, blocks_for
from paradraft.kernels.passes import Batch, Pass, PassDecoder, places_of
from paradraft.kernels.rope import rotation
from paradraft.models.spec import LayerSpec, ModelSpec
from paradraft.models.weights import LayerWeights, join


class TorchLayer:
    def __init__(
        self,
        backend: Backend,
        config: ModelSpec,
        weights: LayerWeights,
        layer_spec: LayerSpec,
        num_blocks: int,
    ) -> None:
        def norm(gain: Tensor | None) -> RowFunction:
            return (lambda x: x) if gain is None else backend.rms_norm(gain, config.norm_epsilon)

        self._config = config
        self._spec = layer_spec
        self._attention_norm, self._mlp_norm = norm(weights.attention_norm), norm(weights.mlp_norm)
        self._query_norm, self._key_norm = norm(weights.query_norm), norm(weights.key_norm)
        self._qkv, self._output = backend.linear(join(weights.qkv)), backend.linear(weights.output)
        self._gate, self._up = backend.linear(weights.gate), backend.linear(weights.up)
        self._down = backend.linear(weights.down)
        shape = (2, num_blocks, BLOCK_SIZE, config.num_kv_heads, config.head_dim)
        self._keys, self._values = torch.empty(shape, device=backend.device, dtype=backend.dtype)

    def forward(self, hidden: Tensor, batch: Batch, source: Tensor | None) -> Tensor:
        source = self._attention_norm(hidden) if source is None else source
        queries = self._rotate(self._query_norm(self.project_and_cache(source, batch)), batch)
        hidden = hidden + self._output(batch.attend(queries, self._keys, self._values, self._spec))
        normed = self._mlp_norm(hidden)
        return hidden + self._down(functional.silu(self._gate(normed)) * self._up(normed))

    def project_and_cache(self, rows: Tensor, batch: Batch) -> Tensor:
        """Caches the rows' keys and values, and returns their raw queries."""
        config = self._config
        heads = self._qkv(rows).unflatten(1, (-1, config.head_dim))
        queries, keys, values = heads.split([config.num_heads, *2 * [config.num_kv_heads]], dim=1)
        keys = self._rotate(self._key_norm(keys), batch)
        self._keys.flatten(0, 1).index_copy_(0, batch.slots, keys)
        self._values.flatten(0, 1).index_copy_(0, batch.slots, values)
        return queries

    def _rotate(self, heads: Tensor, batch: Batch) -> Tensor:
        return batch.rotate(heads) if self._spec.has_rope else heads


class TorchDecoder(PassDecoder):
    def __init__(
        self,
        backend: Backend,
        config: ModelSpec,
        layers: Iterable[LayerWeights],
        num_blocks: int,
    ) -> None:
        self._backend = backend
        self._layers: list[TorchLayer] = [
            TorchLayer(backend, config, weights, layer_spec, num_blocks)
            for weights, layer_spec in zip(layers, config.layers, strict=True)
        ]
        self._rope = config.rope

    def _execute(self, run: Pass, spans: Spans, inputs: list[Tensor]) -> list[Tensor]:
        assert isinstance(spans, Sequence)
        backend = self._backend
        positions, slots = map(backend.indices, places_of(spans))
        tables = [backend.indices(s.blocks[: blocks_for(s.start + s.num_rows)]) for s in spans]
        rotate = rotation(self._rope, positions, backend.dtype)
        return run(Batch(rotate, slots, partial(_attend, spans, tables)), *inputs)

    def _run_layers(
        self, batch: Batch, hidden: Tensor, first_input: Tensor | None = None
    ) -> list[Tensor]:
        streams = [hidden]
        for depth, layer in enumerate(self._layers):
            streams.append(layer.forward(streams[-1], batch, None if depth else first_input))
        return streams


def _attend(
    spans: Sequence[Span],
    tables: list[Tensor],
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    layer_spec: LayerSpec,
) -> Tensor:
    attended, by_span = [], queries.split([span.num_rows for span in spans])
    for span, blocks, own_queries in zip(spans, tables, by_span, strict=True):
        end = span.start + span.num_rows
        places = torch.arange(end, device=queries.device)
        distance = places[span.start :, None] - places
        visible = distance < (layer_spec.window or end)
        if layer_spec.causal:
            visible &= distance >= 0
        own = own_queries, *(cache[blocks].flatten(0, 1)[:end] for cache in (keys, values))
        q, k, v = (heads.transpose(0, 1)[None] for heads in own)
        by_head = functional.scaled_dot_product_attention(q, k, v, visible, enable_gqa=True)
        attended.append(by_head[0].transpose(0, 1).flatten(1))
    return torch.cat(attended)
