"""What the decoders on torch's tensors share: a pass over rows whose places are tensors too."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from paradraft.kernels.backend import Span, Spans, slots_of
from paradraft.kernels.rope import Rotation
from paradraft.models.spec import LayerSpec


class Batch(NamedTuple):
    """Where a pass's rows lie."""

    rotate: Rotation
    slots: Tensor
    attend: Callable[[Tensor, Tensor, Tensor, LayerSpec], Tensor]  # queries, keys, values


Pass = Callable[..., list[Tensor]]  # takes a Batch, and then tensors with as many rows


def places_of(spans: Sequence[Span]) -> tuple[list[int], list[int]]:
    """Each row's position, and its slot in the cache."""
    positions, slots = list[int](), list[int]()
    for blocks, start, position, num_rows, _ in spans:
        positions += range(position, position + num_rows)
        slots += slots_of(blocks, start, start + num_rows)
    return positions, slots


class CachingLayer(Protocol):
    def project_and_cache(self, rows: Tensor, batch: Batch) -> Tensor: ...


class PassDecoder(ABC):
    _layers: Sequence[CachingLayer]

    def forward(
        self,
        hidden: Tensor,
        spans: Spans,
        tap_layers: Sequence[int] = (),
        first_input: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        inputs = [hidden] if first_input is None else [hidden, first_input]
        streams, num_rows = self._execute(self._run_layers, spans, inputs), len(hidden)
        tapped = [streams[depth] for depth in tap_layers]
        taps = torch.stack(tapped, 1) if tapped else hidden.new_empty(num_rows, 0, hidden.shape[1])
        return streams[-1][:num_rows].clone(), taps[:num_rows]

    def store_context(self, context: Tensor, spans: Spans) -> None:
        self._execute(self._cache_everywhere, spans, [context])

    @abstractmethod
    def _execute(self, run: Pass, spans: Spans, inputs: list[Tensor]) -> list[Tensor]:
        """The results may have spare rows, and hold only until the next call."""

    @abstractmethod
    def _run_layers(
        self, batch: Batch, hidden: Tensor, first_input: Tensor | None = None
    ) -> list[Tensor]:
        """The residual stream at every depth."""

    def _cache_everywhere(self, batch: Batch, context: Tensor) -> list[Tensor]:
        for layer in self._layers:
            layer.project_and_cache(context, batch)
        return []
