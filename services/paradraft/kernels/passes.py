"""What the decoders on torch's tensors share: a pass over rows whose places are tensors too."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from paradraft.kernels.backend import BlockCopy, Capacity, Span, Spans, slots_of
from paradraft.kernels.layers import AttentionMixer, Batch, Layer, Placer
from paradraft.kernels.rope import Rotation, rotation
from paradraft.kernels.uploads import upload
from paradraft.models.layers import LayerWeights
from paradraft.models.rope import Rope
from paradraft.models.spec import ModelSpec

Pass = Callable[..., list[Tensor]]  # takes a Batch, and then tensors with as many rows


def places_of(spans: Sequence[Span]) -> tuple[list[int], list[int]]:
    """Each row's position, and its slot in the cache."""
    positions, slots = list[int](), list[int]()
    for blocks, start, position, num_rows, _, _, _ in spans:
        positions += range(position, position + num_rows)
        slots += slots_of(blocks, start, start + num_rows)
    return positions, slots


def in_blocks_of(spans: Sequence[Span], slides: bool) -> Sequence[Span]:
    return [span.in_window_blocks() for span in spans] if slides else spans


class PassDecoder(ABC):
    def __init__(
        self, backend: Placer, config: ModelSpec, layers: Iterable[LayerWeights], capacity: Capacity
    ) -> None:
        self._backend, self._config, self._num_states = backend, config, capacity.states
        self._layers: list[Layer] = []
        for weights, spec in zip(layers, config.layers, strict=True):
            self._layers.append(Layer(backend, config, spec, weights, capacity, self._layers))
        self._kinds = sorted({*map(config.slides, config.attentions)}) or [False]  # of blocks

    def forward(
        self,
        hidden: Tensor,
        spans: Spans,
        tap_layers: Sequence[int] = (),
        first_input: Tensor | None = None,
        layer_inputs: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        inputs = [rows for rows in (hidden, first_input, layer_inputs) if rows is not None]
        streams, num_rows = self._execute(self._run_layers, spans, inputs), len(hidden)
        tapped = [streams[depth] for depth in tap_layers]
        taps = torch.stack(tapped, 1) if tapped else hidden.new_empty(num_rows, 0, hidden.shape[1])
        return streams[-1][:num_rows].clone(), taps[:num_rows]

    def store_context(self, context: Tensor, spans: Spans) -> None:
        self._execute(self._cache_everywhere, spans, [context])

    def copy_blocks(self, copies: Sequence[BlockCopy]) -> None:
        for slides in {copy.slides for copy in copies}:
            pairs = [copy[:2] for copy in copies if copy.slides == slides]
            sources, targets = upload(pairs, self._backend.device).T
            for layer in self._layers:
                if isinstance(mixer := layer.mixer, AttentionMixer) and mixer.owns(slides):
                    for cache in mixer.caches:
                        cache[targets] = cache[sources]

    @abstractmethod
    def _execute(self, run: Pass, spans: Spans, inputs: list[Tensor]) -> list[Tensor]:
        """The results may have spare rows, and hold only until the next call."""

    def _rotate_to(self, positions: Tensor) -> dict[Rope, Rotation]:
        return {rope: rotation(rope, positions, self._backend.dtype) for rope in self._config.ropes}

    def _run_layers(self, batch: Batch, hidden: Tensor, *others: Tensor) -> list[Tensor]:
        """The residual stream at every depth."""
        config, add_and_norm = self._config, self._backend.operations.add_and_norm
        width, streams, change = config.layer_input_width, list[Tensor](), None
        own_inputs = others[-1].split(width, dim=1) if width else [None] * config.num_layers
        for layer, own_input in zip(self._layers, own_inputs, strict=True):
            if streams or len(others) == bool(width):
                hidden, source = add_and_norm(hidden, change, layer.mixer_gain, config.norm_epsilon)
            else:
                source = others[0]
            streams.append(hidden)
            hidden, change = layer.forward(hidden, source, batch, own_input)
        return [*streams, hidden if change is None else hidden + change]

    def _cache_everywhere(self, batch: Batch, context: Tensor) -> list[Tensor]:
        for layer in self._layers:
            assert isinstance(layer.mixer, AttentionMixer)
            layer.mixer.project_and_cache(context, batch)
        return []
