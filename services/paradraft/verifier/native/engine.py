"""One step: schedule, verify, commit, draft. Plain decoding is a step with empty drafts."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
from typing import Protocol

from torch import Tensor

from paradraft.generation import Output, Request
from paradraft.nn.backend import Span
from paradraft.speculation.speculator import Speculator, Target
from paradraft.verifier.native.acceptance import accept
from paradraft.verifier.native.block_pool import BlockPool
from paradraft.verifier.native.model import LanguageModel
from paradraft.verifier.native.scheduler import Chunk, Scheduler
from paradraft.verifier.native.sequence import SequenceState
from paradraft.verifier.native.tap_cache import TapCache
from paradraft.verifier.stats import EngineStats


class Recorder(Protocol):
    """Subscribes to the hidden states of finished sequences."""

    @property
    def tap_layers(self) -> tuple[int, ...]: ...

    def record(self, sequence_id: int, tokens: Sequence[int], states: Tensor) -> None:
        """`states` is [tokens - 1, taps, hidden_size]: the last token was never run."""


class Engine:
    """Belongs to one thread, except for `validate` and the figures."""

    def __init__(
        self,
        model: LanguageModel,
        *,
        eos_tokens: frozenset[int],
        max_model_len: int,
        max_sequences: int,
        max_rows: int,
    ) -> None:
        self.model = model
        self.max_model_len = max_model_len
        self.stats = EngineStats()
        self.pool = BlockPool(model.num_blocks)
        self.scheduler = Scheduler(
            self.pool, self.stats, max_sequences=max_sequences, max_rows=max_rows
        )
        self.speculator: Speculator | None = None
        self.recorder: Recorder | None = None
        self._eos_tokens = eos_tokens
        self._sequences: dict[int, SequenceState] = {}
        self._drafter_layers: tuple[int, ...] = ()
        self._taps = self._make_tap_cache(())

    @property
    def num_unfinished(self) -> int:
        return len(self._sequences)

    def validate(self, request: Request) -> None:
        request.check(self.model.config.vocab_size, self.max_model_len)

    def add(self, sequence_id: int, request: Request) -> None:
        """Queues a request that passed `validate`, under an id that was never used before."""
        stop_tokens = frozenset() if request.ignore_eos else self._eos_tokens
        tokens = [*request.prompt, *request.generated]
        sequence = SequenceState(sequence_id, request, stop_tokens, tokens)
        self._sequences[sequence_id] = sequence
        self.scheduler.waiting.append(sequence)
        self.stats.prompt_tokens += len(request.prompt)

    def remove(self, sequence_id: int) -> None:
        """Frees all that a sequence holds, whether it finished or was cancelled."""
        if sequence := self._sequences.pop(sequence_id, None):
            self.scheduler.remove(sequence)
            if self.speculator:
                self.speculator.release(sequence_id)

    def step(self, emit: Callable[[list[Output]], object]) -> None:
        self._follow_subscribers()
        chunks = self.scheduler.schedule()
        if not chunks:
            return
        drawn = self._verify(chunks)
        outputs = list(map(self._commit, chunks, drawn))
        emit([output for output in outputs if output.tokens])  # clients do not wait for drafts
        self._draft([chunk.sequence for chunk in chunks])

    def _verify(self, chunks: list[Chunk]) -> list[list[int]]:
        """Runs every chunk in one pass, and draws the token after each anchor and draft token."""
        tokens: list[int] = []
        spans, drawing_rows, draws = [], [], []
        for chunk in chunks:
            sequence, start, end, draft = chunk
            tokens += sequence.tokens[start:end]
            tokens += draft.tokens
            spans.append(Span(sequence.blocks, start, start, chunk.num_rows))
            for offset in range(chunk.num_draws):
                drawing_rows.append(len(tokens) - chunk.num_draws + offset)
                draws.append(sequence.request.sampling.draw_at(end + offset))

        backend = self.model.backend
        with backend.working():
            states, taps = self.model.forward(tokens, spans, self._taps.layers)
            if len(draws) < len(tokens):
                states = states[drawing_rows]
            drawn = iter(backend.sample(self.model.logits(states), draws) if draws else ())
        self._taps.write(spans, taps)
        return [list(islice(drawn, chunk.num_draws)) for chunk in chunks]

    def _commit(self, chunk: Chunk, drawn: list[int]) -> Output:
        sequence, start, end, draft = chunk
        num_known = len(sequence.tokens)
        accepted = accept(draft.tokens, drawn)
        for token in accepted:
            if sequence.finish_reason is None:
                sequence.commit(token)
        committed = sequence.tokens[num_known:]
        sequence.num_computed = len(sequence.tokens) - 1 if committed else end
        self.pool.publish(sequence, start)

        self.stats.generation_tokens += len(committed)
        if draft.tokens:
            self.stats.count_draft(draft, num_accepted=len(committed) - 1)
        if sequence.finish_reason:
            if self.recorder:
                layers = self.recorder.tap_layers
                states = self._read_states(sequence, layers, 0, sequence.num_computed)
                self.recorder.record(sequence.id, sequence.tokens, states)
            self.remove(sequence.id)
        return Output(sequence.id, committed, sequence.finish_reason)

    def _draft(self, stepped: list[SequenceState]) -> None:
        sequences = [
            sequence
            for sequence in stepped
            if sequence.request.speculation
            and sequence.finish_reason is None
            and sequence.num_uncomputed == 1
            and sequence.num_remaining > 1
        ]
        if self.speculator is None or not sequences:
            return
        targets = [
            Target(
                sequence.id,
                sequence.tokens,
                sequence.request.sampling,
                room=sequence.num_remaining - 1,
                read_states=partial(self._read_states, sequence, self._drafter_layers),
            )
            for sequence in sequences
        ]
        drafts = self.speculator.propose(targets, self.model.config.vocab_size)
        for sequence, draft in zip(sequences, drafts, strict=True):
            sequence.draft = draft

    def _follow_subscribers(self) -> None:
        """Taps what the drafter and the recorder read. An absent drafter's layers stay tapped."""
        if self.speculator:
            self._drafter_layers = self.speculator.begin_step() or self._drafter_layers
        recorded_layers = self.recorder.tap_layers if self.recorder else ()
        layers = tuple(sorted({*self._drafter_layers, *recorded_layers}))
        if layers != self._taps.layers:
            self._taps = self._make_tap_cache(layers)

    def _make_tap_cache(self, layers: tuple[int, ...]) -> TapCache:
        model = self.model
        return TapCache(layers, model.num_blocks, model.config.hidden_size, model.backend.device)

    def _read_states(
        self, sequence: SequenceState, layers: tuple[int, ...], start: int, end: int
    ) -> Tensor:
        states = self._taps.read(sequence.blocks, start, end)
        if layers == self._taps.layers:
            return states
        return states[:, [self._taps.layers.index(layer) for layer in layers]]
