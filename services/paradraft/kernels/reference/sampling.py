"""Gumbel-max sampling with keyed noise: the reference for csrc/sample.h. It awaits no result."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from paradraft.core.sampling import Draw, absorb, scramble
from paradraft.kernels.uploads import upload

ROWS_AT_ONCE = 64  # the noise takes tens of bytes a logit


def sample_rows(logits: Tensor, draws: Sequence[Draw], token_ids: Tensor | None) -> Tensor:
    if not any(draw.temperature for draw in draws):
        return logits.argmax(1)
    if len(draws) > ROWS_AT_ONCE:
        parts = [slice(i, i + ROWS_AT_ONCE) for i in range(0, len(draws), ROWS_AT_ONCE)]
        return torch.cat([sample_rows(logits[part], draws[part], token_ids) for part in parts])
    if token_ids is None:
        token_ids = torch.arange(logits.shape[1], device=logits.device)
    keys = [(*divmod(d.noise_key, 2**32), d.follows_vllm, d.temperature > 0) for d in draws]
    high, low, follows_vllm, is_sampled = upload(keys, logits.device).split(1, dim=1)
    mixed = scramble(token_ids.long() ^ low)
    if any(draw.follows_vllm for draw in draws):
        mixed = absorb(low, token_ids.long()).where(follows_vllm.bool(), mixed)
    return (_scale(logits, draws) + is_sampled * _noise(mixed ^ high)).argmax(1)


def row_probabilities(logits: Tensor, draws: Sequence[Draw]) -> Tensor:
    is_sampled = upload([[draw.temperature > 0] for draw in draws], logits.device, torch.bool)
    certain = functional.one_hot(logits.argmax(1), logits.shape[1])
    return _scale(logits, draws).softmax(1).where(is_sampled, certain)


def gumbel_noise(token_ids: Tensor, draw: Draw) -> Tensor:
    high, low = divmod(draw.noise_key, 2**32)
    mixed = absorb(low, token_ids) if draw.follows_vllm else scramble(token_ids ^ low)
    return _noise(mixed ^ high)


def _scale(logits: Tensor, draws: Sequence[Draw]) -> Tensor:
    """Tokens beyond a cut-off get minus infinity."""
    width, device = logits.shape[1], logits.device
    settings = [(d.temperature or 1, d.max_gap, d.top_p if d.top_p < 1 else 2) for d in draws]
    temperature, max_gap, top_p = upload(settings, device, torch.float32).split(1, dim=1)
    scaled = (logits.float() - logits.amax(1, keepdim=True)) / temperature
    scaled.masked_fill_(scaled < -max_gap, -torch.inf)
    if any(draw.top_k or draw.top_p < 1 for draw in draws):
        ordered = scaled.sort(descending=True).values
        last = upload([[min(draw.top_k or width, width) - 1] for draw in draws], device)
        kth = ordered.gather(1, last)
        ordered.masked_fill_(ordered < kth, -torch.inf)
        num_too_few = (ordered.softmax(1).cumsum(1)[:, :-1] < top_p).sum(1, keepdim=True)
        scaled.masked_fill_(scaled < kth.maximum(ordered.gather(1, num_too_few)), -torch.inf)
    return scaled


def _noise(keyed_ids: Tensor) -> Tensor:
    uniform = (((scramble(keyed_ids) >> 1).float() + 0.5) * 2**-31).clamp(max=1 - 2**-24)
    return -torch.log(-torch.log1p(-uniform))
