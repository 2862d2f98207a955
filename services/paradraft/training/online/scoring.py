"""Replays recorded requests to a drafter, as it would be served, and compares two drafters."""

import math
from collections.abc import Sequence
from itertools import takewhile
from statistics import fmean, stdev
from typing import NamedTuple

from paradraft.core.sampling import Sampling
from paradraft.drafter.local import LocalDrafter
from paradraft.learning.ledger import Score
from paradraft.learning.records import Record
from paradraft.speculation.interface import Context, DraftRequest
from paradraft.speculation.states import StateRows

MIN_GAIN = 0.02  # in accepted length
MIN_STANDARD_ERRORS = 2.0  # by which the rounds that it saves a request must lie above none


class Replay(NamedTuple):
    """Of one request."""

    num_tokens: int
    num_rounds: int
    num_first_right: int


def replay(drafter: LocalDrafter | None, record: Record) -> Replay:
    """Whole greedy blocks, without lookup. The record's first layers must be the drafter's."""
    tokens, num_known, num_sent = record.tokens.tolist(), record.num_prompt_tokens + 1, 0
    num_tokens, accepted = len(tokens) - num_known, []
    if drafter is None:
        return Replay(num_tokens, num_tokens, 0)
    spec = drafter.spec
    while num_known < len(tokens):
        start, num_sent = max(num_sent, num_known - 1 - spec.max_context), num_known - 1
        states = record.states[start:num_sent, : len(spec.tap_layers)]
        context = Context(0, start, StateRows.of(states), tokens[start + 1 : num_known])
        [draft] = drafter.draft([DraftRequest(context, spec.block_size, Sampling())])
        matches = map(int.__eq__, draft.tokens, tokens[num_known:])
        accepted.append(sum(takewhile(bool, matches)))
        num_known += accepted[-1] + 1
    drafter.release(0)
    return Replay(num_tokens, len(accepted), sum(map(bool, accepted)))


def summarize(replays: Sequence[Replay]) -> Score:
    num_tokens, num_rounds, num_first_right = map(sum, zip(*replays, strict=True))
    return Score(num_tokens / num_rounds, num_first_right / num_rounds)


def is_clearly_better(candidate: Sequence[Replay], current: Sequence[Replay]) -> bool:
    """A paired test over requests, since the rounds of one request are far from independent."""
    saved = [old.num_rounds - new.num_rounds for new, old in zip(candidate, current, strict=True)]
    gain = summarize(candidate).accepted_length / summarize(current).accepted_length - 1
    standard_error = stdev(saved) / math.sqrt(len(saved))
    return gain >= MIN_GAIN and fmean(saved) > MIN_STANDARD_ERRORS * standard_error
