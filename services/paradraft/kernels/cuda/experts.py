"""Products with the chosen experts. Rows are sorted on the device, so a graph can replay it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE_ROWS, TILE_OUTPUTS, TILE_INPUTS = 32, 64, 64


def multiply_experts(inputs: Tensor, weights: Tensor, chosen: Tensor) -> Tensor:
    (num_experts, num_outputs, num_inputs), num_choices = weights.shape, chosen.numel()
    experts, order = chosen.flatten().sort()
    bounds = torch.searchsorted(experts, torch.arange(num_experts + 1, device=chosen.device))
    outputs = inputs.new_empty(num_choices, num_outputs)
    _multiply_expert[triton.cdiv(num_outputs, TILE_OUTPUTS), num_experts](
        *(inputs.contiguous(), weights, outputs, order, bounds),
        CHOICES_PER_INPUT=num_choices // len(inputs),
        NUM_OUTPUTS=num_outputs,
        NUM_INPUTS=num_inputs,
        ROWS=TILE_ROWS,
        OUTPUTS=TILE_OUTPUTS,
        INPUTS=TILE_INPUTS,
    )
    return outputs


@triton.jit
def _multiply_expert(
    inputs: tl.tensor,
    weights: tl.tensor,
    outputs: tl.tensor,
    order: tl.tensor,
    bounds: tl.tensor,
    CHOICES_PER_INPUT: tl.constexpr,
    NUM_OUTPUTS: tl.constexpr,
    NUM_INPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
) -> None:
    """Some outputs of one expert, for all the rows that chose it. Without any, it reads nothing."""
    expert, columns = tl.program_id(1), tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS)
    own = weights + (expert.to(tl.int64) * NUM_OUTPUTS + columns[None, :]) * NUM_INPUTS
    is_column, end = (columns < NUM_OUTPUTS)[None, :], tl.load(bounds + expert + 1)
    for first in range(tl.load(bounds + expert), end, ROWS):
        places = (first + tl.arange(0, ROWS))[:, None]
        choices, is_row = tl.load(order + places, mask=places < end, other=0), places < end
        rows = inputs + choices // CHOICES_PER_INPUT * NUM_INPUTS
        sums = tl.zeros([ROWS, OUTPUTS], tl.float32)
        for start in range(0, NUM_INPUTS, INPUTS):
            dims = start + tl.arange(0, INPUTS)
            is_input = dims < NUM_INPUTS
            left = tl.load(rows + dims[None, :], mask=is_row & is_input[None, :], other=0.0)
            right = tl.load(own + dims[:, None], mask=is_column & is_input[:, None], other=0.0)
            sums = tl.dot(left, right, sums, input_precision="ieee")
        tl.store(outputs + choices * NUM_OUTPUTS + columns[None, :], sums, mask=is_row & is_column)
