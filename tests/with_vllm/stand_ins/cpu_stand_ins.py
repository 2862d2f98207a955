"""Torch in place of the C++ operators that vLLM's CUDA build lacks on a CPU.

Its scheduler, model runner, samplers and Triton kernels are the real ones, the last interpreted.
vLLM loads this in each of its processes. The Makefile sets the environment that goes with it.
"""

import os
from collections import defaultdict

import torch
from torch.nn import functional


def install():
    if os.environ.get("VLLM_TARGET_DEVICE") != "cpu":
        return
    import vllm.v1.worker.cpu.shm  # noqa: F401  (vLLM's own stand-ins for CUDA streams)
    from vllm import _cpu_ops, _custom_ops
    from vllm.engine.arg_utils import EngineArgs
    from vllm.platforms.cpu import CpuPlatform
    from vllm.v1.worker.gpu.metrics import logits

    torch.ops._C.init_cpu_memory_env = lambda _: None
    _cpu_ops.cpu_attn_get_scheduler_metadata = lambda **_: None
    _cpu_ops.cpu_attn_reshape_and_cache = write_cache
    _cpu_ops.cpu_attention_with_kv_cache = attend
    _cpu_ops.cpu_prepack_moe_weight = lambda weight, _: weight
    _cpu_ops.cpu_fused_moe = mix_experts
    _custom_ops.rms_norm = normalize
    logits._num_nans_kernel = defaultdict(lambda: count_nans)  # the interpreter has no libdevice
    _custom_ops.rotary_embedding = rotate
    EngineArgs.create_engine_config = without_compiling(EngineArgs.create_engine_config)
    CpuPlatform.check_and_update_config = keeping_the_scheduler(CpuPlatform.check_and_update_config)


def keeping_the_scheduler(update_config):
    """On a GPU it is asynchronous, which vLLM turns off for a CPU."""

    def update(config):
        is_asynchronous = config.scheduler_config.async_scheduling
        update_config(config)
        config.scheduler_config.async_scheduling = is_asynchronous

    return staticmethod(update)


def without_compiling(create_config):
    def create(arguments, *args, **kwargs):
        arguments.enforce_eager = True
        arguments.compilation_config.custom_ops = ["none"]
        arguments.kernel_config.enable_jit_warmup = False
        arguments.kv_cache_memory_bytes = arguments.kv_cache_memory_bytes or 2**29
        arguments.block_size = arguments.block_size or 32
        if arguments.dtype == "auto":
            arguments.dtype = "float32"  # so that no text hangs on bf16's rounding
        return create_config(arguments, *args, **kwargs)

    return create


def write_cache(keys, values, key_cache, value_cache, slots, *_, **__):
    """A cache is [blocks, heads, places, head_dim]. Padding has the slot -1."""
    is_real, block_size = slots >= 0, key_cache.shape[2]
    blocks, places = slots[is_real] // block_size, slots[is_real] % block_size
    for cache, rows in ((key_cache, keys), (value_cache, values)):
        cache.transpose(1, 2)[blocks, places] = rows[: len(slots)][is_real]


def attend(*, query, key_cache, value_cache, output, query_start_loc, seq_lens, **settings):
    assert not any(settings[name] for name in ("softcap", "s_aux", "alibi_slopes"))
    bounds, window = query_start_loc.tolist(), settings["sliding_window"]
    for index, length in enumerate(seq_lens.tolist()):
        rows, places = slice(*bounds[index : index + 2]), torch.arange(length)
        distance = places[length - len(query[rows]) :, None] - places
        visible = distance.abs() < (window if window > 0 else length)
        if settings["causal"]:
            visible &= distance >= 0
        needed = visible.any(0)  # blocks that have left the window may hold anything
        block, place = places[needed] // key_cache.shape[2], places[needed] % key_cache.shape[2]
        block = settings["block_table"][index, block]
        own = query[rows], *(c.transpose(1, 2)[block, place] for c in (key_cache, value_cache))
        output[rows] = functional.scaled_dot_product_attention(
            *(heads.transpose(0, 1) for heads in own),
            visible[:, needed],
            scale=settings["scale"],
            enable_gqa=True,
        ).transpose(0, 1)


def mix_experts(output, rows, gate_and_up, down, _, __, shares, chosen, activation, *___):
    assert activation == "silu"
    gate, up = torch.einsum("reih,rh->rei", gate_and_up[chosen], rows).chunk(2, dim=-1)
    by_expert = torch.einsum("rehi,rei->reh", down[chosen], functional.silu(gate) * up)
    output.copy_((by_expert * shares[..., None]).sum(1))


def count_nans(logits, _, counts, *__, **___):
    counts.copy_(logits.isnan().sum(1))


def normalize(output, rows, gain, epsilon):
    """A drafter gives each layer's keys a gain of their own, along the first dimension."""
    while 1 < gain.dim() < rows.dim():
        gain = gain.unsqueeze(-2)
    output.copy_(gain * functional.rms_norm(rows, [rows.shape[-1]], eps=epsilon))


def rotate(positions, queries, keys, head_dim, table, is_neox):
    assert is_neox
    assert keys is None
    cos, sin = table[positions, None].chunk(2, dim=-1)
    first, second = queries.view(len(positions), -1, head_dim).chunk(2, dim=-1)
    turned = torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)
    queries.copy_(turned.view_as(queries))
