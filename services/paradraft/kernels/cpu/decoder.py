"""A stack of layers and its KV cache, on the C kernels."""

from array import array
from collections.abc import Iterable, Sequence
from functools import partial

import torch
from torch import Tensor

from paradraft.kernels.backend import BLOCK_SIZE, Spans
from paradraft.kernels.cpu import library
from paradraft.kernels.cpu.machine import Machine, address_of, check_memory
from paradraft.kernels.cpu.packing import Arena
from paradraft.kernels.rope import inverse_frequencies
from paradraft.models.spec import LayerSpec, ModelSpec
from paradraft.models.weights import LayerWeights

_WIDEST_PANEL = 32


class CDecoder:
    def __init__(
        self,
        machine: Machine,
        config: ModelSpec,
        layers: Iterable[LayerWeights],
        num_blocks: int,
        *,
        quantize: bool,
    ) -> None:
        self._machine = machine
        self._hidden_size = config.hidden_size
        self._num_blocks = num_blocks
        stack = [
            _describe_layer(machine.arena, weights, layer_spec, quantize=quantize)
            for weights, layer_spec in zip(layers, config.layers, strict=True)
        ]
        self._first_width = stack[0].qkv[0].num_inputs
        # Allocated last, so that the weights lie in one run of memory.
        cache = machine.arena.allocate(num_blocks * bytes_per_block(config))
        for layer, share in zip(
            stack, cache[: bytes_per_block(config)].chunk(config.num_layers), strict=True
        ):
            layer.cache = share.data_ptr()
        self.described = library.Decoder(
            layers=(library.Layer * config.num_layers)(*stack),
            inverse_frequencies=machine.arena.floats(
                inverse_frequencies(config.rope, cache.device)
            ),
            num_layers=config.num_layers,
            hidden_size=config.hidden_size,
            intermediate_size=config.intermediate_size,
            num_heads=config.num_heads,
            num_kv_heads=config.num_kv_heads,
            head_dim=config.head_dim,
            padded_head_dim=_padded_head_dim(config),
            cache_format=library.FP16 if config.may_round_cache else library.FP32,
            norm_epsilon=config.norm_epsilon,
            rope_magnitude=config.rope.magnitude,
        )

    def forward(
        self,
        hidden: Tensor,
        spans: Spans,
        tap_layers: Sequence[int] = (),
        first_input: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        batch, num_taps = self.describe_batch(spans), len(tap_layers)
        taps = torch.empty(batch.num_rows, num_taps, self._hidden_size)
        source = hidden if first_input is None else first_input
        source_address = address_of(source, batch.num_rows, self._first_width)
        status = self._machine.kernels.forward(
            self._machine.pool,
            self.described,
            batch,
            address_of(hidden, batch.num_rows, self._hidden_size),
            None if first_input is None else source_address,
            array("i", tap_layers).tobytes(),
            num_taps,
            taps.data_ptr(),
        )
        check_memory(status)
        return hidden, taps

    def store_context(self, context: Tensor, spans: Spans) -> None:
        machine, batch = self._machine, self.describe_batch(spans)
        rows = address_of(context, batch.num_rows, self._first_width)
        check_memory(machine.kernels.store_context(machine.pool, self.described, batch, rows))

    def describe_batch(self, spans: Spans, num_later_rows: int = 0) -> library.Batch:
        assert isinstance(spans, Sequence)
        fields, blocks, num_rows = array("i"), array("i"), 0
        for span in spans:
            room = len(span.blocks) * BLOCK_SIZE - num_later_rows
            if not 0 <= span.start < span.start + span.num_rows <= room:
                raise ValueError(f"{span} does not fit its blocks")
            fields.extend((span.num_rows, span.start, span.position, len(blocks), span.num_unread))
            blocks.fromlist([*span.blocks])
            num_rows += span.num_rows
        if min(blocks) < 0 or max(blocks) >= self._num_blocks:
            raise ValueError(f"a block lies outside the cache of {self._num_blocks}")
        return library.Batch(fields.tobytes(), blocks.tobytes(), len(spans), num_rows)


def _describe_layer(
    arena: Arena, weights: LayerWeights, layer_spec: LayerSpec, *, quantize: bool
) -> library.Layer:
    pack = partial(arena.matrix, quantize=quantize)
    return library.Layer(
        attention_norm=arena.floats(weights.attention_norm),
        query_norm=arena.floats(weights.query_norm),
        key_norm=arena.floats(weights.key_norm),
        mlp_norm=arena.floats(weights.mlp_norm),
        qkv=tuple(map(pack, weights.qkv)),
        output=pack(weights.output),
        gate=pack(weights.gate),
        up=pack(weights.up),
        down=pack(weights.down),
        window=layer_spec.window or 0,
        causal=layer_spec.causal,
        has_rope=layer_spec.has_rope,
    )


def bytes_per_block(config: ModelSpec) -> int:
    values_per_token = 2 * config.num_layers * config.num_kv_heads * _padded_head_dim(config)
    return BLOCK_SIZE * values_per_token * (2 if config.may_round_cache else 4)


def _padded_head_dim(config: ModelSpec) -> int:
    return config.head_dim + -config.head_dim % _WIDEST_PANEL
