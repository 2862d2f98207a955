"""Matrices rounded to 8-bit integers, and how far their products can then be from the true ones."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

MAX_QUANTIZED_INPUTS = 2**15  # so that 32-bit sums leave each input nine bits and a sign

_ROWS_AT_ONCE = 1024  # a whole head in fp32 could take gigabytes
_LARGEST_WEIGHT = 127
_SMALLEST_SCALE = 2**-40


class Quantized(NamedTuple):
    """A weight is about its integer times its input's scale times its output's."""

    integers: Tensor  # [outputs, inputs]
    input_scales: Tensor
    output_scales: Tensor


def quantize_rows(weight: Tensor) -> Quantized:
    """Inputs get scales too, because some channels of a model's states are far larger than most."""
    parts = weight.split(_ROWS_AT_ONCE)
    squares = torch.stack([part.float().square().sum(0) for part in parts]).sum(0)
    input_scales = (squares / len(weight)).sqrt().clamp(min=_SMALLEST_SCALE)
    integers, output_scales = [], []
    for part in parts:
        levelled = part.float() / input_scales
        output_scales.append((levelled.abs().amax(1) / _LARGEST_WEIGHT).clamp(min=_SMALLEST_SCALE))
        integers.append((levelled / output_scales[-1][:, None]).round().to(torch.int8))
    return Quantized(torch.cat(integers), input_scales, torch.cat(output_scales))


def bound_errors(weight: Tensor, quantized: Quantized) -> Tensor:
    """For each output, the most that the kernels' two products differ, per length of scaled input.

    By Cauchy-Schwarz, each error is at most the product of two lengths. There are three: of the
    rounded weights, of the rounded inputs (csrc/rounding.h), and of fp32 arithmetic on both sides.
    """
    num_inputs = weight.shape[1]
    largest_input = min(2**15 - 1, (2**31 - 1) // _LARGEST_WEIGHT // num_inputs)
    share_of_weights = math.sqrt(num_inputs) * 0.51 / largest_input + (num_inputs + 16) * 2**-23
    bounds = []
    tensors = weight, quantized.integers, quantized.output_scales[:, None]
    for part, integers, scales in zip(*(one.split(_ROWS_AT_ONCE) for one in tensors), strict=True):
        levelled = part.float() / quantized.input_scales
        error = (levelled - integers * scales).norm(dim=1)
        bounds.append(1.01 * (error + share_of_weights * (levelled.norm(dim=1) + error)))
    return torch.cat(bounds) + 2**-50  # the squares of smaller weights may have vanished
