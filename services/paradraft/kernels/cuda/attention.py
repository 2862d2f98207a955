"""Attention over the paged cache for a whole batch, as one Triton kernel.

A tile is a few rows of one span. Each program takes a tile's queries that share a KV head, and
walks their blocks with a running softmax. Lengths are read on the device, so a graph can replay it.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from paradraft.kernels.backend import BLOCK_SIZE, Span, blocks_for
from paradraft.models.spec import LayerSpec

TILE_FIELDS = 5
MIN_LANES = 32  # queries in a program
NO_WINDOW = 2**30


def describe_tiles(spans: Sequence[Span], group: int) -> tuple[list[int], list[int]]:
    """The tiles' fields end to end, and the spans' blocks. A tile of zeros does nothing."""
    rows_per_tile = _count_lanes(group) // group
    tiles, blocks, row = list[int](), list[int](), 0
    for span in spans:
        end = span.start + span.num_rows
        for offset in range(0, span.num_rows, rows_per_tile):
            num_rows = min(rows_per_tile, span.num_rows - offset)
            tiles += (row + offset, num_rows, span.start + offset, end, len(blocks))
        blocks += span.blocks[: blocks_for(end)]
        row += span.num_rows
    return tiles, blocks


def attend(
    tiles: Tensor,
    blocks: Tensor,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: LayerSpec,
) -> Tensor:
    """`queries` is [rows, heads, head_dim]. The caches are [blocks, places, KV heads, head_dim]."""
    _, num_heads, head_dim = queries.shape
    num_kv_heads, queries = keys.shape[2], queries.contiguous()
    attended = torch.zeros_like(queries)
    attend_tile[len(tiles) // TILE_FIELDS, num_kv_heads](
        *(tiles, blocks, queries, keys, values, attended),
        **kernel_constants(num_heads, num_kv_heads, head_dim, mask),
    )
    return attended.flatten(1)


def kernel_constants(
    num_heads: int, num_kv_heads: int, head_dim: int, mask: LayerSpec
) -> dict[str, float]:
    group = num_heads // num_kv_heads
    return {
        "SCALE": head_dim**-0.5,
        "WINDOW": mask.window or NO_WINDOW,
        "CAUSAL": mask.causal,
        "NUM_KV_HEADS": num_kv_heads,
        "GROUP": group,
        "HEAD_DIM": head_dim,
        "PADDED_DIM": max(16, triton.next_power_of_2(head_dim)),
        "LANES": _count_lanes(group),
        "BLOCK": BLOCK_SIZE,
        "FIELDS": TILE_FIELDS,
    }


def _count_lanes(group: int) -> int:
    return max(MIN_LANES, triton.next_power_of_2(group))


@triton.jit(do_not_specialize_on_alignment=["tiles", "blocks"])
def attend_tile(
    tiles: tl.tensor,
    blocks: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    attended: tl.tensor,
    SCALE: tl.constexpr,
    WINDOW: tl.constexpr,
    CAUSAL: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    LANES: tl.constexpr,
    BLOCK: tl.constexpr,
    FIELDS: tl.constexpr,
) -> None:
    tile, kv_head = tiles + FIELDS * tl.program_id(0), tl.program_id(1)
    first_row, num_rows, first_place = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2)
    end = first_place + num_rows if CAUSAL else tl.load(tile + 3)
    table = blocks + tl.load(tile + 4)

    lanes, dims, offsets = tl.arange(0, LANES), tl.arange(0, PADDED_DIM), tl.arange(0, BLOCK)
    rows, in_head = lanes // GROUP, (dims < HEAD_DIM)[None, :]
    heads = ((first_row + rows) * NUM_KV_HEADS + kv_head) * GROUP + lanes % GROUP
    at, is_real = heads[:, None] * HEAD_DIM + dims[None, :], (rows < num_rows)[:, None] & in_head
    query = tl.load(queries + at, mask=is_real, other=0.0)

    peak = tl.full([LANES], -1e30, tl.float32)
    total = tl.zeros([LANES], tl.float32)
    mixed = tl.zeros([LANES, PADDED_DIM], tl.float32)
    for block in range(tl.maximum(first_place - WINDOW + 1, 0) // BLOCK, tl.cdiv(end, BLOCK)):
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
    result = mixed / tl.maximum(total, 1e-30)[:, None]
    tl.store(attended + at, result.to(query.dtype), mask=is_real)
