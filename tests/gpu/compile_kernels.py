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

from paradraft.kernels.backend import PaddedSpans, log_shape
from paradraft.kernels.cuda import attention, experts, layout, recurrent, rowwise, sampling
from paradraft.kernels.layers import Memory
from paradraft.kernels.rope import Rotation
from paradraft.models.spec import Attention, Recurrent


def heads(num_heads, num_kv_heads, head_dim, **traits):
    sizes = {"num_heads": num_heads, "num_kv_heads": num_kv_heads, "head_dim": head_dim}
    return Attention(**sizes, rope=None, scale=0.1, **traits)


# With the hidden size.
SHAPES = [
    (4096, heads(32, 8, 128)),
    (576, heads(9, 3, 64)),
    (8192, heads(32, 16, 256, window=2048, causal=False)),
    (5376, heads(32, 4, 512, has_values=False, norms_values=True)),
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
for width, spec in SHAPES:
    num_heads, num_kv_heads, head_dim = spec.num_heads, spec.num_kv_heads, spec.head_dim
    caches = empty(2, 1, 32, num_kv_heads, head_dim).unbind()
    for num_rows in (*attention.PARTS_BY_ROWS, 1024):
        attention.attend(indices, indices, empty(num_rows, num_heads, head_dim), *caches, spec)
    for change in (None, empty(1, width)):
        rowwise.add_and_norm(empty(1, width), change, empty(width), 1e-6)
    projected = empty(1, (num_heads + 2 * num_kv_heads) * head_dim)
    for extras in [(None, None), (Rotation(*empty(2, 1, 1, head_dim)), empty(2, head_dim))]:
        rowwise.place_heads(projected, spec, caches, indices, *extras, 1e-6)
    for activation in ("silu", "gelu"):
        rowwise.activate(empty(1, 6 * width), activation)
experts.multiply_experts(empty(1, 2048), empty(2, 1536, 2048), indices.view(1, -1))
net = Recurrent(num_key_heads=16, num_value_heads=48, key_dim=128, value_dim=128, kernel_size=4)
memory = Memory(net, [torch.empty(1)] * 4, torch.empty(1), torch.empty(1, *log_shape(net)))
recurrent.recur(indices.repeat(2), empty(1, log_shape(net)[1] + net.value_width), memory)
layout.lay_out_on_device(PaddedSpans(indices.view(1, -1), indices, 8), 4, 64)
for size, token_ids in [(151_936, None), (32_000, indices.int())]:
    sampling.sample(empty(1, size), indices[: sampling.DRAW_FIELDS], token_ids)
