"""An answer's hidden states: from the store, or from the verifier again."""

from collections.abc import Sequence

from torch import Tensor
from tqdm import tqdm

from paradraft.core.errors import UserError
from paradraft.speculation.states import STATE_DTYPE
from paradraft.training.data.answer_store import AnswerStore
from paradraft.training.data.shard import Answer
from paradraft.training.verifiers import Verifier


class StateSource:
    def __init__(self, store: AnswerStore, verifier: Verifier, hidden_size: int) -> None:
        self._store = store
        self._verifier = verifier
        self._row_bytes = len(store.tap_layers) * hidden_size * STATE_DTYPE.itemsize

    def read(self, answer: Answer) -> Tensor:
        """[tokens - 1, taps, hidden_size]"""
        if (stored := self._store.read_states(answer)) is not None:
            return stored
        if not self._verifier.stays_loaded:
            raise UserError("Another run has deleted hidden states. Run this command again.")
        return next(self._verifier.compute_states([answer], self._store.tap_layers))

    def store_missing(self, answers: Sequence[Answer]) -> None:
        """As far as there is room."""
        missing = [answer for answer in answers if not self._store.has_states(answer)]
        sizes = [(len(answer.tokens) - 1) * self._row_bytes for answer in missing]
        self._store.make_room(sum(sizes))
        room, fitting = self._store.room, []
        for answer, num_bytes in zip(missing, sizes, strict=True):
            if num_bytes <= room:
                fitting.append(answer)
                room -= num_bytes
        computed = self._verifier.compute_states(fitting, self._store.tap_layers)
        try:
            for answer in tqdm(fitting, desc="Recomputing", unit="answer", disable=not fitting):
                self._store.add(answer, next(computed))
        finally:
            self._store.flush()
