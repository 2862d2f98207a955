"""Runs a decoder's passes as CUDA graphs, padded to a few sizes.

On a CPU, under Triton's interpreter, the same buffers and padding are used without a graph.
"""

import gc
from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from functools import partial

import torch
from torch import Tensor

from paradraft.kernels.backend import BLOCK_SIZE, Backend, Decoder, Span
from paradraft.kernels.cuda.attention import TILE_FIELDS, attend, describe_tiles
from paradraft.kernels.reference.backend import TorchBackend
from paradraft.kernels.reference.decoder import Batch, Pass, TorchDecoder, places_of
from paradraft.kernels.rope import rotation
from paradraft.models.spec import ModelSpec
from paradraft.models.weights import LayerWeights

GRAPH_ROWS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256)  # beyond, launches hardly count
MAX_GRAPH_BLOCKS = 2**16

Replay = Callable[[], list[Tensor]]


class CudaBackend(TorchBackend):
    name = "Triton"

    def decoder(
        self, config: ModelSpec, layers: Iterable[LayerWeights], num_blocks: int
    ) -> Decoder:
        return GraphedDecoder(self, config, layers, num_blocks)


class GraphedDecoder(TorchDecoder):
    """A pass reads its layout from one array: positions, slots, tiles, and then blocks."""

    def __init__(
        self,
        backend: Backend,
        config: ModelSpec,
        layers: Iterable[LayerWeights],
        num_blocks: int,
    ) -> None:
        super().__init__(backend, config, layers, num_blocks + 1)
        self._spare_slot = num_blocks * BLOCK_SIZE  # padding writes there
        self._group = config.num_heads // config.num_kv_heads
        length = (2 + TILE_FIELDS) * GRAPH_ROWS[-1] + MAX_GRAPH_BLOCKS
        self._layout = torch.zeros(length, dtype=torch.long, device=backend.device)
        self._graphs: dict[tuple[str, int], tuple[list[Tensor], dict[int, Replay]]] = {}

    def _execute(self, run: Pass, spans: Sequence[Span], inputs: list[Tensor]) -> list[Tensor]:
        key, num_rows = (run.__name__, len(inputs)), len(inputs[0])
        if key not in self._graphs:  # all sizes at once, so that only a warm-up waits
            self._graphs[key] = self._capture_all(run, inputs)
        fits = num_rows <= GRAPH_ROWS[-1]
        size = GRAPH_ROWS[bisect_left(GRAPH_ROWS, num_rows)] if fits else num_rows
        layout = self._lay_out(spans, size)
        if not fits or len(layout) > len(self._layout):
            layout = layout if size == num_rows else self._lay_out(spans, num_rows)
            return self._run(run, layout, inputs)

        buffers, replays = self._graphs[key]
        self._layout[: len(layout)] = layout
        for buffer, rows in zip(buffers, inputs, strict=True):
            buffer[:num_rows] = rows
        return replays[size]()

    def _lay_out(self, spans: Sequence[Span], size: int) -> Tensor:
        positions, slots = places_of(spans)
        tiles, blocks = describe_tiles(spans, self._group)
        positions += [0] * (size - len(positions))
        slots += [self._spare_slot] * (size - len(slots))
        tiles += [0] * (TILE_FIELDS * size - len(tiles))
        return self._backend.indices([*positions, *slots, *tiles, *blocks])

    def _run(self, run: Pass, layout: Tensor, inputs: list[Tensor]) -> list[Tensor]:
        size = len(inputs[0])
        bounds = [size, 2 * size, (2 + TILE_FIELDS) * size]
        positions, slots, tiles, blocks = layout.tensor_split(bounds)
        rotate = rotation(self._rope, positions, self._backend.dtype)
        return run(Batch(rotate, slots, partial(attend, tiles, blocks)), *inputs)

    def _capture_all(
        self, run: Pass, inputs: list[Tensor]
    ) -> tuple[list[Tensor], dict[int, Replay]]:
        buffers = [rows.new_zeros(GRAPH_ROWS[-1], rows.shape[1]) for rows in inputs]
        capture = _Recorder().capture if self._layout.is_cuda else lambda work: work
        replays: dict[int, Replay] = {}
        for size in reversed(GRAPH_ROWS):  # the smaller ones then find room in the pool
            padding = self._lay_out([], size)
            self._layout[: len(padding)] = padding
            work = partial(self._run, run, self._layout, [buffer[:size] for buffer in buffers])
            replays[size] = capture(work)
        return buffers, replays


class _Recorder:
    """Its graphs share their memory, which takes one pool and one stream."""

    def __init__(self) -> None:
        gc.collect()  # to free an old graph during a capture would break it
        self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()

    def capture(self, work: Replay) -> Replay:
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            work()  # compiles and loads its kernels, which a capture must not
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
            results = work()

        def replay() -> list[Tensor]:
            graph.replay()
            return results

        return replay
