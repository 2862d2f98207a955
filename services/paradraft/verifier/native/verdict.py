"""What a chunk's logits yield: tokens, and their logprobs if the request asks."""

from collections.abc import Sequence
from itertools import repeat
from typing import NamedTuple

from torch import Tensor

from paradraft.generation import Logprobs
from paradraft.nn.backend import Backend
from paradraft.sampling import Draw
from paradraft.verifier.native.acceptance import accept, redraw_by_rejection
from paradraft.verifier.native.scheduler import Chunk


class Verdict(NamedTuple):
    tokens: Sequence[int]  # accepted, and one more
    logprobs: Sequence[Logprobs] = ()


def judge(
    chunk: Chunk, logits: Tensor, draws: Sequence[Draw], drawn: Sequence[int], backend: Backend
) -> Verdict:
    if chunk.draft.distributions:
        drawn = redraw_by_rejection(chunk.draft, logits, draws, drawn, backend)
    tokens = accept(chunk.draft.tokens, drawn)
    if (num_top := chunk.sequence.request.num_logprobs) is None or not tokens:
        return Verdict(tokens)
    return Verdict(tokens, list(map(_score, logits, tokens, repeat(num_top))))


def _score(logits: Tensor, token: int, num_top: int) -> Logprobs:
    """Before temperature and any cut-off. One row at a time, so no bit depends on the batch."""
    logprobs = logits.float().log_softmax(0)
    values, tokens = logprobs.topk(min(num_top, len(logprobs)))
    top = zip(tokens.tolist(), values.tolist(), strict=True)
    return Logprobs(logprobs[token].item(), list(top))
