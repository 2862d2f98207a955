"""Decoder layers of fused kernels, whose passes run as CUDA graphs of a few sizes."""

from bisect import bisect_left
from collections.abc import Iterable
from functools import partial

import torch
from torch import Tensor

from paradraft.kernels.backend import BLOCK_SIZE, Backend, PaddedSpans, Spans
from paradraft.kernels.cuda.attention import attend
from paradraft.kernels.cuda.graphs import Replay, open_recorder
from paradraft.kernels.cuda.layout import (
    FIELDS_PER_ROW,
    Layout,
    lay_out_on_device,
    pack_layout,
    unpack_layout,
)
from paradraft.kernels.cuda.rowwise import activate, add_and_norm, place_heads
from paradraft.kernels.passes import Batch, Pass, PassDecoder
from paradraft.kernels.rope import rotation
from paradraft.kernels.uploads import upload_into
from paradraft.models.spec import LayerSpec, ModelSpec
from paradraft.models.weights import LayerWeights, join

GRAPH_ROWS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 320, 384, 512, 640, 768, 1024)
MAX_GRAPH_BLOCKS = 2**16


class FusedLayer:
    def __init__(
        self,
        backend: Backend,
        config: ModelSpec,
        weights: LayerWeights,
        layer_spec: LayerSpec,
        num_blocks: int,
    ) -> None:
        def place(gain: Tensor) -> Tensor:
            return gain.to(backend.device, backend.dtype)

        self._spec, self._epsilon = layer_spec, config.norm_epsilon
        self.attention_gain, self._mlp_gain = place(weights.attention_norm), place(weights.mlp_norm)
        head_gains = [gain for gain in (weights.query_norm, weights.key_norm) if gain is not None]
        self._head_gains = place(torch.stack(head_gains)) if head_gains else None
        self._qkv, self._output = backend.linear(join(weights.qkv)), backend.linear(weights.output)
        self._gate_and_up = backend.linear(join([weights.gate, weights.up]))
        self._down = backend.linear(weights.down)
        shape = (2, num_blocks, BLOCK_SIZE, config.num_kv_heads, config.head_dim)
        self._keys, self._values = torch.empty(shape, device=backend.device, dtype=backend.dtype)

    def forward(self, hidden: Tensor, source: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """The stream after attention, and the MLP's output, which the next norm adds to it."""
        queries = self.project_and_cache(source, batch)
        attended = self._output(batch.attend(queries, self._keys, self._values, self._spec))
        hidden, normed = add_and_norm(hidden, attended, self._mlp_gain, self._epsilon)
        return hidden, self._down(activate(self._gate_and_up(normed)))

    def project_and_cache(self, rows: Tensor, batch: Batch) -> Tensor:
        return place_heads(
            self._qkv(rows),
            (self._keys, self._values),
            batch.slots,
            batch.rotate if self._spec.has_rope else None,
            self._head_gains,
            self._epsilon,
        )


class GraphedDecoder(PassDecoder):
    def __init__(
        self,
        backend: Backend,
        config: ModelSpec,
        layers: Iterable[LayerWeights],
        num_blocks: int,
    ) -> None:
        self._backend, self._rope, self._epsilon = backend, config.rope, config.norm_epsilon
        self._layers: list[FusedLayer] = [
            FusedLayer(backend, config, weights, layer_spec, num_blocks + 1)
            for weights, layer_spec in zip(layers, config.layers, strict=True)
        ]
        self._spare_slot = num_blocks * BLOCK_SIZE  # padding writes there
        self._group = config.num_heads // config.num_kv_heads
        length = FIELDS_PER_ROW * GRAPH_ROWS[-1] + MAX_GRAPH_BLOCKS
        self._layout = torch.zeros(length, dtype=torch.long, device=backend.device)
        self._graphs: dict[tuple[str, int], tuple[list[Tensor], dict[int, Replay]]] = {}

    def _run_layers(
        self, batch: Batch, hidden: Tensor, first_input: Tensor | None = None
    ) -> list[Tensor]:
        streams, change = list[Tensor](), None
        for layer in self._layers:
            if first_input is None or streams:
                hidden, source = add_and_norm(hidden, change, layer.attention_gain, self._epsilon)
            else:
                source = first_input
            streams.append(hidden)
            hidden, change = layer.forward(hidden, source, batch)
        return [*streams, hidden if change is None else hidden + change]

    def _execute(self, run: Pass, spans: Spans, inputs: list[Tensor]) -> list[Tensor]:
        if isinstance(spans, PaddedSpans):  # within the caller's graph
            return self._run(run, lay_out_on_device(spans, self._group, self._spare_slot), inputs)
        key, num_rows = (run.__name__, len(inputs)), len(inputs[0])
        if key not in self._graphs:  # all sizes at once, so that only a warm-up waits
            self._graphs[key] = self._capture_all(run, inputs)
        fits = num_rows <= GRAPH_ROWS[-1] and sum(len(s.blocks) for s in spans) <= MAX_GRAPH_BLOCKS
        size = GRAPH_ROWS[bisect_left(GRAPH_ROWS, num_rows)] if fits else num_rows
        packed = pack_layout(spans, size, self._group, self._spare_slot)
        upload_into(layout := self._layout if fits else self._layout.new_empty(len(packed)), packed)
        if not fits:
            return self._run(run, unpack_layout(layout, size), inputs)

        buffers, replays = self._graphs[key]
        for buffer, rows in zip(buffers, inputs, strict=True):
            buffer[:num_rows] = rows
        return replays[size]()

    def _run(self, run: Pass, layout: Layout, inputs: list[Tensor]) -> list[Tensor]:
        rotate = rotation(self._rope, layout.positions, self._backend.dtype)
        return run(
            Batch(rotate, layout.slots, partial(attend, layout.tiles, layout.blocks)), *inputs
        )

    def _capture_all(
        self, run: Pass, inputs: list[Tensor]
    ) -> tuple[list[Tensor], dict[int, Replay]]:
        buffers = [rows.new_zeros(GRAPH_ROWS[-1], rows.shape[1]) for rows in inputs]
        shared = buffers[0].new_empty(0)  # or each graph would hold on to results of its own

        def work(size: int) -> list[Tensor]:
            layout, own_inputs = unpack_layout(self._layout, size), [b[:size] for b in buffers]
            if not (streams := self._run(run, layout, own_inputs)):
                return []
            results = shared.resize_(len(streams), *streams[0].shape)  # which never shrinks it
            return list(torch.stack(streams, out=results))

        capture = open_recorder(self._layout.device)
        replays: dict[int, Replay] = {}
        for size in reversed(GRAPH_ROWS):  # the smaller ones then find room
            upload_into(self._layout, pack_layout([], size, self._group, self._spare_slot))
            replays[size] = capture(partial(work, size))
        return buffers, replays
