"""One step: schedule, verify, commit, draft. Plain decoding is a step with empty drafts."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from secrets import token_hex

from paradraft.core.deployment import DrafterChoice
from paradraft.core.errors import BrokenModelError, UserError
from paradraft.core.generation import LogitRules, Output, Request
from paradraft.inference.block_pool import BlockPool
from paradraft.inference.model import LanguageModel
from paradraft.inference.timing import time_step
from paradraft.speculation.control.controller import LengthController
from paradraft.speculation.control.costs import StepCosts
from paradraft.speculation.driver import Driver
from paradraft.speculation.interface import DraftInput
from paradraft.speculation.recording import Ended
from paradraft.speculation.remote.manager import BetweenSteps
from paradraft.speculation.sources.model import RoundCost
from paradraft.verifier.grammar import Grammar
from paradraft.verifier.interface import Status
from paradraft.verifier.native.acceptance import accept
from paradraft.verifier.native.chunk import Chunk
from paradraft.verifier.native.logits_processor import LogitsProcessor
from paradraft.verifier.native.pace import Pace
from paradraft.verifier.native.profile import profile_steps, was_disturbed
from paradraft.verifier.native.runner import ModelRunner, Verdict
from paradraft.verifier.native.scheduler import Scheduler
from paradraft.verifier.native.scoring import score
from paradraft.verifier.native.sequence import SequenceState
from paradraft.verifier.native.step_report import StepClock, describe_step
from paradraft.verifier.stats import EngineStats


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
        gap_seconds: float | None = None,
    ) -> None:
        self.model = model
        self.max_model_len = max_model_len
        self.vocab_size, self.is_bit_exact = model.config.vocab_size, model.backend.is_bit_exact
        self.stats = EngineStats(weight_bytes=model.weight_bytes)
        self.pool = BlockPool(
            model.capacity,
            window=model.config.cached_window,
            max_rows=max_rows,
            is_shared=caches_prefixes,
        )
        self.scheduler = Scheduler(
            self.pool, self.stats, max_sequences=max_sequences, max_rows=max_rows
        )
        self.eos_tokens = eos_tokens
        self._step_costs: StepCosts | None = None
        self.driver = Driver(self.vocab_size, self._make_controller)
        self._runner = ModelRunner(model, self.pool)
        self._sequences: dict[int, SequenceState] = {}
        self._caches_prefixes = caches_prefixes
        self._pace = Pace(model.config, time_step(model, 1), gap_seconds)

    @property
    def num_unfinished(self) -> int:
        return len(self._sequences)

    def switch_drafter(self, choice: DrafterChoice, between_steps: BetweenSteps) -> None:
        self.driver.switch(choice, between_steps)

    def status(self) -> Status:
        return Status(
            len(self.scheduler.running), self.pool.usage, self.stats, self.driver.status()
        )

    def validate(self, request: Request) -> None:
        request.check(self.vocab_size, self.max_model_len)

    def add(self, sequence_id: int, request: Request, grammar: Grammar | None = None) -> None:
        assert bool(grammar) == bool(request.rules.grammar), "a grammar must come compiled"
        eos_tokens = () if request.ignore_eos else self.eos_tokens
        stop_tokens = frozenset([*eos_tokens, *request.stop_tokens])
        tokens = [*request.prompt, *request.generated]
        if not self._caches_prefixes:  # nor may a drafter's cache or past answers be shared
            request = replace(request, party="", cache_salt=token_hex())
        sequence = SequenceState(
            sequence_id, request, stop_tokens, tokens=tokens, cache_salt=request.cache_salt
        )
        if request.choice_group and self._caches_prefixes:  # each runs the last token for itself
            sequence.group, sequence.num_shared = request.choice_group, len(request.prompt) - 1
        if request.rules != LogitRules():
            sequence.processor = LogitsProcessor(request, stop_tokens, grammar)
        self._sequences[sequence_id] = sequence
        self.scheduler.add(sequence)
        self.stats.prompt_tokens += len(request.prompt)

    def remove(self, sequence_id: int) -> None:
        if sequence := self._sequences.get(sequence_id):
            self._end(sequence)

    def step(self, emit: Callable[[list[Output]], object]) -> None:
        clock = StepClock(self.model.backend)
        drafter_layers = self._tap_for_subscribers()
        chunks = self.scheduler.schedule(self._pace.allow)
        if not chunks:
            return
        is_decoding = all(chunk.is_decoding for chunk in chunks)
        may_draft = any(chunk.sequence.request.speculation for chunk in chunks)
        keeps_states = self.driver.wants_states(has_prompts=not is_decoding, may_draft=may_draft)
        verdicts = self._runner.run(chunks, keeps_states=keeps_states)
        clock.end_pass()
        self._pace.observe(chunks, clock.until_verified)
        outputs = list(map(self._commit, chunks, verdicts))
        emit([output for output in outputs if output.has_news])  # clients do not wait for drafts
        round_cost, speculator = RoundCost(), self.driver.speculator
        if may_draft and speculator and not (is_decoding and speculator.try_skip_step(len(chunks))):
            if step := describe_step(chunks, outputs, clock):
                self.driver.observe(step)
            if self._draft([chunk.sequence for chunk in chunks], drafter_layers):
                round_cost = speculator.round_cost
        if is_decoding:
            clock.record(self.stats, round_cost)

    def _make_controller(self) -> LengthController:
        """Timing overwrites the KV cache, so it is repeated only before the first request."""
        costs, is_unused = self._step_costs, not self.stats.prompt_tokens
        if not costs or (is_unused and was_disturbed(costs, self.model)):
            costs = self._step_costs = profile_steps(self.model)
        return LengthController(costs)

    def _commit(self, chunk: Chunk, verdict: Verdict) -> Output:
        sequence, _, end, draft = chunk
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
        self.pool.advance(sequence, len(sequence.tokens) - 1 if committed else end)
        sequence.num_scored += len(verdict.prompt_logprobs)
        if not sequence.num_uncomputed and not error:  # only the prompt was wanted
            sequence.finish_reason = "length"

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
            self.scheduler.preempt(sequence)  # a recurrent state has already taken in its anchor
            return Output(sequence.id, [], None)
        self._end(sequence, may_record=False)
        return Output(sequence.id, [], None, error=BrokenModelError())

    def _end(self, sequence: SequenceState, *, may_record: bool = True) -> None:
        del self._sequences[sequence.id]
        self.driver.end(sequence.id, partial(self._describe_end, sequence) if may_record else None)
        self.scheduler.remove(sequence)

    def _describe_end(self, sequence: SequenceState) -> Ended:
        request, layers = sequence.request, self._runner.tapped_layers
        tokens = sequence.tokens[: sequence.num_computed + 1]
        read = partial(self._runner.read_states, sequence, layers)
        first, party = len(request.prompt), sequence.brief.party
        return Ended(sequence.id, tokens, first, request.recording, layers, read, party)

    def _draft(self, stepped: list[SequenceState], layers: tuple[int, ...]) -> bool:
        """False if no sequence wants a draft."""
        decoding = [s for s in stepped if s.blocks and s.num_uncomputed == 1]
        drafting = [s for s in decoding if s.request.speculation and s.num_remaining > 1]
        inputs = [
            DraftInput(
                sequence.id,
                sequence.tokens,
                sequence.request.sampling,
                sequence.request.is_seeded,
                room=sequence.num_remaining - 1,
                read_states=partial(self._runner.read_states, sequence, layers),
                grammar=sequence.processor.grammar if sequence.processor else None,
                is_foreseeable=not sequence.request.rules.overrule_the_model,
                brief=sequence.brief,
            )
            for sequence in drafting
        ]
        lengths = [len(sequence.tokens) for sequence in decoding]
        drafts = self.driver.draft(inputs, lengths, num_prompts=self.scheduler.num_prompts)
        for sequence, draft in zip(drafting, drafts, strict=True):
            sequence.draft = draft
        return bool(drafting)

    def _tap_for_subscribers(self) -> tuple[int, ...]:
        """What the drafter and the recorder read. Returns the drafter's layers."""
        layers, recorder = self.driver.begin_step(), self.driver.recorder
        recorded = recorder.layers_beside(layers) if recorder else ()
        self._runner.tap(tuple(sorted({*layers, *recorded})))
        return layers
