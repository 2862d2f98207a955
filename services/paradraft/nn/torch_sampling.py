"""Gumbel-max sampling with keyed noise: the reference for csrc/sample.h."""

import torch
from torch import Tensor
from torch.nn import functional

from paradraft.sampling import Draw

_LOW_32_BITS = 0xFFFFFFFF


def sample_row(logits: Tensor, draw: Draw, token_ids: Tensor | None) -> Tensor:
    if draw.temperature == 0:
        return logits.argmax()
    if token_ids is None:
        token_ids = torch.arange(len(logits), device=logits.device)
    return (_scale(logits, draw) + gumbel_noise(token_ids.long(), draw.noise_key)).argmax()


def row_probabilities(logits: Tensor, draw: Draw) -> Tensor:
    if draw.temperature == 0:
        return functional.one_hot(logits.argmax(), len(logits)).float()
    return _scale(logits, draw).softmax(0)


def _scale(logits: Tensor, draw: Draw) -> Tensor:
    """Tokens beyond a cut-off get minus infinity."""
    scaled = (logits.float() - logits.max()) / draw.temperature
    scaled.masked_fill_(scaled < -draw.max_gap, -torch.inf)
    if 0 < draw.top_k < len(scaled):
        scaled[scaled < scaled.topk(draw.top_k).values[-1]] = -torch.inf
    if draw.top_p < 1:
        ordered = scaled.sort(descending=True).values
        num_too_few = (ordered.softmax(0).cumsum(0)[:-1] < draw.top_p).sum()
        scaled[scaled < ordered[num_too_few]] = -torch.inf
    return scaled


def gumbel_noise(token_ids: Tensor, key: int) -> Tensor:
    hashed = _scramble(_scramble(token_ids ^ (key & _LOW_32_BITS)) ^ (key >> 32))
    uniform = (((hashed >> 1).float() + 0.5) * 2**-31).clamp(max=1 - 2**-24)
    return -torch.log(-torch.log1p(-uniform))


def _scramble(x: Tensor) -> Tensor:
    """MurmurHash3's finaliser."""
    x = ((x ^ (x >> 16)) * 0x85EBCA6B) & _LOW_32_BITS
    x = ((x ^ (x >> 13)) * 0xC2B2AE35) & _LOW_32_BITS
    return x ^ (x >> 16)
