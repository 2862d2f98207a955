"""Decoder layers of fused kernels, whose passes run as CUDA graphs of a few sizes."""

from array import array
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from functools import partial

import torch
from torch import Tensor

from paradraft.kernels.backend import BLOCK_SIZE, Capacity, PaddedSpans, Span, Spans
from paradraft.kernels.cuda import recurrent
from paradraft.kernels.cuda.attention import attend, count_tile_rows
from paradraft.kernels.cuda.graphs import Replay, open_recorder
from paradraft.kernels.cuda.layout import (
    FIELDS_PER_ROW,
    Layout,
    lay_out_on_device,
    pack_layout,
    unpack_layout,
)
from paradraft.kernels.layers import Batch, Paging, Placer
from paradraft.kernels.passes import Pass, PassDecoder, in_blocks_of
from paradraft.kernels.uploads import upload_into
from paradraft.models.layers import LayerWeights
from paradraft.models.spec import ModelSpec

GRAPH_ROWS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 320, 384, 512, 640, 768, 1024)
MAX_GRAPH_BLOCKS = 2**16


class GraphedDecoder(PassDecoder):
    """Its graphs read a table for each kind of block, and then one for any recurrent states."""

    def __init__(
        self, backend: Placer, config: ModelSpec, layers: Iterable[LayerWeights], capacity: Capacity
    ) -> None:
        blocks, window_blocks, num_states = capacity
        super().__init__(
            backend, config, layers, Capacity(blocks + 1, window_blocks + 1, num_states)
        )
        self._spare_slots = blocks * BLOCK_SIZE, window_blocks * BLOCK_SIZE  # padding writes there
        self._tile_rows = {  # a tile must suit every layer that reads it
            kind: min(
                (count_tile_rows(a) for a in config.attentions if config.slides(a) == kind),
                default=1,
            )
            for kind in self._kinds
        }
        length = FIELDS_PER_ROW * GRAPH_ROWS[-1] + MAX_GRAPH_BLOCKS
        shape = len(self._kinds) + bool(num_states), length
        self._tables = torch.zeros(shape, dtype=torch.long, device=backend.device).unbind()
        self._graphs: dict[tuple[str, int], tuple[list[Tensor], dict[int, Replay]]] = {}

    def _execute(self, run: Pass, spans: Spans, inputs: list[Tensor]) -> list[Tensor]:
        if isinstance(spans, PaddedSpans):  # within a drafter's graph
            layout = lay_out_on_device(spans, self._tile_rows[False], self._spare_slots[False])
            return run(self._make_batch([layout], spans.table), *inputs)
        key, num_rows = (run.__name__, len(inputs)), len(inputs[0])
        if key not in self._graphs:  # all sizes at once, so that only a warm-up waits
            self._graphs[key] = self._capture_all(run, inputs)
        if num_rows > GRAPH_ROWS[-1] or sum(len(s.blocks) for s in spans) > MAX_GRAPH_BLOCKS:
            packed = self._pack(spans, num_rows)
            tables = [self._tables[0].new_empty(len(one)) for one in packed]
            _upload(tables, packed)
            return run(self._unpack(tables, num_rows), *inputs)

        size = GRAPH_ROWS[bisect_left(GRAPH_ROWS, num_rows)]
        _upload(self._tables, self._pack(spans, size))
        buffers, replays = self._graphs[key]
        for buffer, rows in zip(buffers, inputs, strict=True):
            buffer[:num_rows] = rows
        return replays[size]()

    def _pack(self, spans: Sequence[Span], size: int) -> list["array[int]"]:
        packed = [
            pack_layout(in_blocks_of(spans, kind), size, tile_rows, self._spare_slots[kind])
            for kind, tile_rows in self._tile_rows.items()
        ]
        if self._num_states:
            packed.append(recurrent.pack_spans(spans, size, self._num_states))
        return packed

    def _unpack(self, tables: Sequence[Tensor], size: int) -> Batch:
        layouts = [unpack_layout(table, size) for table in tables[: len(self._kinds)]]
        return self._make_batch(layouts, tables[-1][: size * recurrent.SPAN_FIELDS])

    def _make_batch(self, layouts: list[Layout], of_states: Tensor) -> Batch:
        positions = layouts[0].positions
        pagings = {
            kind: Paging(layout.slots, partial(attend, layout.tiles, layout.blocks))
            for kind, layout in zip(self._kinds, layouts, strict=True)
        }
        recur = partial(recurrent.recur, of_states)
        return Batch(positions, self._rotate_to(positions), pagings, recur)

    def _capture_all(
        self, run: Pass, inputs: list[Tensor]
    ) -> tuple[list[Tensor], dict[int, Replay]]:
        buffers = [rows.new_zeros(GRAPH_ROWS[-1], rows.shape[1]) for rows in inputs]
        shared = buffers[0].new_empty(0)  # or each graph would hold on to results of its own

        def work(size: int) -> list[Tensor]:
            if not (streams := run(self._unpack(self._tables, size), *(b[:size] for b in buffers))):
                return []
            results = shared.resize_(len(streams), *streams[0].shape)  # which never shrinks it
            return list(torch.stack(streams, out=results))

        capture = open_recorder(self._backend.device)
        replays: dict[int, Replay] = {}
        for size in reversed(GRAPH_ROWS):  # the smaller ones then find room
            _upload(self._tables, self._pack([], size))
            replays[size] = capture(partial(work, size))
        return buffers, replays


def _upload(tables: Sequence[Tensor], packed: list["array[int]"]) -> None:
    for table, values in zip(tables, packed, strict=True):
        upload_into(table, values)
