"""The user's model: embedding, decoder and output head."""

import math
from collections.abc import Sequence

from torch import Tensor

from paradraft.core.sampling import GREEDY, Draw
from paradraft.kernels.backend import Backend, Span
from paradraft.models import weights
from paradraft.models.spec import ModelSpec


class LanguageModel:
    def __init__(
        self, files: weights.WeightFiles, config: ModelSpec, backend: Backend, num_blocks: int
    ) -> None:
        self.config = config
        self.backend = backend
        self.num_blocks = num_blocks
        embedding = weights.read_embedding(files, config)
        self.fingerprint = weights.fingerprint(files, config)
        self.num_weights = _count_weights(config)
        self.weight_bytes = self.num_weights * embedding.itemsize
        self._embedding = embedding.to(backend.device)
        gain = weights.read_final_norm(files, config)
        self._norm = backend.rms_norm(gain, config.norm_epsilon)
        head = weights.read_output_head(files, config)
        is_tied = config.tied_embeddings and head.equal(embedding)  # so that a GPU holds it once
        self._head = backend.head(self._embedding if is_tied else head)
        self._has_finite_head = weights.is_finite(head) and weights.is_finite(gain)
        layers = weights.read_layers(files, config)
        self._decoder = backend.decoder(config, layers, num_blocks)
        with backend.working():  # so that the first request does not pay for touching new memory
            self.draw(self.forward([0], [Span([0], 0, 0, 1)])[0], [GREEDY])

    def forward(
        self, tokens: Sequence[int], spans: Sequence[Span], tap_layers: Sequence[int] = ()
    ) -> tuple[Tensor, Tensor]:
        """The final states and the tapped ones, as `Decoder.forward` gives them."""
        ids = self.backend.indices(tokens)
        embedded = self._embedding.index_select(0, ids).to(self.backend.dtype)
        return self._decoder.forward(embedded, spans, tap_layers)

    def find_broken_rows(self, final_states: Tensor) -> list[int]:
        """Those whose logits are NaN. A draw would pass over that, and give some token."""
        if not self._has_finite_head:
            return list(range(len(final_states)))
        if math.isfinite(final_states.sum()):
            return []
        return (~final_states.isfinite().all(1)).nonzero()[:, 0].tolist()

    def logits(self, final_states: Tensor) -> Tensor:
        return self._head.logits(self._norm(final_states))

    def draw(self, final_states: Tensor, draws: Sequence[Draw]) -> list[int]:
        """What sampling from `logits` gives, sooner."""
        return self._head.draw(self._norm(final_states), draws).tolist()


def _count_weights(config: ModelSpec) -> int:
    """Those that a step multiplies by."""
    attention = 2 * (config.num_heads + config.num_kv_heads) * config.head_dim
    per_layer = attention + 3 * config.intermediate_size
    return config.hidden_size * (config.num_layers * per_layer + config.vocab_size)
