"""The user's model: embedding, decoder and output head."""

from collections.abc import Sequence

from torch import Tensor

from paradraft.nn import weights
from paradraft.nn.backend import Backend, Span
from paradraft.nn.config import DecoderConfig


class LanguageModel:
    def __init__(
        self, files: weights.WeightFiles, config: DecoderConfig, backend: Backend, num_blocks: int
    ) -> None:
        self.config = config
        self.backend = backend
        self.num_blocks = num_blocks
        embedding = weights.read_embedding(files, config)
        self.fingerprint = weights.fingerprint(embedding)
        self._embedding = embedding.to(backend.device)
        self._norm = backend.rms_norm(weights.read_final_norm(files, config), config.norm_epsilon)
        head = (
            self._embedding if config.tied_embeddings else weights.read_output_head(files, config)
        )
        self._head = backend.linear(weights.Projection(head))
        layers = weights.read_layers(files, config)
        self._decoder = backend.decoder(config, layers, num_blocks)
        with backend.working():  # so that the first request does not pay for touching new memory
            self.logits(self.forward([0], [Span([0], 0, 0, 1)])[0])

    def forward(
        self, tokens: Sequence[int], spans: Sequence[Span], tap_layers: Sequence[int] = ()
    ) -> tuple[Tensor, Tensor]:
        """The final states and the tapped ones, as `Decoder.forward` gives them."""
        ids = self.backend.indices(tokens)
        embedded = self._embedding.index_select(0, ids).to(self.backend.dtype)
        return self._decoder.forward(embedded, spans, tap_layers)

    def logits(self, final_states: Tensor) -> Tensor:
        return self._head(self._norm(final_states))
