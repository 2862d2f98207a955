"""Records work as CUDA graphs."""

import gc
from collections.abc import Callable

import torch
from torch import Tensor

Replay = Callable[[], list[Tensor]]


def open_recorder(device: torch.device) -> Callable[[Replay], Replay]:
    """On a CPU, under Triton's interpreter, a replay does the work again."""
    return _Recorder().capture if device.type == "cuda" else lambda work: work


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
