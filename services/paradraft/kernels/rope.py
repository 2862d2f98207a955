"""Rotary position embeddings as tensors."""

import math
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from paradraft.models.rope import Rope


@cache
def inverse_frequencies(rope: Rope, device: torch.device) -> Tensor:
    """[width / 2]"""
    usual = 1.0 / rope.theta ** (torch.arange(0, rope.width, 2).float() / rope.width)
    usual /= torch.tensor(rope.divisors or 1)
    scaled, (low, high) = usual / rope.factor, rope.ramp
    if rope.scaling == "llama3":
        turns = rope.trained_positions * usual / (2 * math.pi)
        scaled = torch.lerp(scaled, usual, ((turns - low) / (high - low)).clamp(0, 1))
    elif rope.scaling == "yarn":
        share = (torch.arange(len(usual)) - low) / (high - low or 0.001)
        scaled = torch.lerp(usual, scaled, share.clamp(0, 1))
    return scaled.to(device)


class Rotation(NamedTuple):
    """Turns heads [..., rows, heads, head_dim]. Its tables are [..., rows, 1, width]."""

    cos: Tensor
    sin: Tensor  # negated in the first half

    def __call__(self, heads: Tensor) -> Tensor:
        if (width := self.cos.shape[-1]) < heads.shape[-1]:
            return torch.cat([self(heads[..., :width]), heads[..., width:]], dim=-1)
        return heads * self.cos + heads.roll(width // 2, dims=-1) * self.sin


def rotation(rope: Rope, positions: Tensor, dtype: torch.dtype) -> Rotation:
    """To `positions` [..., rows]."""
    angles = positions[..., None, None] * inverse_frequencies(rope, positions.device)
    cos, sin = ((part * rope.magnitude).to(dtype) for part in (angles.cos(), angles.sin()))
    return Rotation(torch.cat([cos, cos], dim=-1), torch.cat([-sin, sin], dim=-1))
