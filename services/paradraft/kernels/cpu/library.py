"""ctypes mirrors of csrc/kernels.h and csrc/pool.h. ctypes releases the GIL during each call."""

import ctypes
from ctypes import (
    CFUNCTYPE,
    POINTER,
    c_char_p,
    c_double,
    c_float,
    c_int,
    c_int32,
    c_size_t,
    c_uint64,
    c_void_p,
)
from functools import cache
from importlib.util import find_spec
from typing import Any

from paradraft.core.settings.engine import INSTRUCTION_SETS

NUM_STREAMS, MAX_ROPES = 4, 2
GROUP_SIZE, GROUPS_PER_SUPER = 32, 8
FP32, BF16, FP16, INT8, CODES_4, CODES_5, CODES_6, CODES_8, CODES_TABLE = range(9)


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class Factors(ctypes.Structure):
    _fields_ = _fields(c_void_p, "halves multipliers")


class Matrix(ctypes.Structure):
    _fields_ = (
        *_fields(c_void_p, "weights bias input_scales output_scales"),
        *_fields(Factors, "scales offsets"),
        ("stream_bytes", c_size_t),
        *_fields(c_int32, "num_inputs num_outputs zero_point format"),
        ("cap", c_float),
    )


class Head(ctypes.Structure):
    _fields_ = (*_fields(Matrix, "exact rough"), ("error_bounds", c_void_p))


class Rope(ctypes.Structure):
    _fields_ = (
        ("inverse_frequencies", c_void_p),
        *_fields(c_int32, "width trained_positions"),
        *_fields(c_float, "magnitude query_growth"),
    )


class Attention(ctypes.Structure):
    _fields_ = (
        *_fields(c_void_p, "query_norm key_norm cache"),
        ("block_bytes", c_size_t),
        *_fields(c_int32, "num_heads num_kv_heads head_dim padded_head_dim window causal"),
        *_fields(c_int32, "has_values norms_values has_gate rope slides owns_cache"),
        ("scale", c_float),
    )


class Recurrent(ctypes.Structure):
    _fields_ = (
        *_fields(c_void_p, "kernel decay_rates step_biases norm memory"),
        ("state_floats", c_size_t),
        *_fields(c_int32, "num_key_heads num_value_heads key_dim value_dim kernel_size"),
        ("cycles_key_heads", c_int32),
    )


class Mlp(ctypes.Structure):
    _fields_ = _fields(Matrix, "gate up down")


class Experts(ctypes.Structure):
    _fields_ = (
        ("each", c_void_p),
        *_fields(Matrix, "router mlp_gate"),
        *_fields(c_void_p, "scales router_norm input_norm output_norm mlp_output_norm"),
        *_fields(c_int32, "num_chosen renormalises"),
    )


class Layer(ctypes.Structure):
    _fields_ = (
        *(("inputs", Matrix * 4), ("output", Matrix)),
        *(("attention", Attention), ("recurrent", Recurrent), ("mlp", Mlp), ("experts", Experts)),
        *_fields(Matrix, "own_gate own_down"),
        *_fields(c_void_p, "mixer_norm after_mixer_norm mlp_norm after_mlp_norm after_own_norm"),
        ("scale", c_float),
    )


class Decoder(ctypes.Structure):
    _fields_ = (
        ("layers", POINTER(Layer)),
        ("ropes", Rope * MAX_ROPES),
        *_fields(c_int32, "num_layers hidden_size has_gelu last_writer max_width max_heads"),
        *_fields(c_int32, "max_head_dim max_chosen max_expert_width"),
        ("cache_format", c_int32),
        ("norm_epsilon", c_float),
    )


class Batch(ctypes.Structure):
    _fields_ = (
        *_fields(c_char_p, "spans blocks"),
        ("layer_inputs", c_void_p),
        *_fields(c_int32, "num_spans num_rows"),
    )


class Draw(ctypes.Structure):
    _fields_ = (
        ("noise_key", c_uint64),
        ("temperature", c_float),
        ("top_p", c_float),
        ("top_k", c_int32),
        ("max_gap", c_float),
        ("follows_vllm", c_int32),
    )


class Chain(ctypes.Structure):
    _fields_ = (
        ("decoder", POINTER(Decoder)),
        ("head", Matrix),
        *_fields(c_void_p, "embedding token_ids token_norm state_norm final_norm"),
        *_fields(c_int32, "norm_before_residual norm_output"),
    )


class Guess(ctypes.Structure):
    _fields_ = (("token", c_int32), ("chance", c_float))


class Seconds(ctypes.Structure):
    _fields_ = _fields(c_double, "decoder attention linear sampling")


_Pool = _Data = c_void_p
_PASS = (_Pool, POINTER(Decoder), POINTER(Batch))
_CHAIN = (_Pool, POINTER(Chain), POINTER(Batch))


class Kernels(ctypes.Structure):
    _fields_ = (
        ("lanes", c_int32),
        ("linear", CFUNCTYPE(None, _Pool, POINTER(Matrix), _Data, _Data, c_int)),
        ("rms_norm", CFUNCTYPE(None, _Pool, _Data, _Data, _Data, c_int, c_int, c_float)),
        ("forward", CFUNCTYPE(c_int, *_PASS, _Data, _Data, _Data, c_int, _Data)),
        ("store_context", CFUNCTYPE(c_int, *_PASS, _Data)),
        ("sample", CFUNCTYPE(c_int, _Pool, _Data, c_int, c_int, _Data, POINTER(Draw), _Data)),
        ("draw", CFUNCTYPE(c_int, _Pool, POINTER(Head), _Data, c_int, POINTER(Draw), _Data)),
        ("probabilities", CFUNCTYPE(c_int, _Pool, _Data, c_int, c_int, POINTER(Draw), _Data)),
        (
            "draft_chain",
            CFUNCTYPE(c_int, *_CHAIN, _Data, _Data, c_int, POINTER(Draw), _Data, c_float),
        ),
        ("read_memory", CFUNCTYPE(None, _Pool, _Data, c_size_t)),
    )


@cache
def load_library() -> ctypes.CDLL | None:
    """None when the package was installed without a C compiler."""
    spec = find_spec("paradraft.kernels.cpu._kernels")
    if spec is None:
        return None
    library = ctypes.CDLL(spec.origin)
    library.find_kernels.restype = POINTER(Kernels)
    library.repack.argtypes = [POINTER(Matrix), c_int, c_int, _Data, c_size_t, c_int]
    library.read_rows.argtypes = [POINTER(Matrix), c_int, _Data, c_size_t, _Data, c_int, _Data]
    library.read_rows.restype = None
    for function in (library.widen_rows, library.narrow_rows):
        function.argtypes, function.restype = [_Data, c_size_t, _Data, c_int, _Data], None
    library.mark_finite_rows.argtypes = [_Data, c_size_t, c_int, _Data]
    library.mark_finite_rows.restype = None
    library.pool_create.restype = _Pool
    library.pool_seconds.argtypes, library.pool_seconds.restype = [_Pool], POINTER(Seconds)
    for function in (library.pool_destroy, library.pool_wake, library.pool_rest):
        function.argtypes, function.restype = [_Pool], None
    return library


def available_instruction_sets() -> list[str]:
    library = load_library()
    return [name for name in INSTRUCTION_SETS if library and library.find_kernels(name.encode())]
