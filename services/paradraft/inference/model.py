"""A language model: embedding, decoder and output head."""

from collections.abc import Sequence

import torch
from torch import Tensor

from paradraft.core.sampling import GREEDY, Draw
from paradraft.kernels.backend import Backend, Span
from paradraft.models.sizes import count_weights
from paradraft.models.spec import ModelSpec
from paradraft.models.weights import LayerWeights, ModelWeights, is_finite


class LanguageModel:
    def __init__(
        self, weights: ModelWeights, config: ModelSpec, backend: Backend, num_blocks: int
    ) -> None:
        self.config = config
        self.backend = backend
        self.num_blocks = num_blocks
        self.num_weights = count_weights(config)
        embedding, is_on_gpu = weights.packed_embedding(), backend.device.type == "cuda"
        self._embedding = (
            embedding.to(backend.device) if isinstance(embedding, Tensor) else embedding
        )
        self._norm = backend.rms_norm(weights.final_norm(), config.norm_epsilon)
        # A GPU holds a tied head once. A CPU packs it, and then needs only some rows of the file.
        head = self._embedding if is_on_gpu and weights.is_tied() else weights.packed_head()
        self._head, self.weight_bytes = backend.head(head), head.nbytes
        del head
        self._decoder = backend.decoder(
            config, map(self._count, weights.layers(config)), num_blocks
        )
        with backend.working():  # so that the first request does not pay for touching new memory
            states, _ = self.forward([0], [Span([0], 0, 0, 1)])
            self.draw(states, [GREEDY])
            self._has_finite_head = is_finite(self.logits(torch.ones_like(states)))

    def forward(
        self, tokens: Sequence[int], spans: Sequence[Span], tap_layers: Sequence[int] = ()
    ) -> tuple[Tensor, Tensor]:
        """The final states and the tapped ones, as `Decoder.forward` gives them."""
        ids = self.backend.indices(tokens)
        embedded = self._embedding.index_select(0, ids).to(self.backend.dtype)
        return self._decoder.forward(embedded, spans, tap_layers)

    def mark_sound_rows(self, final_states: Tensor) -> Tensor:
        """False where the logits are NaN. A draw would pass over that, and give some token."""
        return final_states.sum(1).isfinite() & self._has_finite_head

    def logits(self, final_states: Tensor) -> Tensor:
        return self._head.logits(self._norm(final_states))

    def draw(self, final_states: Tensor, draws: Sequence[Draw]) -> Tensor:
        """What sampling from `logits` gives, sooner."""
        return self._head.draw(self._norm(final_states), draws)

    def _count(self, layer: LayerWeights) -> LayerWeights:
        self.weight_bytes += layer.matrix_bytes
        return layer
