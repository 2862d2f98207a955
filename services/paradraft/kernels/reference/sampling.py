"""Gumbel-max sampling with keyed noise: the reference for csrc/sample.h. It awaits no result."""

from collections.abc import Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from paradraft.core.sampling import Draw

ROWS_AT_ONCE = 64  # the noise takes tens of bytes a logit

_LOW_32_BITS = 0xFFFFFFFF


def upload(
    values: Sequence[Any] | NDArray[Any], device: torch.device, dtype: torch.dtype = torch.long
) -> Tensor:
    """A copy from memory that is not pinned would wait for all that the GPU is doing."""
    host = torch.as_tensor(values, dtype=dtype)
    return host.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else host


def sample_rows(logits: Tensor, draws: Sequence[Draw], token_ids: Tensor | None) -> Tensor:
    if not any(draw.temperature for draw in draws):
        return logits.argmax(1)
    if len(draws) > ROWS_AT_ONCE:
        parts = [slice(i, i + ROWS_AT_ONCE) for i in range(0, len(draws), ROWS_AT_ONCE)]
        return torch.cat([sample_rows(logits[part], draws[part], token_ids) for part in parts])
    if token_ids is None:
        token_ids = torch.arange(logits.shape[1], device=logits.device)
    keys = [(*divmod(draw.noise_key, 2**32), draw.temperature > 0) for draw in draws]
    high, low, is_sampled = upload(keys, logits.device).split(1, dim=1)
    return (_scale(logits, draws) + is_sampled * _noise(token_ids.long(), high, low)).argmax(1)


def row_probabilities(logits: Tensor, draws: Sequence[Draw]) -> Tensor:
    is_sampled = upload([[draw.temperature > 0] for draw in draws], logits.device, torch.bool)
    certain = functional.one_hot(logits.argmax(1), logits.shape[1])
    return _scale(logits, draws).softmax(1).where(is_sampled, certain)


def gumbel_noise(token_ids: Tensor, key: int) -> Tensor:
    return _noise(token_ids, *divmod(key, 2**32))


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


def _noise(token_ids: Tensor, high: Tensor | int, low: Tensor | int) -> Tensor:
    hashed = _scramble(_scramble(token_ids ^ low) ^ high)
    uniform = (((hashed >> 1).float() + 0.5) * 2**-31).clamp(max=1 - 2**-24)
    return -torch.log(-torch.log1p(-uniform))


def _scramble(x: Tensor) -> Tensor:
    """MurmurHash3's finaliser."""
    x = ((x ^ (x >> 16)) * 0x85EBCA6B) & _LOW_32_BITS
    x = ((x ^ (x >> 13)) * 0xC2B2AE35) & _LOW_32_BITS
    return x ^ (x >> 16)
