"""What lies between a layer's products, as one Triton kernel each.

A program works on one row, in fp32, so its sums have one order whatever the batch.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from paradraft.kernels.rope import Rotation
from paradraft.models.spec import Attention

VALUES_PER_WARP = 512
ACTIVATION_LANES = 1024
HEADS_AT_ONCE = 8


def add_and_norm(
    hidden: Tensor, change: Tensor | None, gain: Tensor, epsilon: float
) -> tuple[Tensor, Tensor]:
    hidden, (num_rows, width) = hidden.contiguous(), hidden.shape
    summed = hidden if change is None else torch.empty_like(hidden)
    normed, lanes = torch.empty_like(hidden), triton.next_power_of_2(width)
    _add_and_norm_row[(num_rows,)](
        *(hidden, change, gain, summed, normed),
        EPSILON=epsilon,
        WIDTH=width,
        LANES=lanes,
        num_warps=min(max(lanes // VALUES_PER_WARP, 1), 16),
    )
    return summed, normed


def place_heads(
    projected: Tensor,
    spec: Attention,
    caches: Sequence[Tensor],
    slots: Tensor,
    rotation: Rotation | None,
    gains: Tensor | None,
    epsilon: float,
) -> Tensor:
    num_kv_heads = spec.num_kv_heads if spec.source is None else 0
    queries = projected.new_empty(len(projected), spec.num_heads, spec.head_dim)
    _place_heads[len(projected), triton.cdiv(spec.num_heads + num_kv_heads, HEADS_AT_ONCE)](
        *(projected, queries, *caches, slots, *(rotation or (None, None)), gains),
        EPSILON=epsilon,
        WIDTH=projected.shape[1],
        NUM_HEADS=spec.num_heads,
        NUM_KV_HEADS=num_kv_heads,
        HEAD_DIM=spec.head_dim,
        TURNED=rotation.cos.shape[-1] if rotation else spec.head_dim,
        HAS_VALUES=spec.has_values,
        NORMS_VALUES=spec.norms_values,
        LANES=triton.next_power_of_2(spec.head_dim),
        AT_ONCE=HEADS_AT_ONCE,
    )
    return queries


def activate(gate_and_up: Tensor, activation: str) -> Tensor:
    num_rows, width = len(gate_and_up), gate_and_up.shape[1] // 2
    activated = gate_and_up.new_empty(num_rows, width)
    _activate_lanes[num_rows, triton.cdiv(width, ACTIVATION_LANES)](
        gate_and_up, activated, IS_GELU=activation == "gelu", WIDTH=width, LANES=ACTIVATION_LANES
    )
    return activated


@triton.jit
def _add_and_norm_row(
    hidden: tl.tensor,
    change: tl.tensor,
    gain: tl.tensor,
    summed: tl.tensor,
    normed: tl.tensor,
    EPSILON: tl.constexpr,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    lanes = tl.arange(0, LANES)
    at, is_real = tl.program_id(0).to(tl.int64) * WIDTH + lanes, lanes < WIDTH
    row = _load(hidden + at, is_real)
    if change is not None:
        stored = (row + _load(change + at, is_real)).to(summed.dtype.element_ty)
        tl.store(summed + at, stored, mask=is_real)
        row = stored.to(tl.float32)
    scale = tl.rsqrt(tl.sum(row * row) / WIDTH + EPSILON)
    tl.store(normed + at, row * scale * _load(gain + lanes, is_real), mask=is_real)


@triton.jit(do_not_specialize_on_alignment=["slots"])
def _place_heads(
    projected: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    slots: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    gains: tl.tensor,
    EPSILON: tl.constexpr,
    WIDTH: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    TURNED: tl.constexpr,
    HAS_VALUES: tl.constexpr,
    NORMS_VALUES: tl.constexpr,
    LANES: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> None:
    """A row's query heads come first, and then its keys', each of which brings its value's."""
    row, dims = tl.program_id(0).to(tl.int64), tl.arange(0, LANES)[None, :]
    heads = (tl.program_id(1) * AT_ONCE + tl.arange(0, AT_ONCE))[:, None]
    in_head, opposite_dims = dims < HEAD_DIM, (dims + TURNED // 2) % TURNED
    is_real = (heads < NUM_HEADS + NUM_KV_HEADS) & in_head
    source = projected + row * WIDTH + heads * HEAD_DIM
    own, opposite = _load(source + dims, is_real), _load(source + opposite_dims, is_real)
    if gains is not None:
        gain = gains + tl.where(heads < NUM_HEADS, 0, HEAD_DIM)
        scale = tl.rsqrt(tl.sum(own * own, 1) / HEAD_DIM + EPSILON)[:, None]
        own *= scale * _load(gain + dims, is_real)
        opposite *= scale * _load(gain + opposite_dims, is_real)
    if cos is not None:
        turn, turns = row * TURNED + dims, dims < TURNED
        turned = own * _load(cos + turn, turns) + opposite * _load(sin + turn, turns)
        own = tl.where(turns, turned, own)

    is_query, is_key = is_real & (heads < NUM_HEADS), is_real & (heads >= NUM_HEADS)
    tl.store(queries + (row * NUM_HEADS + heads) * HEAD_DIM + dims, own, mask=is_query)
    cached = (tl.load(slots + row) * NUM_KV_HEADS + heads - NUM_HEADS) * HEAD_DIM + dims
    tl.store(keys + cached, own, mask=is_key)
    value = _load(source + HAS_VALUES * NUM_KV_HEADS * HEAD_DIM + dims, is_key)
    if NORMS_VALUES:
        value *= tl.rsqrt(tl.sum(value * value, 1) / HEAD_DIM + EPSILON)[:, None]
    tl.store(values + cached, value, mask=is_key)


@triton.jit
def _activate_lanes(
    gate_and_up: tl.tensor,
    activated: tl.tensor,
    IS_GELU: tl.constexpr,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    row, lanes = tl.program_id(0).to(tl.int64), tl.program_id(1) * LANES + tl.arange(0, LANES)
    source, is_real = gate_and_up + 2 * row * WIDTH + lanes, lanes < WIDTH
    gate, up = _load(source, is_real), _load(source + WIDTH, is_real)
    # 1 + tanh(x) is twice the sigmoid of 2x.
    opening = 1.5957691216 * (gate + 0.044715 * gate * gate * gate) if IS_GELU else gate
    tl.store(activated + row * WIDTH + lanes, gate * tl.sigmoid(opening) * up, mask=is_real)


@triton.jit
def _load(pointers: tl.tensor, is_real: tl.tensor) -> tl.tensor:
    return tl.load(pointers, mask=is_real, other=0.0).to(tl.float32)
