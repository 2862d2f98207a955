"""Turns a step's chunks into one pass of the model, and keeps the states that it taps."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from paradraft.core.generation import Logprobs
from paradraft.inference.model import LanguageModel
from paradraft.kernels.backend import Span
from paradraft.speculation.interface import select_layers
from paradraft.verifier.native.scheduler import Chunk
from paradraft.verifier.native.scoring import score_prompt
from paradraft.verifier.native.sequence import SequenceState
from paradraft.verifier.native.tap_cache import TapCache

_NO_LOGITS = Tensor()


class Verdict(NamedTuple):
    """A chunk's share of a pass."""

    logits: Tensor
    drawn: Sequence[int]
    prompt_logprobs: Sequence[Logprobs]
    is_broken: bool


class ModelRunner:
    def __init__(self, model: LanguageModel) -> None:
        self.model = model
        self._taps = self._make_tap_cache(())

    @property
    def tapped_layers(self) -> tuple[int, ...]:
        return self._taps.layers

    def tap(self, layers: tuple[int, ...]) -> None:
        """Other layers than before start with an empty cache."""
        if layers != self._taps.layers:
            self._taps = self._make_tap_cache(layers)

    def run(self, chunks: list[Chunk]) -> list[Verdict]:
        """Runs every chunk in one pass, and draws the token after each anchor and draft token."""
        tokens: list[int] = []
        spans, drawing_rows, draws = [], [], []
        for chunk in chunks:
            sequence, start, end, draft = chunk
            tokens += sequence.tokens[start:end]
            tokens += draft.tokens
            num_unread = 0 if sequence.is_scoring_prompt else chunk.num_rows - chunk.num_draws
            spans.append(Span(sequence.blocks, start, start, chunk.num_rows, num_unread))
            for offset in range(chunk.num_draws):
                drawing_rows.append(len(tokens) - chunk.num_draws + offset)
                draws.append(sequence.first_draw_at(end + offset))

        backend = self.model.backend
        with backend.working():
            states, taps = self.model.forward(tokens, spans, self._taps.layers)
            drawing = (
                states[backend.indices(drawing_rows)] if 0 < len(draws) < len(tokens) else states
            )
            if any(chunk.needs_logits for chunk in chunks):
                logits = self.model.logits(drawing)
                drawn = backend.sample(logits, draws).tolist()
            else:
                logits, drawn = _NO_LOGITS, self.model.draw(drawing, draws) if draws else []
        self._taps.write(spans, taps)
        broken_rows = self.model.find_broken_rows(states)

        verdicts, row, draw = [], 0, 0
        for chunk in chunks:
            own, end, scored = slice(draw, draw + chunk.num_draws), row + chunk.num_rows, []
            if chunk.sequence.is_scoring_prompt:
                scored = score_prompt(chunk, states[row:end], self.model)
            is_broken = any(row <= at < end for at in broken_rows)
            verdicts.append(Verdict(logits[own], drawn[own], scored, is_broken))
            row, draw = end, own.stop
        return verdicts

    def read_states(
        self, sequence: SequenceState, layers: tuple[int, ...], start: int, end: int
    ) -> Tensor:
        return select_layers(
            self._taps.read(sequence.blocks, start, end), self._taps.layers, layers
        )

    def _make_tap_cache(self, layers: tuple[int, ...]) -> TapCache:
        model = self.model
        return TapCache(layers, model.num_blocks, model.config.hidden_size, model.backend.device)
