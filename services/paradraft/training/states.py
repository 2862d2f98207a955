"""An answer's hidden states: from the store, or from the verifier again."""

from collections.abc import Sequence

from torch import Tensor
from tqdm import tqdm

from paradraft.nn.backend import Span, blocks_for
from paradraft.speculation.interface import STATE_DTYPE
from paradraft.training.answer_store import AnswerStore
from paradraft.training.shard import Answer
from paradraft.verifier.native.model import LanguageModel


class StateSource:
    def __init__(self, store: AnswerStore, model: LanguageModel) -> None:
        """Writes over the model's KV cache, so its engine is of no further use."""
        self._store = store
        self._model = model

    def read(self, answer: Answer) -> Tensor:
        """[tokens - 1, taps, hidden_size]"""
        stored = self._store.read_states(answer)
        return self._recompute(answer) if stored is None else stored

    def store_missing(self, answers: Sequence[Answer]) -> None:
        """As far as there is room."""
        row_bytes = (
            len(self._store.tap_layers) * self._model.config.hidden_size * STATE_DTYPE.itemsize
        )
        missing = [answer for answer in answers if not self._store.has_states(answer)]
        sizes = [(len(answer.tokens) - 1) * row_bytes for answer in missing]
        self._store.make_room(sum(sizes))
        room, fitting = self._store.room, []
        for answer, num_bytes in zip(missing, sizes, strict=True):
            if num_bytes <= room:
                fitting.append(answer)
                room -= num_bytes
        try:
            for answer in tqdm(fitting, desc="Recomputing", unit="answer", disable=not fitting):
                self._store.add(answer, self._recompute(answer))
        finally:
            self._store.flush()

    def _recompute(self, answer: Answer) -> Tensor:
        tokens = answer.tokens[:-1].tolist()
        span = Span(range(blocks_for(len(tokens))), 0, 0, len(tokens))
        with self._model.backend.working():
            _, states = self._model.forward(tokens, [span], self._store.tap_layers)
        return states.to("cpu", STATE_DTYPE)
