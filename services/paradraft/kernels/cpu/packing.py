"""Memory that the C kernels read: packed matrices, gains and KV caches."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from paradraft.core.errors import UserError
from paradraft.kernels.cpu import library
from paradraft.kernels.cpu.layouts import LAYOUTS, MAX_INPUTS, Layout
from paradraft.kernels.cpu.quantization import (
    MAX_QUANTIZED_INPUTS,
    Quantized,
    bound_errors,
    quantize_rows,
)
from paradraft.kernels.cpu.resources import map_huge_pages
from paradraft.models.blocks import Blocks
from paradraft.models.layers import Projection

_SLAB_BYTES = 64 * 2**20
_CACHE_LINE = 64
_STREAM_GAP = 9 * _CACHE_LINE  # or streams a power of two apart would fight over the cache's sets


class Arena:
    """Owns what C points to, in huge pages: a step reads every weight, and would thrash the TLB."""

    device = torch.device("cpu")

    def __init__(self, lanes: int) -> None:
        self._lanes = lanes
        self._slabs: list[Tensor] = []
        self._free = torch.empty(0, dtype=torch.uint8)

    def allocate(self, num_bytes: int) -> Tensor:
        """Zeroed bytes, which take up memory only once they are written."""
        if num_bytes > len(self._free):
            slab = map_huge_pages(max(num_bytes, _SLAB_BYTES))
            self._free = torch.frombuffer(slab, dtype=torch.uint8)
            self._slabs.append(self._free)
        taken = self._free[:num_bytes]
        self._free = self._free[num_bytes + -num_bytes % _CACHE_LINE :]
        return taken

    def floats(self, tensor: Tensor | None) -> int | None:
        return None if tensor is None else self._keep(tensor.float())

    def keep_bytes(self, data: bytes) -> int:
        return self._keep(torch.frombuffer(bytearray(data), dtype=torch.uint8))

    def matrix(self, projection: Projection, *, quantize: bool = False) -> library.Matrix:
        weight, (num_outputs, num_inputs) = projection.weight, projection.weight.shape
        matrix = library.Matrix(num_inputs=num_inputs, num_outputs=num_outputs, cap=projection.cap)
        if projection.bias is not None:
            matrix.bias = self.floats(self._in_halves(projection.bias))
        if isinstance(weight, Blocks):
            self._keep_blocks(matrix, weight)
            return matrix
        halves = self._in_halves(weight)
        if quantize and num_inputs <= MAX_QUANTIZED_INPUTS:
            self._keep_quantized(matrix, quantize_rows(halves.flatten(0, 2)))
        elif halves.dtype == torch.float16:
            self._keep_panels(matrix, halves.permute(0, 3, 1, 2), library.FP16)
        # Other weights stay wide, because rounding them would change the model.
        elif halves.dtype == torch.bfloat16 or (halves.bfloat16() == halves).all():
            self._keep_panels(matrix, halves.bfloat16().permute(0, 3, 2, 1), library.BF16)
        else:
            self._keep_panels(matrix, halves.float().permute(0, 3, 1, 2), library.FP32)
        return matrix

    def head(self, exact: library.Matrix, weight: Tensor) -> library.Head:
        padded = self._in_halves(weight).flatten(0, 2)
        rough = library.Matrix(num_inputs=exact.num_inputs, num_outputs=exact.num_outputs)
        rough.bias, rough.cap = exact.bias, exact.cap
        self._keep_quantized(rough, quantized := quantize_rows(padded))
        return library.Head(exact, rough, self.floats(bound_errors(padded, quantized)))

    def _in_halves(self, outputs: Tensor) -> Tensor:
        """[panel, half, lane, ...]"""
        return _pad_to(outputs, 0, 2 * self._lanes).unflatten(0, (-1, 2, self._lanes))

    def _keep_blocks(self, matrix: library.Matrix, blocks: Blocks) -> None:
        if matrix.num_inputs > MAX_INPUTS:
            raise UserError(f"A quantised matrix may have at most {MAX_INPUTS:,} inputs.")
        layout, rows = LAYOUTS[blocks.format], blocks.rows.contiguous()
        num_outputs = len(rows) + -len(rows) % (2 * self._lanes)
        num_groups = num_outputs * matrix.num_inputs // library.GROUP_SIZE
        matrix.format, matrix.zero_point = layout.format, layout.zero_point
        matrix.stream_bytes = 4 * num_groups + _STREAM_GAP
        matrix.weights = self.allocate(layout.bits * matrix.stream_bytes).data_ptr()
        matrix.scales = self._allocate_factors(layout, num_groups)
        if layout.has_offsets:
            matrix.offsets = self._allocate_factors(layout, num_groups)
        kernels, kind = library.load_library(), [*LAYOUTS].index(blocks.format)
        source, num_threads = (rows.data_ptr(), rows.shape[1]), torch.get_num_threads()
        if not kernels or kernels.repack(matrix, self._lanes, kind, *source, num_threads):
            raise OSError(f"Cannot start {num_threads} threads.")

    def _allocate_factors(self, layout: Layout, num_groups: int) -> library.Factors:
        halves = self.allocate(2 * num_groups // layout.groups_per_half)
        multipliers = self.allocate(layout.multipliers * num_groups)
        return library.Factors(
            halves.data_ptr(), multipliers.data_ptr() if layout.multipliers else None
        )

    def _keep_quantized(self, matrix: library.Matrix, quantized: Quantized) -> None:
        matrix.input_scales = self.floats(quantized.input_scales)
        matrix.output_scales = self.floats(quantized.output_scales)
        pairs = _pad_to(quantized.integers, 1, 2).unflatten(1, (-1, 2))
        panels = pairs.unflatten(0, (-1, 2, self._lanes)).permute(0, 3, 2, 4, 1)
        self._keep_panels(matrix, panels, library.INT8)

    def _keep_panels(self, matrix: library.Matrix, panels: Tensor, weight_format: int) -> None:
        """Deals the inputs of `panels` [panel, input, ...] out to streams, as csrc/panel.h says."""
        panels = _pad_to(panels, 1, library.NUM_STREAMS)
        streams = panels.unflatten(1, (-1, library.NUM_STREAMS)).movedim(2, 0)
        matrix.weights, matrix.stream_bytes = self._keep(streams), streams[0].nbytes
        matrix.format = weight_format

    def _keep(self, tensor: Tensor) -> int:
        copy = self.allocate(tensor.nbytes).view(tensor.dtype).view(tensor.shape)
        _copy(tensor, copy)
        return copy.data_ptr()


def _copy(source: Tensor, target: Tensor) -> None:
    """torch is slow where the last dimension has only two values, so those go one by one."""
    if source.ndim > 1 and source.shape[-1] == 2:
        for halves in zip(source.unbind(-1), target.unbind(-1), strict=True):
            _copy(*halves)
    else:
        target.copy_(source)


def _pad_to(tensor: Tensor, dim: int, multiple: int) -> Tensor:
    """With zeros. It makes no copy where none are needed."""
    num_missing = -tensor.shape[dim] % multiple
    return (
        pad(tensor, [0, 0] * (tensor.ndim - 1 - dim) + [0, num_missing]) if num_missing else tensor
    )
