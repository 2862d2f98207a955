"""One step: schedule, verify, commit, draft. Plain decoding is a step with empty drafts."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import NamedTuple

from torch import Tensor

from paradraft.core.deployment import DrafterChoice
from paradraft.core.errors import BrokenModelError, UserError
from paradraft.core.generation import LogitRules, Logprobs, Output, Request
from paradraft.kernels.backend import Span
from paradraft.speculation.control.controller import LengthController
from paradraft.speculation.control.costs import Load, StepCosts
from paradraft.speculation.control.policy import FixedLength, LengthPolicy
from paradraft.speculation.interface import Drafter
from paradraft.speculation.recording import Ended, Recorder
from paradraft.speculation.remote.manager import BetweenSteps, DrafterManager
from paradraft.speculation.sources.context_sync import DraftInput
from paradraft.speculation.sources.model import ModelDrafts, RoundCost
from paradraft.speculation.speculator import SpeculationStatus, Speculator
from paradraft.verifier.grammar import Grammar
from paradraft.verifier.interface import Status
from paradraft.verifier.native.acceptance import accept
from paradraft.verifier.native.block_pool import BlockPool
from paradraft.verifier.native.logits_processor import LogitsProcessor
from paradraft.verifier.native.model import LanguageModel
from paradraft.verifier.native.profile import profile_steps
from paradraft.verifier.native.scheduler import Chunk, Scheduler
from paradraft.verifier.native.scoring import score, score_prompt
from paradraft.verifier.native.sequence import SequenceState
from paradraft.verifier.native.step_clock import StepClock
from paradraft.verifier.native.step_report import describe_step
from paradraft.verifier.native.tap_cache import TapCache
from paradraft.verifier.stats import EngineStats

_NO_LOGITS = Tensor()


class _Verdict(NamedTuple):
    """A chunk's share of a pass."""

    logits: Tensor
    drawn: Sequence[int]
    prompt_logprobs: Sequence[Logprobs]
    is_broken: bool


class NativeEngine:
    name = "native"

    def __init__(
        self,
        model: LanguageModel,
        *,
        eos_tokens: frozenset[int],
        max_model_len: int,
        max_sequences: int,
        max_rows: int,
        caches_prefixes: bool = True,
    ) -> None:
        self.model = model
        self.max_model_len = max_model_len
        self.vocab_size, self.is_bit_exact = model.config.vocab_size, model.backend.is_bit_exact
        self.stats = EngineStats(weight_bytes=model.weight_bytes)
        self.pool = BlockPool(model.num_blocks)
        self.scheduler = Scheduler(
            self.pool, self.stats, max_sequences=max_sequences, max_rows=max_rows
        )
        self.speculator: Speculator | None = None
        self.manager: DrafterManager | None = None
        self.recorder: Recorder | None = None
        self.eos_tokens = eos_tokens
        self._sequences: dict[int, SequenceState] = {}
        self._caches_prefixes = caches_prefixes
        self._drafter_layers: tuple[int, ...] = ()
        self._taps = self._make_tap_cache(())
        self._step_costs: StepCosts | None = None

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
        """The first call without a fixed length times steps, and must come before any request."""
        policy: LengthPolicy
        if fixed_length:
            policy = FixedLength(fixed_length)
        else:
            self._step_costs = self._step_costs or profile_steps(self.model)
            policy = LengthController(self._step_costs)
        rounds = None
        if drafter:
            rounds = ModelDrafts(drafter, self.vocab_size, is_probabilistic=is_probabilistic)
        else:
            self._drafter_layers = ()
        has_source = rounds or use_lookup
        self.speculator = Speculator(policy, rounds, use_lookup=use_lookup) if has_source else None

    def switch_drafter(self, choice: DrafterChoice, between_steps: BetweenSteps) -> None:
        if not self.manager:
            raise UserError("A drafter in the verifier's process cannot be swapped.")
        self.manager.switch(choice, between_steps)

    def status(self) -> Status:
        usage = 1 - self.pool.num_free / self.pool.num_blocks
        speculation = current.status() if (current := self.speculator) else SpeculationStatus()
        if self.manager:
            speculation = self.manager.complete(speculation)
        return Status(len(self.scheduler.running), usage, self.stats, speculation)

    def validate(self, request: Request) -> None:
        request.check(self.vocab_size, self.max_model_len)

    def add(self, sequence_id: int, request: Request, grammar: Grammar | None = None) -> None:
        assert bool(grammar) == bool(request.rules.grammar), "a grammar must come compiled"
        eos_tokens = () if request.ignore_eos else self.eos_tokens
        stop_tokens = frozenset([*eos_tokens, *request.stop_tokens])
        tokens = [*request.prompt, *request.generated]
        sequence = SequenceState(sequence_id, request, stop_tokens, tokens)
        if request.rules != LogitRules():
            sequence.processor = LogitsProcessor(request, stop_tokens, grammar)
        self._sequences[sequence_id] = sequence
        self.scheduler.waiting.append(sequence)
        self.stats.prompt_tokens += len(request.prompt)

    def remove(self, sequence_id: int) -> None:
        if sequence := self._sequences.get(sequence_id):
            self._end(sequence)

    def step(self, emit: Callable[[list[Output]], object]) -> None:
        clock = StepClock(self.model.backend)
        self._follow_subscribers()
        chunks = self.scheduler.schedule()
        if not chunks:
            return
        verdicts = self._verify(chunks)
        clock.end_pass()
        outputs = list(map(self._commit, chunks, verdicts))
        emit([output for output in outputs if output.has_news])  # clients do not wait for drafts
        round_cost = RoundCost()
        if self.speculator:
            if step := describe_step(chunks, outputs, clock):
                self.speculator.policy.observe_step(step)
            round_cost = self._draft(self.speculator, [chunk.sequence for chunk in chunks])
        if all(chunk.is_decoding for chunk in chunks):
            clock.record(self.stats, round_cost)

    def _verify(self, chunks: list[Chunk]) -> list[_Verdict]:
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
            verdicts.append(_Verdict(logits[own], drawn[own], scored, is_broken))
            row, draw = end, own.stop
        return verdicts

    def _commit(self, chunk: Chunk, verdict: _Verdict) -> Output:
        sequence, start, end, draft = chunk
        if verdict.is_broken:
            return self._break_off(chunk)
        num_known, error = len(sequence.tokens), None
        try:
            for token in accept(chunk, verdict.logits, verdict.drawn, self.model.backend):
                sequence.commit(token)
                if sequence.finish_reason:
                    break
        except UserError as breakdown:
            error = breakdown
        committed = sequence.tokens[num_known:]
        sequence.num_computed = len(sequence.tokens) - 1 if committed else end
        sequence.num_scored += len(verdict.prompt_logprobs)
        if not sequence.num_uncomputed and not error:  # only the prompt was wanted
            sequence.finish_reason = "length"
        if self._caches_prefixes:
            self.pool.publish(sequence, start)

        self.stats.generation_tokens += len(committed)
        if draft.tokens and committed:
            self.stats.count_draft(draft, num_accepted=len(committed) - 1)
        if sequence.finish_reason or error:
            self._end(sequence)
        return Output(
            sequence.id,
            committed,
            sequence.finish_reason,
            score(verdict.logits, committed, sequence.request.num_logprobs),
            verdict.prompt_logprobs,
            sequence.num_cached or 0,
            len(draft.tokens),
            error,
        )

    def _break_off(self, chunk: Chunk) -> Output:
        """The NaN may have come from a draft, which plain decoding would never have met."""
        sequence = chunk.sequence
        if chunk.draft.tokens:
            sequence.request = replace(sequence.request, speculation=False)
            return Output(sequence.id, [], None)
        self._end(sequence, may_record=False)
        return Output(sequence.id, [], None, error=BrokenModelError())

    def _end(self, sequence: SequenceState, *, may_record: bool = True) -> None:
        del self._sequences[sequence.id]
        if self.recorder and may_record:
            self.recorder.record(self._describe_end(sequence))
        self.scheduler.remove(sequence)
        if self.speculator:
            self.speculator.release(sequence.id)

    def _describe_end(self, sequence: SequenceState) -> Ended:
        request, layers = sequence.request, self._taps.layers
        tokens = sequence.tokens[: sequence.num_computed + 1]
        read = partial(self._read_states, sequence, layers)
        return Ended(sequence.id, tokens, len(request.prompt), request.recording, layers, read)

    def _draft(self, speculator: Speculator, stepped: list[SequenceState]) -> RoundCost:
        decoding = [s for s in stepped if s.id in self._sequences and s.num_uncomputed == 1]
        drafting = [s for s in decoding if s.request.speculation and s.num_remaining > 1]
        if not drafting:
            return RoundCost()
        targets = [
            DraftInput(
                sequence.id,
                sequence.tokens,
                sequence.request.sampling,
                sequence.request.is_seeded,
                room=sequence.num_remaining - 1,
                read_states=partial(self._read_states, sequence, self._drafter_layers),
                grammar=sequence.processor.grammar if sequence.processor else None,
                is_foreseeable=not sequence.request.rules.overrule_the_model,
            )
            for sequence in drafting
        ]
        load = Load(len(decoding), len(drafting), fmean(len(s.tokens) for s in decoding))
        for sequence, draft in zip(drafting, speculator.propose(targets, load), strict=True):
            sequence.draft = draft
        return speculator.round_cost

    def _follow_subscribers(self) -> None:
        """Taps what the drafter and the recorder read. An absent drafter's layers stay tapped."""
        if self.speculator:
            self._drafter_layers = self.speculator.begin_step() or self._drafter_layers
        recorded_layers = self.recorder.layers_beside(self._drafter_layers) if self.recorder else ()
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
