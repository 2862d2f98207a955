"""A stack of layers and its KV cache, on the C kernels."""

from array import array
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from paradraft.kernels.backend import BLOCK_SIZE, BlockCopy, Capacity, Span, Spans, describe_state
from paradraft.kernels.cpu import library
from paradraft.kernels.cpu.described import Describer, unit_bytes
from paradraft.kernels.cpu.machine import Machine, address_of, check_memory
from paradraft.models.layers import LayerWeights
from paradraft.models.spec import ModelSpec

_NO_STATE = 0, 0, 0, 0


class CDecoder:
    def __init__(
        self,
        machine: Machine,
        config: ModelSpec,
        layers: Iterable[LayerWeights],
        capacity: Capacity,
        *,
        quantize: bool,
    ) -> None:
        self._machine, self._capacity = machine, capacity
        self._hidden_size, self._has_states = config.hidden_size, bool(config.recurrents)
        self._slides = bool(config.cached_window)
        self._layer_inputs_width = config.num_layers * config.layer_input_width
        describer = Describer(machine.arena, config, quantize=quantize)
        stack = [describer.layer(*pair) for pair in zip(config.layers, layers, strict=True)]
        self._first_width = stack[0].inputs[0].num_inputs
        self.described = describer.decoder(stack, capacity)
        self._caches, self._unit_bytes = describer.caches, unit_bytes(config)

    def forward(
        self,
        hidden: Tensor,
        spans: Spans,
        tap_layers: Sequence[int] = (),
        first_input: Tensor | None = None,
        layer_inputs: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        batch, num_taps = self.describe_batch(spans), len(tap_layers)
        if self._layer_inputs_width:
            assert layer_inputs is not None
            batch.layer_inputs = address_of(layer_inputs, batch.num_rows, self._layer_inputs_width)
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

    def copy_blocks(self, copies: Sequence[BlockCopy]) -> None:
        for source, target, slides in copies:
            blocks = self._caches[slides].view(-1, self._unit_bytes[slides] or 1)
            if len(blocks):  # a model may have no layer of that kind
                blocks[target] = blocks[source]

    def describe_batch(self, spans: Spans, num_later_rows: int = 0) -> library.Batch:
        assert isinstance(spans, Sequence)
        fields, blocks, num_rows = array("i"), array("i"), 0
        num_blocks, num_window_blocks, num_states = self._capacity
        for span in spans:
            table = window_table = _add_table(blocks, span, num_later_rows, num_blocks)
            if self._slides:
                window_table = _add_table(blocks, span.in_window_blocks(), 0, num_window_blocks)
            fields.extend((span.num_rows, span.start, span.position, table, window_table))
            fields.append(span.num_unread)
            fields.extend(describe_state(span, num_states) if self._has_states else _NO_STATE)
            num_rows += span.num_rows
        return library.Batch(fields.tobytes(), blocks.tobytes(), None, len(spans), num_rows)


def _add_table(blocks: "array[int]", span: Span, num_later_rows: int, num_blocks: int) -> int:
    """Returns where it begins."""
    own = [*span.blocks]
    if not 0 <= span.start < span.start + span.num_rows <= len(own) * BLOCK_SIZE - num_later_rows:
        raise ValueError(f"{span} does not fit its blocks")
    if min(own) < 0 or max(own) >= num_blocks:
        raise ValueError(f"a block lies outside the cache of {num_blocks}")
    blocks.fromlist(own)
    return len(blocks) - len(own)
