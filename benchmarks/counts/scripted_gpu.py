"""A GPU that computes nothing, so that Paradraft's real host code can run at full speed on a CPU.

Kernels and graphs return at once. Drafts follow a script by position, and the verifier agrees with
three tokens in four. No host work depends on a tensor's width, and here that would be computed for
real, so the model has Qwen3-8B's layers, taps and drafts, but narrow rows and a small vocabulary.
"""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from triton.runtime.interpreter import InterpretedFunction

from counts.meter import as_one, counting_uploads
from paradraft.bench.random_models import QWEN3_8B
from paradraft.drafter import graphed
from paradraft.kernels.cuda import decoder
from paradraft.kernels.cuda.backend import CudaBackend
from paradraft.kernels.cuda.graphs import Replay

SHAPE = QWEN3_8B | {"vocab_size": 1000, "hidden_size": 16, "intermediate_size": 16, "head_dim": 2}
AGREEMENT = 0.75
SCRIPT = np.random.default_rng(0).integers(1, SHAPE["vocab_size"], 2**16, dtype=np.int32)
# Roughly an A100's, so that the length controller decides as it would there.
STEP_SECONDS, SECONDS_PER_ROW, ROUND_SECONDS = 0.012, 4e-5, 0.002


class ScriptedGpu:
    def __init__(self, *, takes_time: bool) -> None:
        self.backend = CudaBackend(torch.device("cpu"), torch.bfloat16)
        self.takes_time = takes_time
        self._rng = np.random.default_rng(1)
        self._positions = np.zeros(1, int)  # of the latest pass's rows

    @contextmanager
    def installed(self) -> Iterator[None]:
        launch = as_one(self._launch, "launches", is_device=True)
        with ExitStack() as patches:
            patches.enter_context(counting_uploads())
            patches.enter_context(
                patch.object(InterpretedFunction, "run", lambda *a, **_: launch(*a))
            )
            for module, replay in ((decoder, self._run_pass), (graphed, self._run_round)):
                capture = partial(self._capture, replay)
                patches.enter_context(patch.object(module, "open_recorder", lambda _, c=capture: c))
            yield

    def verify(self, positions: NDArray[Any]) -> NDArray[Any]:
        """The token after each row."""
        if self.takes_time:
            _spin(STEP_SECONDS + SECONDS_PER_ROW * len(positions))
        others = self._rng.integers(1, SHAPE["vocab_size"], len(positions))
        return np.where(self._rng.random(len(positions)) < AGREEMENT, SCRIPT[positions + 1], others)

    def _launch(self, kernel: Any, *arguments: Any) -> None:
        if kernel.fn.__name__ == "_race_leaders":
            winners = arguments[2].numpy()
            winners[:] = self.verify(np.resize(self._positions, len(winners)))

    def _capture(self, replay: Any, work: Any) -> Replay:
        return as_one(
            partial(replay, work, cache(lambda: [*map(torch.zeros_like, work())])),
            "launches",
            is_device=True,
        )

    def _run_pass(self, work: Any, blank_results: Replay) -> list[Tensor]:
        return blank_results()

    def _run_round(self, work: Any, _: Replay) -> list[Tensor]:
        (batch, length), inputs = work.args, work.func.__self__._inputs.numpy()
        anchors = inputs[: batch * graphed.TABLE_FIELDS].reshape(batch, -1)[:, 2]
        tokens = SCRIPT[anchors[:, None] + 1 + np.arange(length)]
        chances = self._rng.uniform(2 * AGREEMENT - 1, 1, tokens.shape)
        if self.takes_time:
            _spin(ROUND_SECONDS)
        return [torch.from_numpy(np.stack([tokens, chances]))]

    def follow(self, model: Any) -> None:
        """So that it knows the rows of that verifier's passes, and its head takes no time."""
        self._positions = model._decoder._tables[0].numpy()
        blank = cache(lambda count: torch.zeros(count, SHAPE["vocab_size"]))
        project = as_one(lambda rows: blank(len(rows)), "operators", "launches", is_device=True)
        model._head._project = project


def _spin(seconds: float) -> None:
    """As CUDA waits."""
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        pass
