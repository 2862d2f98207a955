"""Rows from and to tables, without torch's operators where a step would need them."""

import ctypes
import math
from array import array
from collections.abc import Sequence

import torch
from torch import Tensor

from paradraft.kernels.cpu import library
from paradraft.kernels.cpu.layouts import LAYOUTS
from paradraft.kernels.cpu.machine import address_of
from paradraft.models.blocks import Blocks
from paradraft.models.layers import Weight


def take_rows(table: Weight, places: Sequence[int]) -> Tensor:
    """Each as one row of fp32."""
    (num_held, *shape), count = table.shape, len(places)
    listed, width = _list_places(places, num_held), math.prod(shape)
    if isinstance(table, Tensor) and not (table.dtype == torch.bfloat16 and table.is_contiguous()):
        return table[[*places]].flatten(1).float()
    rows = torch.empty(count, width)
    if isinstance(table, Blocks):
        layout, kind = LAYOUTS[table.format], [*LAYOUTS].index(table.format)
        matrix = library.Matrix(
            num_inputs=width, zero_point=layout.zero_point, format=layout.format
        )
        held = address_of(table.rows, *table.rows.shape, dtype=torch.uint8), table.rows.shape[1]
        _kernels().read_rows(matrix, kind, *held, listed, count, rows.data_ptr())
    else:
        _kernels().widen_rows(table.data_ptr(), width, listed, count, rows.data_ptr())
    return rows


def put_rows(table: Tensor, places: Sequence[int], rows: Tensor) -> None:
    (num_held, *shape), count = table.shape, len(places)
    _kernels().narrow_rows(
        address_of(table, num_held, *shape, dtype=torch.bfloat16),
        math.prod(shape),
        _list_places(places, num_held),
        count,
        address_of(rows, count, *shape),
    )


def mark_finite_rows(rows: Tensor) -> Sequence[int]:
    count, width = rows.shape
    marks = ctypes.create_string_buffer(count)
    _kernels().mark_finite_rows(address_of(rows, count, width), width, count, marks)
    return marks.raw


def _list_places(places: Sequence[int], num_held: int) -> bytes:
    if not 0 <= min(places) <= max(places) < num_held:
        raise IndexError(f"a row lies outside the table of {num_held}")
    return array("q", places).tobytes()


def _kernels() -> ctypes.CDLL:
    kernels = library.load_library()
    assert kernels
    return kernels
