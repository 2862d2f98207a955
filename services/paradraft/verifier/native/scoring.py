"""Logprobs: the model's own, before rules, temperature and any cut-off."""

from collections.abc import Sequence

import torch
from torch import Tensor

from paradraft.core.generation import Logprobs
from paradraft.inference.model import LanguageModel
from paradraft.kernels.uploads import upload
from paradraft.verifier.native.chunk import Chunk

ROWS_AT_ONCE = 64  # a whole step's logits could take hundreds of megabytes


def score(logits: Tensor, tokens: Sequence[int], num_top: int | None) -> list[Logprobs]:
    """With one wait. torch sums each row by itself, so no bit depends on the batch."""
    if num_top is None or not tokens:
        return []
    logprobs = logits[: len(tokens)].float().log_softmax(1)
    values, likeliest = logprobs.topk(num_top := min(num_top, logprobs.shape[1]))
    chosen = logprobs.gather(1, upload(tokens, logits.device)[:, None])
    ranks = 1 + (logprobs > chosen).sum(1, keepdim=True)
    rows = torch.cat([part.double() for part in (chosen, ranks, likeliest, values)], 1).tolist()
    return [
        Logprobs(own, list(zip(map(int, top[:num_top]), top[num_top:], strict=True)), int(rank))
        for own, rank, *top in rows
    ]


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
