"""Logprobs: the model's own, before rules, temperature and any cut-off."""

from collections.abc import Sequence

from torch import Tensor

from paradraft.core.generation import Logprobs
from paradraft.inference.model import LanguageModel
from paradraft.verifier.native.scheduler import Chunk

ROWS_AT_ONCE = 64  # a whole step's logits could take hundreds of megabytes


def score(logits: Tensor, tokens: Sequence[int], num_top: int | None) -> list[Logprobs]:
    """One row at a time, so that no bit depends on the batch."""
    if num_top is None:
        return []
    scored = []
    for row, token in zip(logits, tokens, strict=False):
        logprobs = row.float().log_softmax(0)
        values, likeliest = logprobs.topk(min(num_top, len(logprobs)))
        top = list(zip(likeliest.tolist(), values.tolist(), strict=True))
        chosen = logprobs[token].item()
        scored.append(Logprobs(chosen, top, 1 + int((logprobs > chosen).count_nonzero())))
    return scored


def score_prompt(chunk: Chunk, final_states: Tensor, model: LanguageModel) -> list[Logprobs]:
    """Of the prompt tokens that follow the chunk's rows, unless they were scored before."""
    sequence, start, end, _ = chunk
    request, scored = sequence.request, []
    end = min(end, len(request.prompt) - 1)
    for first in range(max(start, sequence.num_scored), end, ROWS_AT_ONCE):
        last = min(first + ROWS_AT_ONCE, end)
        with model.backend.working():
            logits = model.logits(final_states[first - start : last - start])
        scored += score(logits, request.prompt[first + 1 : last + 1], request.num_prompt_logprobs)
    return scored
