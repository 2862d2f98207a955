"""Where a pass's rows lie, as one array: their positions, their slots, tiles, and then blocks."""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from paradraft.kernels.backend import BLOCK_SIZE, PaddedSpans, Span
from paradraft.kernels.cuda.attention import TILE_FIELDS, describe_tiles
from paradraft.kernels.passes import places_of

FIELDS_PER_ROW = 2 + TILE_FIELDS


class Layout(NamedTuple):
    positions: Tensor
    slots: Tensor
    tiles: Tensor
    blocks: Tensor


def pack_layout(spans: Sequence[Span], size: int, tile_rows: int, spare_slot: int) -> "array[int]":
    """For `size` rows. Those beyond the spans write to the spare slot."""
    positions, slots = places_of(spans)
    tiles, blocks = describe_tiles(spans, tile_rows)
    num_spare = size - len(slots)
    packed = array("q", positions + [0] * num_spare + slots + [spare_slot] * num_spare + tiles)
    return packed + array("q", [0]) * (TILE_FIELDS * size - len(tiles)) + blocks


def unpack_layout(packed: Tensor, size: int) -> Layout:
    return Layout(*packed.tensor_split([size, 2 * size, FIELDS_PER_ROW * size]))


def lay_out_on_device(spans: PaddedSpans, tile_rows: int, spare_slot: int) -> Layout:
    table = spans.table
    num_tiles = triton.cdiv(spans.width, tile_rows)
    positions, slots = table.new_empty(2, len(spans) * spans.width)
    tiles = table.new_empty(len(spans) * num_tiles * TILE_FIELDS)
    _lay_out_span[(len(spans),)](
        *(table, table.stride(0), spans.blocks, positions, slots, tiles),
        *(spans.width, spans.num_ahead, num_tiles, spare_slot),
        TILE_ROWS=tile_rows,
        FIELDS=TILE_FIELDS,
        BLOCK=BLOCK_SIZE,
        LANES=triton.next_power_of_2(spans.width),
        num_warps=1,
    )
    return Layout(positions, slots, tiles, spans.blocks)


@triton.jit(
    do_not_specialize=["width", "num_ahead", "num_tiles", "spare_slot"],
    do_not_specialize_on_alignment=["table", "blocks", "slots"],
)
def _lay_out_span(
    table: tl.tensor,
    stride: tl.tensor,
    blocks: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    tiles: tl.tensor,
    width: tl.tensor,
    num_ahead: tl.tensor,
    num_tiles: tl.tensor,
    spare_slot: tl.tensor,
    TILE_ROWS: tl.constexpr,
    FIELDS: tl.constexpr,
    BLOCK: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    span, lanes = tl.program_id(0), tl.arange(0, LANES)
    own, first_row = table + span * stride, span * width
    first_block, last_end, next_position, num_new = (
        tl.load(own),
        tl.load(own + 1),
        tl.load(own + 2),
        tl.load(own + 3),
    )
    end, first_position = last_end + num_ahead, next_position + num_ahead - width
    num_idle = tl.where(num_new > 0, tl.maximum(width - num_ahead - num_new, 0), width)

    places, is_row = end - width + lanes, lanes < width
    is_real = is_row & (lanes >= num_idle)
    block = tl.load(blocks + first_block + places // BLOCK, mask=is_real, other=0)
    slot = tl.where(is_real, block * BLOCK + places % BLOCK, spare_slot)
    tl.store(slots + first_row + lanes, slot, mask=is_row)
    tl.store(positions + first_row + lanes, first_position + lanes, mask=is_row)

    tile, is_tile = tiles + (span * num_tiles + lanes) * FIELDS, lanes < num_tiles
    row = num_idle + lanes * TILE_ROWS
    tl.store(tile, first_row + row, mask=is_tile)
    tl.store(tile + 1, tl.minimum(tl.maximum(width - row, 0), TILE_ROWS), mask=is_tile)
    tl.store(tile + 2, end - width + row, mask=is_tile)
    tl.store(tile + 3, end, mask=is_tile)
    tl.store(tile + 4, first_block, mask=is_tile)
