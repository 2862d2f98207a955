"""Compiles the kernels as real calls would, with no GPU, and prints what each one takes."""

import re
import subprocess
import sys
from pathlib import Path
from tempfile import NamedTemporaryFile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from paradraft.kernels.backend import PaddedSpans
from paradraft.kernels.cuda import attention, layout, rowwise, sampling
from paradraft.kernels.rope import Rotation
from paradraft.models.spec import LayerSpec

# Hidden size, heads, KV heads, their width, and the mask.
SHAPES = [
    (4096, 32, 8, 128, LayerSpec()),
    (576, 9, 3, 64, LayerSpec()),
    (8192, 32, 16, 256, LayerSpec(2048, causal=False)),
]
TARGET = GPUTarget("cuda", int(sys.argv[1]), 32)
launch = triton.JITFunction.run


def only_compile(function, *arguments, warmup, **options):
    kernel = launch(function, *arguments, warmup=True, **options)
    with NamedTemporaryFile() as file:
        Path(file.name).write_bytes(kernel.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        usage = re.findall(
            r"\b(?:REG|STACK|LOCAL):\d+", subprocess.check_output(command, text=True)
        )
    has_mma = "mma." in kernel.asm["ptx"] or "wgmma" in kernel.asm["ptx"]
    print(kernel.name, *usage, f"DYNAMIC:{kernel.metadata.shared} TENSOR_CORES:{has_mma}")


def empty(*shape):
    return torch.empty(shape, dtype=torch.bfloat16)


triton.JITFunction.run = only_compile
triton.runtime.driver.set_active(
    SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: TARGET,
    )
)
indices = torch.zeros(attention.TILE_FIELDS, dtype=torch.long)
for width, num_heads, num_kv_heads, head_dim, mask in SHAPES:
    caches = empty(2, 1, 32, num_kv_heads, head_dim).unbind()
    for num_rows in (1, attention.MAX_SPLIT_ROWS + 1):
        attention.attend(indices, indices, empty(num_rows, num_heads, head_dim), *caches, mask)
    for change in (None, empty(1, width)):
        rowwise.add_and_norm(empty(1, width), change, empty(width), 1e-6)
    projected = empty(1, (num_heads + 2 * num_kv_heads) * head_dim)
    for extras in [(None, None), (Rotation(*empty(2, 1, 1, head_dim)), empty(2, head_dim))]:
        rowwise.place_heads(projected, caches, indices, *extras, 1e-6)
    rowwise.activate(empty(1, 6 * width))
layout.lay_out_on_device(PaddedSpans(indices.view(1, -1), indices, 8), 4, 64)
for size, token_ids in [(151_936, None), (32_000, indices.int())]:
    sampling.sample(empty(1, size), indices[: sampling.DRAW_FIELDS], token_ids)
