"""Memory that the C kernels read: packed matrices, gains and KV caches."""

import mmap
from contextlib import suppress

import torch
from torch import Tensor
from torch.nn.functional import pad

from paradraft.nn import c_library
from paradraft.nn.weights import Projection

_SLAB_BYTES = 64 * 2**20
_CACHE_LINE = 64


class Arena:
    """Owns what C points to, in huge pages: a step reads every weight, and would thrash the TLB."""

    def __init__(self, lanes: int) -> None:
        self._lanes = lanes
        self._slabs: list[Tensor] = []
        self._free = torch.empty(0, dtype=torch.uint8)

    def allocate(self, num_bytes: int) -> Tensor:
        """Zeroed bytes, which take up memory only once they are written."""
        if num_bytes > len(self._free):
            slab = mmap.mmap(-1, max(num_bytes, _SLAB_BYTES), flags=mmap.MAP_PRIVATE)
            with suppress(AttributeError, OSError):  # not every system has huge pages
                slab.madvise(mmap.MADV_HUGEPAGE)
            self._free = torch.frombuffer(slab, dtype=torch.uint8)
            self._slabs.append(self._free)
        taken = self._free[:num_bytes]
        self._free = self._free[num_bytes + -num_bytes % _CACHE_LINE :]
        return taken

    def floats(self, tensor: Tensor | None) -> int | None:
        return None if tensor is None else self._keep(tensor.float())

    def matrix(self, projection: Projection) -> c_library.Matrix:
        return self._pack([projection])

    def gated_matrix(self, gate: Projection, up: Projection) -> c_library.Matrix:
        return self._pack([gate, up])

    def _pack(self, parts: list[Projection]) -> c_library.Matrix:
        """Lays out panels as csrc/tile.h reads them: one part fills both halves, or two share."""
        num_outputs, num_inputs = parts[0].weight.shape
        halves = self._in_halves([part.weight for part in parts])  # [panel, half, lane, input]
        biases = [part.bias[:, None] for part in parts if part.bias is not None]
        # fp16 and fp32 weights stay wide, because rounding them would change the model.
        is_bf16 = halves.dtype == torch.bfloat16 or bool((halves.bfloat16() == halves).all())
        if is_bf16:
            panels = halves.bfloat16().permute(0, 3, 2, 1)
        else:
            panels = halves.float().permute(0, 3, 1, 2)
        bias = self.floats(self._in_halves(biases) if biases else None)
        return c_library.Matrix(self._keep(panels), bias, num_inputs, num_outputs, is_bf16)

    def _in_halves(self, parts: list[Tensor]) -> Tensor:
        rows_per_panel = 2 * self._lanes // len(parts)
        padded = [pad(part, (0, 0, 0, -len(part) % rows_per_panel)) for part in parts]
        panels = torch.cat([part.unflatten(0, (-1, rows_per_panel)) for part in padded], dim=1)
        return panels.unflatten(1, (2, self._lanes))

    def _keep(self, tensor: Tensor) -> int:
        copy = self.allocate(tensor.nbytes).view(tensor.dtype).view(tensor.shape)
        return copy.copy_(tensor).data_ptr()
