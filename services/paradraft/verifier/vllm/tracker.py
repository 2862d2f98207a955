"""Follows the sequences of vLLM's steps, and drafts for them. It knows none of vLLM's types."""

import itertools
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import partial
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor

from paradraft.core.generation import Recording
from paradraft.core.sampling import Sampling
from paradraft.kernels.reference.sampling import upload
from paradraft.speculation.control.costs import Load
from paradraft.speculation.control.policy import Step, Tally
from paradraft.speculation.driver import Driver
from paradraft.speculation.interface import NO_DRAFT, Brief, Draft, DraftInput, select_layers
from paradraft.speculation.recording import Ended
from paradraft.verifier.stats import EngineStats
from paradraft.verifier.vllm.state_cache import StateCache, extend_keys

MAX_DRAFT_COUNTS = 2**16


class Settings(NamedTuple):
    """Of a request."""

    temperature: float
    max_length: int  # with the prompt
    speculation: bool
    count_drafts_as: int | None  # its number in the engine, if that asks for its drafts' lengths
    brief: Brief
    stop_tokens: Collection[int]
    recording: Recording
    is_foreseeable: bool


class Stepped(NamedTuple):
    """A request's share of a step."""

    request_id: str
    first_row: int
    start: int  # the position of that row
    tokens: Sequence[int]  # of its rows, without rejected drafts
    sampled: int | None  # the token after those, unless its prompt goes on
    num_draft_rows: int  # with padding
    is_decoding: bool


@dataclass
class _Sequence:
    id: int
    settings: Settings
    tokens: list[int]
    keys: list[int] = field(default_factory=list)
    draft: Draft = NO_DRAFT
    width: int = 0  # that its draft is padded to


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
        sequence = self._sequences[request_id] = _Sequence(next(self._ids), settings, list(tokens))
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

    def width_for(self, request_id: str) -> int:
        sequence = self._sequences.get(request_id)
        return sequence.width if sequence else 0

    def step(
        self, batch: Sequence[Stepped], taps: Sequence[Tensor], max_width: int
    ) -> dict[str, Sequence[int]]:
        """Takes in a step and its tapped states, and returns the next drafts by request."""
        seconds = time.perf_counter() - self._drafted_at
        batch = [one for one in batch if one.request_id in self._sequences]
        self._observe(batch, seconds)
        for one in batch:
            sequence = self._sequences[one.request_id]
            sequence.draft, sequence.width = NO_DRAFT, 0
            if one.sampled is not None:
                sequence.tokens[one.start :] = [*one.tokens, one.sampled]
        self._keep_states(batch, taps)
        decoding = [self._sequences[one.request_id] for one in batch if one.sampled is not None]
        with self._lock:
            self._draft(decoding, max_width, has_prompts=len(decoding) < len(batch))
        self._drafted_at = time.perf_counter()
        return {one.request_id: self._sequences[one.request_id].draft.tokens for one in batch}

    def _describe_end(self, sequence: _Sequence) -> Ended:
        """vLLM's scheduler drops what a step accepted past the end, after we have seen it."""
        settings, layers = sequence.settings, self._tap_layers
        tokens, first = sequence.tokens[: settings.max_length], settings.brief.num_prompt_tokens
        stops = (at for at in range(first, len(tokens)) if tokens[at] in settings.stop_tokens)
        tokens = tokens[: next(stops, len(tokens)) + 1]
        read = partial(self._read_states, sequence, layers)
        return Ended(
            sequence.id, tokens, first, settings.recording, layers, read, settings.brief.party
        )

    def _observe(self, batch: Sequence[Stepped], seconds: float) -> None:
        decoding = [(one, self._sequences[one.request_id]) for one in batch if one.is_decoding]
        if not decoding:
            return
        rows, accepted = {"model": 0, "lookup": 0}, {"model": 0, "lookup": 0}
        has_round = any(s.draft.tokens and s.draft.source == "model" for _, s in decoding)
        for one, sequence in decoding:
            draft = sequence.draft.cut(one.num_draft_rows)
            num_accepted = min(len(one.tokens) - 1, len(draft.tokens))  # padding can be lucky
            rows["model" if has_round else "lookup"] += one.num_draft_rows - len(draft.tokens)
            kind = "model" if draft.source == "model" else "lookup"
            rows[kind] += len(draft.tokens)
            accepted[kind] += num_accepted
            if draft.tokens:
                self.stats.count_draft(draft, num_accepted)
            if (number := sequence.settings.count_drafts_as) is not None:
                self.draft_counts[number, one.start + 1] = len(draft.tokens)
                if len(self.draft_counts) > MAX_DRAFT_COUNTS:
                    self.draft_counts.popitem(last=False)
        load = Load(len(decoding), len(decoding), fmean(one.start for one, _ in decoding))
        model, lookup = (Tally(rows[source], accepted[source]) for source in ("model", "lookup"))
        has_prompts = len(decoding) < len(batch)
        self.driver.observe(Step(load, model, lookup, None if has_prompts else seconds))

    def _keep_states(self, batch: Sequence[Stepped], taps: Sequence[Tensor]) -> None:
        if not (self._states and batch):
            return
        keys, rows = list[int](), list[int]()
        for one in batch:
            sequence = self._sequences[one.request_id]
            extend_keys(sequence.keys, sequence.tokens)
            keys += sequence.keys[one.start : one.start + len(one.tokens)]
            rows += range(one.first_row, one.first_row + len(one.tokens))
        index = upload(rows, taps[0].device)
        self._states.write(keys, torch.stack([tap[index] for tap in taps], dim=1))

    def _draft(self, decoding: Sequence[_Sequence], max_width: int, *, has_prompts: bool) -> None:
        layers = self.driver.begin_step()
        speculating = [sequence for sequence in decoding if sequence.settings.speculation]
        drafting = [s for s in speculating if len(s.tokens) + 1 < s.settings.max_length]
        if not (drafting and max_width):
            return
        targets = [
            DraftInput(
                sequence.id,
                sequence.tokens,
                # The drafter cannot draw with vLLM's noise, so its likeliest token is the best.
                Sampling(sequence.settings.temperature, top_k=1),
                is_seeded=True,
                room=min(max_width, sequence.settings.max_length - len(sequence.tokens) - 1),
                read_states=partial(self._read_states, sequence, layers),
                is_foreseeable=sequence.settings.is_foreseeable,
                brief=sequence.settings.brief,
            )
            for sequence in drafting
        ]
        lengths = [len(sequence.tokens) for sequence in decoding]
        drafts = self.driver.draft(targets, lengths, has_prompts=has_prompts)
        longest = max(len(draft.tokens) for draft in drafts)
        for sequence, draft in zip(drafting, drafts, strict=True):
            sequence.draft = draft
        for sequence in speculating:
            sequence.width = min(width for width in self._widths if width >= longest)

    def _read_states(
        self, sequence: _Sequence, layers: tuple[int, ...], start: int, end: int
    ) -> Tensor:
        assert self._states is not None
        return select_layers(self._states.read(sequence.keys[start:end]), self._tap_layers, layers)
