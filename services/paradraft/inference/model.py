"""A language model: embedding, decoder and output head."""

from collections.abc import Sequence

import torch
from torch import Tensor

from paradraft.core.sampling import GREEDY, Draw
from paradraft.kernels.backend import (
    BLOCK_SIZE,
    Backend,
    BlockCopy,
    Capacity,
    Span,
    StateUse,
    blocks_for,
)
from paradraft.models.layers import Projection, Weight
from paradraft.models.shapes import LAYER_NORM, LAYER_PROJECTION, LAYER_TABLE
from paradraft.models.sizes import count_weights
from paradraft.models.spec import ModelSpec
from paradraft.models.weights import ModelWeights, is_finite

SUPPRESSION = -1e4  # of a token's logit


class LanguageModel:
    def __init__(
        self, weights: ModelWeights, config: ModelSpec, backend: Backend, capacity: Capacity
    ) -> None:
        self.config = config
        self.backend = backend
        self.capacity = capacity
        self.num_weights = count_weights(config)
        self._embedding = place_table(weights.packed_embedding(), backend)
        self._layer_inputs = (
            _LayerInputs(weights, config, backend) if config.layer_input_width else None
        )
        self._norm = backend.rms_norm(weights.final_norm(), config.norm_epsilon)
        # A GPU holds a tied head once. A CPU packs it, and then needs only some rows of the file.
        is_shared = backend.device.type == "cuda" and weights.is_tied()
        head = self._embedding if is_shared else weights.packed_head()
        self._head, head_bytes = backend.head(_describe_head(head, config)), head.nbytes
        del head
        self._decoder = backend.decoder(config, weights.layers(config), capacity)
        self.weight_bytes = head_bytes + round(weights.layer_bytes)  # that a step of one row reads
        with backend.working():  # so that the first request does not pay for touching new memory
            states, _ = self.read_alone([0])
            self.draw(states, [GREEDY])
            self._has_finite_head = is_finite(self.logits(torch.ones_like(states)))

    def forward(
        self, tokens: Sequence[int], spans: Sequence[Span], tap_layers: Sequence[int] = ()
    ) -> tuple[Tensor, Tensor]:
        """The final states and the tapped ones, as `Decoder.forward` gives them."""
        embedded = self.backend.look_up(self._embedding, tokens)
        if (scale := self.config.embedding_scale) != 1:
            embedded *= scale
        layer_inputs = self._layer_inputs(tokens, embedded) if self._layer_inputs else None
        return self._decoder.forward(embedded, spans, tap_layers, layer_inputs=layer_inputs)

    def copy_blocks(self, copies: Sequence[BlockCopy]) -> None:
        self._decoder.copy_blocks(copies)

    def read_alone(
        self, tokens: Sequence[int], tap_layers: Sequence[int] = ()
    ) -> tuple[Tensor, Tensor]:
        """The same for a whole text. It writes over whatever the cache holds."""
        blocks, num_in_ring = range(blocks_for(len(tokens))), self.capacity.window_blocks
        ring, step = [block % num_in_ring for block in blocks if num_in_ring], len(tokens)
        if 0 < num_in_ring < len(blocks):
            step = (num_in_ring - 1) * BLOCK_SIZE - self.config.cached_window
        passes = []
        for start in range(0, len(tokens), step):
            own, state = tokens[start : start + step], StateUse(0 if start else None)
            span = Span(blocks, start, start, len(own), 0, ring, state)
            passes.append(self.forward(own, [span], tap_layers))
        states, taps = map(torch.cat, zip(*passes, strict=True)) if len(passes) > 1 else passes[0]
        return states, taps

    def read_back(
        self, final_states: Tensor, drawn: Tensor | None
    ) -> tuple[Sequence[int], list[int]]:
        """Which rows' logits have no NaN, since a draw would pass over one; and the tokens."""
        are_sound, tokens = self.backend.read_back(final_states, drawn)
        return are_sound if self._has_finite_head else [False] * len(are_sound), tokens

    def logits(self, final_states: Tensor) -> Tensor:
        return self._head.logits(self._norm(final_states))

    def draw(self, final_states: Tensor, draws: Sequence[Draw]) -> Tensor:
        """What sampling from `logits` gives, sooner."""
        return self._head.draw(self._norm(final_states), draws)


class _LayerInputs:
    """Each layer's own embedding of a token: a table's row, and a projection of the usual one."""

    def __init__(self, weights: ModelWeights, config: ModelSpec, backend: Backend) -> None:
        self._width, self._look_up = config.layer_input_width, backend.look_up
        outputs, hidden = config.num_layers * self._width, config.hidden_size
        self._table = place_table(
            weights.read_packed(LAYER_TABLE, config.vocab_size, outputs), backend
        )
        self._project = backend.linear(
            Projection(weights.prepare(LAYER_PROJECTION, outputs, hidden))
        )
        self._norm = backend.rms_norm(weights.read(LAYER_NORM, self._width), config.norm_epsilon)

    def __call__(self, ids: Sequence[int], embedded: Tensor) -> Tensor:
        projected = self._project(embedded) * embedded.shape[1] ** -0.5
        normed = self._norm(projected.view(-1, self._width)).view_as(projected)
        listed = self._look_up(self._table, ids) * self._width**0.5
        return (normed + listed) * 0.5**0.5


def place_table(table: Weight, backend: Backend) -> Weight:
    return table.to(backend.device) if isinstance(table, Tensor) else table


def _describe_head(weight: Weight, config: ModelSpec) -> Projection:
    bias = None
    if config.suppressed_tokens:
        bias = torch.zeros(config.vocab_size)
        bias[[*config.suppressed_tokens]] = SUPPRESSION
    return Projection(weight, bias, config.logit_cap or 0)
