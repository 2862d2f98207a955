"""One step: schedule, verify, commit, draft. Plain decoding is a step with empty drafts."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, pairwise
from statistics import fmean
from typing import Protocol

from torch import Tensor

from paradraft.generation import Output, Request
from paradraft.nn.backend import Span
from paradraft.speculation.controller import LengthController
from paradraft.speculation.costs import Load
from paradraft.speculation.feed import Target
from paradraft.speculation.interface import Drafter, DraftSource
from paradraft.speculation.policy import FixedLength, LengthPolicy, Step, Tally
from paradraft.speculation.rounds import Rounds
from paradraft.speculation.speculator import Speculator
from paradraft.verifier.native.block_pool import BlockPool
from paradraft.verifier.native.model import LanguageModel
from paradraft.verifier.native.profile import profile_steps
from paradraft.verifier.native.scheduler import Chunk, Scheduler
from paradraft.verifier.native.sequence import SequenceState
from paradraft.verifier.native.tap_cache import TapCache
from paradraft.verifier.native.verdict import Verdict, judge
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

    def speculate(
        self,
        drafter: Drafter | None,
        *,
        use_lookup: bool,
        fixed_length: int | None = None,
        is_probabilistic: bool = False,
    ) -> None:
        """Without a fixed length this times a few steps, and must come before any request."""
        policy: LengthPolicy = (
            FixedLength(fixed_length)
            if fixed_length
            else LengthController(profile_steps(self.model))
        )
        vocab_size = self.model.config.vocab_size
        rounds = Rounds(drafter, vocab_size, is_probabilistic=is_probabilistic) if drafter else None
        self.speculator = Speculator(policy, rounds, use_lookup=use_lookup)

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
        began = time.perf_counter()
        self._follow_subscribers()
        chunks = self.scheduler.schedule()
        if not chunks:
            return
        verdicts = self._verify(chunks)
        outputs = list(map(self._commit, chunks, verdicts))
        emit([output for output in outputs if output.tokens])  # clients do not wait for drafts
        if self.speculator:
            if step := _describe_step(chunks, outputs, time.perf_counter() - began):
                self.speculator.policy.observe_step(step)
            self._draft(self.speculator, [chunk.sequence for chunk in chunks])

    def _verify(self, chunks: list[Chunk]) -> list[Verdict]:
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
            logits = self.model.logits(states) if draws else states
            drawn = backend.sample(logits, draws) if draws else []
        self._taps.write(spans, taps)
        bounds = pairwise(accumulate((chunk.num_draws for chunk in chunks), initial=0))
        return [
            judge(chunk, logits[start:end], draws[start:end], drawn[start:end], backend)
            for chunk, (start, end) in zip(chunks, bounds, strict=True)
        ]

    def _commit(self, chunk: Chunk, verdict: Verdict) -> Output:
        sequence, start, end, draft = chunk
        num_known = len(sequence.tokens)
        for token in verdict.tokens:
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
        logprobs = verdict.logprobs[: len(committed)]
        return Output(sequence.id, committed, sequence.finish_reason, logprobs)

    def _draft(self, speculator: Speculator, stepped: list[SequenceState]) -> None:
        decoding = [s for s in stepped if s.finish_reason is None and s.num_uncomputed == 1]
        drafting = [s for s in decoding if s.request.speculation and s.num_remaining > 1]
        if not drafting:
            return
        targets = [
            Target(
                sequence.id,
                sequence.tokens,
                sequence.request.sampling,
                sequence.request.is_seeded,
                room=sequence.num_remaining - 1,
                read_states=partial(self._read_states, sequence, self._drafter_layers),
            )
            for sequence in drafting
        ]
        load = Load(len(decoding), len(drafting), fmean(len(s.tokens) for s in decoding))
        for sequence, draft in zip(drafting, speculator.propose(targets, load), strict=True):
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


def _describe_step(chunks: list[Chunk], outputs: list[Output], seconds: float) -> Step | None:
    """None when no sequence decoded."""
    decoding = [pair for pair in zip(chunks, outputs, strict=True) if pair[0].is_decoding]
    if not decoding:
        return None

    def tally(source: DraftSource) -> Tally:
        own = [(chunk.draft, output) for chunk, output in decoding if chunk.draft.source == source]
        return Tally(
            num_verified=sum(len(draft.tokens) for draft, _ in own),
            num_accepted=sum(len(output.tokens[1:]) for _, output in own),
        )

    load = Load(len(decoding), len(decoding), fmean(chunk.end for chunk, _ in decoding))
    has_prompts = len(decoding) < len(chunks)
    return Step(load, tally("model"), tally("lookup"), None if has_prompts else seconds)
