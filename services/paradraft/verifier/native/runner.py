"""Turns a step's chunks into one pass of the model, and keeps the states that it taps."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from paradraft.core.generation import Logprobs
from paradraft.core.sampling import GREEDY, Draw
from paradraft.inference.block_pool import BlockPool
from paradraft.inference.model import LanguageModel
from paradraft.kernels.backend import Backend
from paradraft.speculation.states import StateRows
from paradraft.verifier.native.chunk import Chunk
from paradraft.verifier.native.scoring import score_prompt
from paradraft.verifier.native.sequence import SequenceState
from paradraft.verifier.native.steering import Steering, steer
from paradraft.verifier.native.tap_cache import TapCache

_NO_LOGITS = Tensor()


class Verdict(NamedTuple):
    """A chunk's share of a pass."""

    logits: Tensor
    drawn: Sequence[int | None]  # None where the rules have yet to be applied
    prompt_logprobs: Sequence[Logprobs]
    is_broken: bool


class ModelRunner:
    def __init__(self, model: LanguageModel, pool: BlockPool) -> None:
        self.model, self._pool = model, pool
        self._taps = self._make_tap_cache(())

    @property
    def tapped_layers(self) -> tuple[int, ...]:
        return self._taps.layers

    def tap(self, layers: tuple[int, ...]) -> None:
        """Other layers than before start with an empty cache."""
        if layers != self._taps.layers:
            self._taps = self._make_tap_cache(())  # a GPU may have no room for both
            self._taps = self._make_tap_cache(layers)

    def run(self, chunks: list[Chunk], *, keeps_states: bool) -> list[Verdict]:
        """Runs every chunk in one pass, and draws the token after each anchor and draft token."""
        tokens: list[int] = []
        spans, drawing_rows = [], list[int]()
        for chunk in chunks:
            sequence, start, end, draft = chunk
            tokens += sequence.tokens[start:end]
            tokens += draft.tokens
            num_rows, num_draws = chunk.num_rows, chunk.num_draws
            num_unread = 0 if sequence.is_scoring_prompt else num_rows - num_draws
            spans.append(self._pool.begin_pass(sequence, start, num_rows, num_unread))
            drawing_rows += range(len(tokens) - num_draws, len(tokens))

        backend = self.model.backend
        with backend.working():
            if copies := self._pool.take_copies():
                self.model.copy_blocks(copies)
                self._taps.copy_blocks(copies)
            layers = self._taps.layers if keeps_states else ()
            states, taps = self.model.forward(tokens, spans, layers)
            self._taps.write(spans, taps if layers else None)
            is_partial = 0 < len(drawing_rows) < len(tokens)
            drawing = backend.look_up(states, drawing_rows) if is_partial else states
            draws, steerings = _plan_draws(chunks, backend)  # while a GPU runs the pass
            logits, columns = self._draw(drawing, chunks, draws, steerings)
        are_sound, found = self.model.read_back(states, columns)
        drawn = [None if draw is None else token for token, draw in zip(found, draws, strict=True)]

        verdicts, row, draw = [], 0, 0
        for chunk in chunks:
            own, end, scored = slice(draw, draw + chunk.num_draws), row + chunk.num_rows, []
            if chunk.sequence.is_scoring_prompt:
                scored = score_prompt(chunk, states[row:end], self.model)
            own_logits = logits[own] if chunk.needs_logits else _NO_LOGITS
            is_broken = not all(are_sound[row:end])
            verdicts.append(Verdict(own_logits, drawn[own], scored, is_broken))
            row, draw = end, own.stop
        return verdicts

    def read_states(
        self, sequence: SequenceState, layers: tuple[int, ...], start: int, end: int
    ) -> StateRows:
        return self._taps.read(sequence.blocks, layers, start, end)

    def _draw(
        self,
        states: Tensor,
        chunks: list[Chunk],
        planned: list[Draw | None],
        steerings: dict[int, Steering],
    ) -> tuple[Tensor, Tensor | None]:
        """The logits, if a chunk needs them, and the tokens, if there are any."""
        if not (draws := [GREEDY if draw is None else draw for draw in planned]):
            return _NO_LOGITS, None
        if not any(chunk.needs_logits for chunk in chunks):
            return _NO_LOGITS, self.model.draw(states, draws)
        logits = self.model.logits(states)
        scores = steer(logits, steerings) if steerings else logits
        return logits, self.model.backend.sample(scores, draws)

    def _make_tap_cache(self, layers: tuple[int, ...]) -> TapCache:
        model = self.model
        return TapCache(layers, model.capacity.blocks, model.config.hidden_size, model.backend)


def _plan_draws(
    chunks: list[Chunk], backend: Backend
) -> tuple[list[Draw | None], dict[int, Steering]]:
    """Rules are followed along a whole draft only where a wait for each token would cost more."""
    draws, steerings = list[Draw | None](), dict[int, Steering]()
    for chunk in chunks:
        sequence, _, end, draft = chunk
        num_draws, sampling = chunk.num_draws, sequence.request.sampling
        num_ready = 0 if sequence.processor else num_draws
        if sequence.processor and num_draws and backend.runs_ahead:
            foreseen = sequence.processor.foresee(draft.tokens)
            steerings.update(enumerate(foreseen, len(draws)))
            num_ready = len(foreseen)
        draws += sampling.draws_from(end, num_ready)
        draws += [None] * (num_draws - num_ready)
    return draws, steerings
