"""Attention over the paged cache for a whole batch.

A tile is a few rows of one span. Each program takes a tile's queries that share a KV head, and
walks their blocks with a running softmax. Lengths are read on the device, so a graph can replay it.

With few rows, stretches of keys are dealt in turn to several parts, each with a program of its own,
so that a long context fills the GPU.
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
# By a pass's most rows. 16 times the usual 8 KV heads cover an A100's 108 multiprocessors.
PARTS_BY_ROWS = {16: 16, 128: 4}
MAX_STRETCH, STRETCH_BYTES = 128, 2**15  # of keys at once. Fewer leave the memory idle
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
    num_parts = next((count for most, count in PARTS_BY_ROWS.items() if num_rows <= most), 1)
    sizes = {"HEAD_DIM": head_dim, "PADDED_DIM": padded_dim, "PARTS": num_parts}
    attended, is_split = torch.empty_like(queries), num_parts > 1
    parts = [  # their peaks, totals and mixed values
        queries.new_empty(num_rows * num_heads * num_parts * width, dtype=torch.float32)
        if is_split
        else None
        for width in (1, 1, head_dim)
    ]
    _attend_tile[len(tiles) // TILE_FIELDS, num_kv_heads, num_parts](
        *(tiles, blocks, queries, keys, values, attended, *parts),
        SCALE=spec.scale,
        WINDOW=spec.window or NO_WINDOW,
        CAUSAL=spec.causal,
        NUM_KV_HEADS=num_kv_heads,
        GROUP=group,
        LANES=_count_lanes(spec),
        BLOCK=BLOCK_SIZE,
        STRETCH=min(MAX_STRETCH, STRETCH_BYTES // (padded_dim * keys.itemsize)),
        FIELDS=TILE_FIELDS,
        **sizes,
        num_warps=4 if padded_dim <= 128 else 8,
        num_stages=2,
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
    STRETCH: tl.constexpr,
    FIELDS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    """Without `peaks` there is one part, which writes the result."""
    tile, kv_head = tiles + FIELDS * tl.program_id(0), tl.program_id(1)
    first_row, num_rows, first_place = tl.load(tile), _narrow(tile + 1), _narrow(tile + 2)
    if num_rows == 0:
        return
    end = first_place + num_rows if CAUSAL else _narrow(tile + 3)
    table = blocks + tl.load(tile + 4)
    first_key = tl.maximum(first_place - WINDOW + 1, 0) // BLOCK * BLOCK

    lanes, dims, offsets = tl.arange(0, LANES), tl.arange(0, PADDED_DIM), tl.arange(0, STRETCH)
    rows, in_head = lanes // GROUP, (dims < HEAD_DIM)[None, :]
    heads = ((first_row + rows) * NUM_KV_HEADS + kv_head) * GROUP + lanes % GROUP
    at, is_real = heads[:, None] * HEAD_DIM + dims[None, :], (rows < num_rows)[:, None] & in_head
    query = tl.load(queries + at, mask=is_real, other=0.0)

    part, zeros = tl.program_id(2), tl.zeros([LANES], tl.float32)
    peak, total, mixed = zeros + NO_PEAK, zeros, tl.zeros([LANES, PADDED_DIM], tl.float32)
    for start in range(first_key + part * STRETCH, end, PARTS * STRETCH):
        places = start + offsets
        own_blocks = tl.load(table + places // BLOCK, mask=places < end, other=0)
        slots = own_blocks * BLOCK + places % BLOCK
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

    if peaks is None:
        tl.store(attended + at, mixed / total[:, None], mask=is_real)
    else:
        own = heads * PARTS + part
        tl.store(peaks + own, peak, mask=rows < num_rows)
        tl.store(totals + own, total, mask=rows < num_rows)
        tl.store(mixtures + own[:, None] * HEAD_DIM + dims[None, :], mixed, mask=is_real)


@triton.jit
def _narrow(field: tl.tensor) -> tl.tensor:
    """Places fit 32 bits, and a stretch of them then takes half the registers."""
    return tl.load(field).to(tl.int32)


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
    head, dims = tl.program_id(0), tl.arange(0, PADDED_DIM)
    own, in_head = head * PARTS + tl.arange(0, PARTS), dims < HEAD_DIM
    peak = tl.load(peaks + own)
    shares = tl.exp(peak - tl.max(peak))
    at = own[:, None] * HEAD_DIM + dims[None, :]
    mixed = tl.sum(tl.load(mixtures + at, mask=in_head[None, :], other=0.0) * shares[:, None], 0)
    total = tl.sum(tl.load(totals + own) * shares)
    tl.store(attended + head * HEAD_DIM + dims, mixed / total, mask=in_head)
