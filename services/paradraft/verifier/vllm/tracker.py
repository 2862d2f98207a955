"""Follows the sequences of vLLM's steps, and drafts for them. It knows none of vLLM's types."""

import itertools
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from statistics import fmean
from typing import NamedTuple

from torch import Tensor

from paradraft.core.generation import Recording
from paradraft.core.sampling import Sampling
from paradraft.speculation.control.costs import Load
from paradraft.speculation.control.policy import Step, Tally
from paradraft.speculation.driver import Driver
from paradraft.speculation.interface import NO_DRAFT, Brief, Draft, DraftInput
from paradraft.speculation.recording import Ended
from paradraft.speculation.states import StateRows, choose_taps
from paradraft.verifier.stats import EngineStats
from paradraft.verifier.vllm.state_cache import StateCache, extend_keys
from paradraft.verifier.vllm.step_reading import Stepped

MAX_DRAFT_COUNTS = 2**16


class Settings(NamedTuple):
    """Of a request."""

    sampling: Sampling  # of its drafts, but for the seed
    max_length: int  # with the prompt
    speculation: bool
    count_drafts_as: int | None  # its number in the engine, if that asks for its drafts' lengths
    brief: Brief
    stop_tokens: frozenset[int]
    recording: Recording
    is_foreseeable: bool


@dataclass
class _Sequence:
    id: int
    settings: Settings
    tokens: list[int]
    sampling: Sampling
    keys: list[int] = field(default_factory=list)
    draft: Draft = NO_DRAFT
    has_stopped: bool = False  # the scheduler learns of that a step later


class NextDraft(NamedTuple):
    tokens: Sequence[int]
    width: int  # that it is padded to


class SequenceTracker:
    def __init__(
        self,
        driver: Driver,
        widths: Sequence[int],
        tap_layers: Sequence[int],
        states: StateCache | None,
    ) -> None:
        self.stats = EngineStats()
        self.driver = driver
        self.draft_counts: OrderedDict[tuple[int, int], int] = OrderedDict()  # by request, position
        self._widths = widths
        self._tap_layers = tuple(tap_layers)
        self._states = states
        self._sequences: dict[str, _Sequence] = {}
        self._ids = itertools.count()
        self._drafted_at = 0.0
        self._lock = threading.Lock()

    def between_steps(self, change: Callable[[], None]) -> None:
        with self._lock:
            change()

    def add(
        self, request_id: str, tokens: Sequence[int], num_cached: int, settings: Settings
    ) -> None:
        """A request that was preempted is added again, and starts afresh."""
        self._end(request_id, may_record=False)
        sequence = _Sequence(next(self._ids), settings, list(tokens), settings.sampling)
        self._sequences[request_id] = sequence
        if self._states and num_cached:
            extend_keys(sequence.keys, tokens[:num_cached])
            self._states.renew(sequence.keys)

    def finish(self, request_id: str) -> None:
        self._end(request_id, may_record=True)

    def _end(self, request_id: str, *, may_record: bool) -> None:
        if sequence := self._sequences.pop(request_id, None):
            with self._lock:
                self.driver.end(
                    sequence.id, partial(self._describe_end, sequence) if may_record else None
                )

    def step(
        self, batch: Sequence[Stepped], states: Tensor | None, max_width: int
    ) -> dict[str, NextDraft]:
        """Takes in a step and the tapped states of its rows, and returns drafts by request."""
        seconds, known = time.perf_counter() - self._drafted_at, self._sequences
        own = [(one, known[one.request_id]) for one in batch if one.request_id in known]
        self._observe(own, seconds)
        decoding = []
        for one, sequence in own:
            sequence.draft = NO_DRAFT
            if one.sampled is not None:
                sequence.tokens[one.start :] = [*one.tokens, one.sampled]
                news = sequence.tokens[one.start + 1 :] if one.is_decoding else [one.sampled]
                sequence.has_stopped |= not sequence.settings.stop_tokens.isdisjoint(news)
                decoding.append(sequence)
            if sequence.sampling.follows_vllm and sequence.sampling.seed != one.seed:
                sequence.sampling = replace(sequence.sampling, seed=one.seed)
        if states is not None:
            self._keep_states(own, states)
        with self._lock:
            longest = self._draft(decoding, max_width, num_prompts=len(own) - len(decoding))
        self._drafted_at = time.perf_counter()
        width = min(width for width in self._widths if width >= longest)
        return {
            one.request_id: NextDraft(sequence.draft.tokens, width * sequence.settings.speculation)
            for one, sequence in own
        }

    def _describe_end(self, sequence: _Sequence) -> Ended:
        """vLLM's scheduler drops what a step accepted past the end, after we have seen it."""
        settings, layers = sequence.settings, self._tap_layers
        tokens, first = sequence.tokens[: settings.max_length], settings.brief.num_prompt_tokens
        stops = (at for at in range(first, len(tokens)) if tokens[at] in settings.stop_tokens)
        tokens = tokens[: next(stops, len(tokens)) + 1]
        read = partial(self._read_states, sequence, ())
        return Ended(
            sequence.id, tokens, first, settings.recording, layers, read, settings.brief.party
        )

    def _observe(self, batch: Sequence[tuple[Stepped, _Sequence]], seconds: float) -> None:
        if not (
            decoding := [
                (one, own) for one, own in batch if one.is_decoding and not own.has_stopped
            ]
        ):
            return
        has_round = any(
            sequence.draft.tokens and sequence.draft.source == "model" for _, sequence in decoding
        )
        rows, accepted = {"model": 0, "lookup": 0}, {"model": 0, "lookup": 0}
        for one, sequence in decoding:
            draft = sequence.draft.cut(one.num_draft_rows)
            num_accepted = min(len(one.tokens) - 1, len(draft.tokens))  # padding can be lucky
            rows["model" if has_round else "lookup"] += one.num_draft_rows - len(draft.tokens)
            kind = "model" if draft.source == "model" else "lookup"
            rows[kind] += len(draft.tokens)
            accepted[kind] += num_accepted
            if draft.tokens:
                self.stats.count_draft(draft, num_accepted)
        has_others, context = len(decoding) < len(batch), fmean([one.start for one, _ in decoding])
        load = Load(len(decoding), len(decoding), context, has_others)
        model, lookup = (Tally(rows[source], accepted[source]) for source in ("model", "lookup"))
        self.driver.observe(Step(load, model, lookup, None if has_others else seconds))

    def _keep_states(self, batch: Sequence[tuple[Stepped, _Sequence]], states: Tensor) -> None:
        assert self._states is not None
        keys, rows = list[int](), list[int]()
        for one, sequence in batch:
            extend_keys(sequence.keys, sequence.tokens)
            keys += sequence.keys[one.start : one.start + len(one.tokens)]
            rows += range(one.first_row, one.first_row + len(one.tokens))
        has_prompts = not all(one.is_decoding for one, _ in batch)
        may_draft = any(sequence.settings.speculation for _, sequence in batch)
        if self.driver.wants_states(has_prompts=has_prompts, may_draft=may_draft):
            self._states.write(keys, StateRows(states, rows))

    def _draft(self, decoding: Sequence[_Sequence], max_width: int, *, num_prompts: int) -> int:
        """Returns the longest draft's length."""
        taps = choose_taps(self._tap_layers, self.driver.begin_step())
        drafting = [
            sequence
            for sequence in decoding
            if sequence.settings.speculation
            and not sequence.has_stopped
            and len(sequence.tokens) + 1 < sequence.settings.max_length
        ]
        if not (drafting and max_width):
            return 0
        targets = [
            DraftInput(
                sequence.id,
                sequence.tokens,
                sequence.sampling,
                is_seeded=True,
                room=min(max_width, sequence.settings.max_length - len(sequence.tokens) - 1),
                read_states=partial(self._read_states, sequence, taps),
                is_foreseeable=sequence.settings.is_foreseeable,
                brief=sequence.settings.brief,
            )
            for sequence in drafting
        ]
        lengths = [len(sequence.tokens) for sequence in decoding]
        drafts = self.driver.draft(targets, lengths, num_prompts=num_prompts)
        for sequence, draft in zip(drafting, drafts, strict=True):
            sequence.draft = draft
            # Now, since the engine may have the step's tokens before we have read them.
            if (number := sequence.settings.count_drafts_as) is not None:
                self.draft_counts[number, len(sequence.tokens)] = len(draft.tokens)
                if len(self.draft_counts) > MAX_DRAFT_COUNTS:
                    self.draft_counts.popitem(last=False)
        return max([len(draft.tokens) for draft in drafts])

    def _read_states(
        self, sequence: _Sequence, taps: Sequence[int], start: int, end: int
    ) -> StateRows:
        assert self._states is not None
        return self._states.read(sequence.keys[start:end], taps)
