"""Attention over the paged cache for a whole batch.

A tile is a few rows of one span. Each program takes a tile's queries that share a KV head, and
walks their blocks with a running softmax. Lengths are read on the device, so a graph can replay it.

A sequence's blocks are dealt in turn to NUM_PARTS parts. With few rows each part has a program of
its own, so that a long context fills the GPU. With many, one program takes the parts in order.
Both merge the same parts in the same order, so the batch does not change a row's arithmetic.
"""

from array import array
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from paradraft.kernels.backend import BLOCK_SIZE, Span, blocks_for
from paradraft.models.spec import Attention

TILE_FIELDS = 5
MIN_LANES = 32  # queries in a program
NO_WINDOW = 2**30
NUM_PARTS = 16  # times the usual 8 KV heads, one tile then covers an A100's 108 multiprocessors
MAX_SPLIT_ROWS = 64
NO_PEAK = tl.constexpr(-1e30)  # finite, so that an empty part merges without NaN


def count_tile_rows(spec: Attention) -> int:
    return _count_lanes(spec) // spec.group_size


def describe_tiles(spans: Sequence[Span], rows_per_tile: int) -> tuple[list[int], "array[int]"]:
    """The tiles' fields end to end, and the spans' blocks. A tile without rows does nothing."""
    tiles, blocks, row = list[int](), array("q"), 0
    for span in spans:
        end = span.start + span.num_rows
        for offset in range(0, span.num_rows, rows_per_tile):
            num_rows = min(rows_per_tile, span.num_rows - offset)
            tiles += (row + offset, num_rows, span.start + offset, end, len(blocks))
        blocks.extend(span.blocks[: blocks_for(end)])
        row += span.num_rows
    return tiles, blocks


def attend(
    tiles: Tensor,
    blocks: Tensor,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    spec: Attention,
) -> Tensor:
    """`queries` is [rows, heads, head_dim]. The caches are [blocks, places, KV heads, head_dim].

    A row that is in no tile gets any values.
    """
    (num_rows, num_heads, head_dim), num_kv_heads = queries.shape, keys.shape[2]
    group, padded_dim = num_heads // num_kv_heads, max(16, triton.next_power_of_2(head_dim))
    sizes = {"HEAD_DIM": head_dim, "PADDED_DIM": padded_dim, "PARTS": NUM_PARTS}
    attended, is_split = torch.empty_like(queries), num_rows <= MAX_SPLIT_ROWS
    parts = [  # their peaks, totals and mixed values
        queries.new_empty(num_rows * num_heads * NUM_PARTS * width, dtype=torch.float32)
        if is_split
        else None
        for width in (1, 1, head_dim)
    ]
    _attend_tile[len(tiles) // TILE_FIELDS, num_kv_heads, NUM_PARTS if is_split else 1](
        *(tiles, blocks, queries, keys, values, attended, *parts),
        SCALE=spec.scale,
        WINDOW=spec.window or NO_WINDOW,
        CAUSAL=spec.causal,
        NUM_KV_HEADS=num_kv_heads,
        GROUP=group,
        LANES=_count_lanes(spec),
        BLOCK=BLOCK_SIZE,
        FIELDS=TILE_FIELDS,
        **sizes,
        num_warps=4 if padded_dim <= 128 else 8,
        maxnreg=255,  # or the assembler spills, to make room for one more program
    )
    if is_split:
        _merge_parts[(num_rows * num_heads,)](*parts, attended, **sizes, num_warps=1)
    return attended.flatten(1)


def _count_lanes(spec: Attention) -> int:
    """As many of the widest heads would not fit the registers."""
    usual = MIN_LANES if spec.head_dim <= 256 else MIN_LANES // 2
    return max(usual, triton.next_power_of_2(spec.group_size))


@triton.jit(do_not_specialize_on_alignment=["tiles", "blocks"])
def _attend_tile(
    tiles: tl.tensor,
    blocks: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    attended: tl.tensor,
    peaks: tl.tensor,
    totals: tl.tensor,
    mixtures: tl.tensor,
    SCALE: tl.constexpr,
    WINDOW: tl.constexpr,
    CAUSAL: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    LANES: tl.constexpr,
    BLOCK: tl.constexpr,
    FIELDS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    """Without `peaks`, it takes every part and writes the result."""
    tile, kv_head = tiles + FIELDS * tl.program_id(0), tl.program_id(1)
    first_row, num_rows, first_place = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2)
    if num_rows == 0:
        return
    end = first_place + num_rows if CAUSAL else tl.load(tile + 3)
    table = blocks + tl.load(tile + 4)
    first_block, end_block = tl.maximum(first_place - WINDOW + 1, 0) // BLOCK, tl.cdiv(end, BLOCK)

    lanes, dims, offsets = tl.arange(0, LANES), tl.arange(0, PADDED_DIM), tl.arange(0, BLOCK)
    rows, in_head = lanes // GROUP, (dims < HEAD_DIM)[None, :]
    heads = ((first_row + rows) * NUM_KV_HEADS + kv_head) * GROUP + lanes % GROUP
    at, is_real = heads[:, None] * HEAD_DIM + dims[None, :], (rows < num_rows)[:, None] & in_head
    query = tl.load(queries + at, mask=is_real, other=0.0)

    first_part = tl.program_id(2)
    end_part = tl.minimum(PARTS if peaks is None else first_part + 1, end_block)
    all_peak, all_total, all_mixed = _begin(LANES, PADDED_DIM)
    for part in range(first_part, end_part):
        peak, total, mixed = _begin(LANES, PADDED_DIM)
        start = first_block + (part + PARTS - first_block % PARTS) % PARTS
        for block in range(start, end_block, PARTS):
            places, slots = block * BLOCK + offsets, tl.load(table + block) * BLOCK + offsets
            stored = (slots * NUM_KV_HEADS + kv_head)[:, None] * HEAD_DIM + dims[None, :]
            is_written = (places < end)[:, None] & in_head
            key = tl.load(keys + stored, mask=is_written, other=0.0)
            value = tl.load(values + stored, mask=is_written, other=0.0)

            distance = (first_place + rows)[:, None] - places[None, :]
            visible = (places < end)[None, :] & (distance < WINDOW)
            if CAUSAL:
                visible &= distance >= 0
            scores = tl.dot(query, tl.trans(key), input_precision="ieee") * SCALE
            scores = tl.where(visible, scores, float("-inf"))
            new_peak = tl.maximum(peak, tl.max(scores, 1))
            weights, decay = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
            news = tl.dot(weights.to(value.dtype), value, input_precision="ieee")
            peak, total = new_peak, total * decay + tl.sum(weights, 1)
            mixed = mixed * decay[:, None] + news
        all_peak, all_total, all_mixed = _merge(all_peak, all_total, all_mixed, peak, total, mixed)

    if peaks is None:
        tl.store(attended + at, all_mixed / all_total[:, None], mask=is_real)
    else:
        own = heads * PARTS + first_part
        tl.store(peaks + own, all_peak, mask=rows < num_rows)
        tl.store(totals + own, all_total, mask=rows < num_rows)
        tl.store(mixtures + own[:, None] * HEAD_DIM + dims[None, :], all_mixed, mask=is_real)


@triton.jit
def _merge_parts(
    peaks: tl.tensor,
    totals: tl.tensor,
    mixtures: tl.tensor,
    attended: tl.tensor,
    HEAD_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    """Of one head of one row."""
    head, dims = tl.program_id(0) + tl.arange(0, 1), tl.arange(0, PADDED_DIM)[None, :]
    peak, total, mixed = _begin(1, PADDED_DIM)
    for part in tl.static_range(PARTS):
        own = head * PARTS + part
        news = tl.load(mixtures + own[:, None] * HEAD_DIM + dims, mask=dims < HEAD_DIM, other=0.0)
        peak, total, mixed = _merge(
            peak, total, mixed, tl.load(peaks + own), tl.load(totals + own), news
        )
    at = head[:, None] * HEAD_DIM + dims
    tl.store(attended + at, mixed / total[:, None], mask=dims < HEAD_DIM)


@triton.jit
def _begin(LANES: tl.constexpr, DIM: tl.constexpr) -> tuple[tl.tensor, ...]:
    """A softmax over no keys: its peak, its total and its mixed values."""
    zeros = tl.zeros([LANES], tl.float32)
    return zeros + NO_PEAK, zeros, tl.zeros([LANES, DIM], tl.float32)


@triton.jit
def _merge(
    peak: tl.tensor,
    total: tl.tensor,
    mixed: tl.tensor,
    other_peak: tl.tensor,
    other_total: tl.tensor,
    other_mixed: tl.tensor,
) -> tuple[tl.tensor, ...]:
    """The fused multiplications are spelt out, or the two kernels might round differently."""
    new_peak = tl.maximum(peak, other_peak)
    share, other_share = tl.exp(peak - new_peak), tl.exp(other_peak - new_peak)
    shares = tl.broadcast_to(share[:, None], mixed.shape)
    total = tl.fma(total, share, other_total * other_share)
    return new_peak, total, tl.fma(mixed, shares, other_mixed * other_share[:, None])
