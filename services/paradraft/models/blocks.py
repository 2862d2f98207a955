"""Matrices in GGUF's quantised types, whose rows are blocks of small integers with their scales."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from paradraft.models.tensors import BLOCK_TYPES

_WEIGHTS_AT_ONCE = 2**20  # a whole head in fp32 could take gigabytes


@dataclass(frozen=True)
class Blocks:
    """It has the few members of a tensor that a matrix of weights needs."""

    format: str
    rows: Tensor  # [outputs, bytes], as the file holds them

    @property
    def shape(self) -> tuple[int, int]:
        size = BLOCK_TYPES[self.format]
        return len(self.rows), self.rows.shape[1] // size.num_bytes * size.num_weights

    @property
    def nbytes(self) -> int:
        return self.rows.nbytes

    def index_select(self, dim: int, indices: Tensor) -> Self:
        assert dim == 0
        return type(self)(self.format, self.rows.index_select(0, indices))

    def to(self, dtype: torch.dtype) -> Tensor:
        """In fp32 the weights are exact."""
        import gguf

        dense, kind = torch.empty(self.shape, dtype=dtype), gguf.GGMLQuantizationType[self.format]
        step = _rows_at_once(self.shape[1])
        for rows, target in zip(self.rows.split(step), dense.split(step), strict=True):
            target.copy_(torch.from_numpy(gguf.dequantize(rows.numpy(), kind)))
        return dense


def round_to_blocks(weight: Tensor, format: str) -> Blocks:
    """To the bytes that llama.cpp would write. The gguf package takes several times as long."""
    round_part = {"Q8_0": _round_to_8_bits, "Q4_0": _round_to_4_bits}[format]
    parts = []
    for part in weight.split(_rows_at_once(weight.shape[1])):
        scales, codes = round_part(part.float().unflatten(1, (-1, 32)))
        parts.append(torch.cat([scales.half().view(torch.uint8), codes], dim=2).flatten(1))
    return Blocks(format, torch.cat(parts))


def _round_to_8_bits(blocks: Tensor) -> tuple[Tensor, Tensor]:
    scales = blocks.abs().amax(2, keepdim=True) / 127
    scaled = blocks * _invert(scales)
    codes = scaled.trunc() + (2 * scaled.frac()).trunc()  # halves go away from zero
    return scales, codes.to(torch.int8).view(torch.uint8)


def _round_to_4_bits(blocks: Tensor) -> tuple[Tensor, Tensor]:
    scales = blocks.gather(2, blocks.abs().argmax(2, keepdim=True)) / -8
    low, high = (blocks * _invert(scales) + 8.5).clamp(max=15).to(torch.uint8).chunk(2, dim=2)
    return scales, low | high << 4


def _invert(scales: Tensor) -> Tensor:
    return torch.where(scales == 0, 0, 1 / scales)


def _rows_at_once(num_inputs: int) -> int:
    return max(1, _WEIGHTS_AT_ONCE // num_inputs)
