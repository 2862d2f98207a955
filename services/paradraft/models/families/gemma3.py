"""Gemma 3: norms after each branch too, GELU, and sliding layers with a RoPE of their own."""

from dataclasses import replace

from paradraft.core.files import Json
from paradraft.models.configs import FULL, SLIDING, read_layer_types, read_windows, require
from paradraft.models.families import llama
from paradraft.models.spec import ModelSpec

SHARED_DEFAULTS = {
    **{"hidden_size": 2304, "intermediate_size": 9216, "max_position_embeddings": 131_072},
    **{"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "layer_types": None},
    **{"hidden_activation": "gelu_pytorch_tanh", "final_logit_softcapping": None},
    "use_bidirectional_attention": None,
}
DEFAULTS = SHARED_DEFAULTS | {
    **{"vocab_size": 262_208, "num_hidden_layers": 26, "query_pre_attn_scalar": 256},
    **{"sliding_window": 4096, "sliding_window_pattern": 6},
    **{"rope_theta": 1e6, "rope_local_base_freq": 1e4},
}


def describe(config: Json) -> ModelSpec:
    layer_types = read_layer_types(config, SLIDING, config["sliding_window_pattern"])
    listed = config.get("rope_parameters") or {}
    if unknown := listed.keys() - {FULL, SLIDING}:
        raise ValueError(
            f"rope_parameters must be given for each layer type, not as {min(unknown)}"
        )
    settings = {
        FULL: (listed.get(FULL) or {}) | (config.get("rope_scaling") or {}),
        SLIDING: {"rope_theta": config["rope_local_base_freq"]} | (listed.get(SLIDING) or {}),
    }
    ropes = [llama.read_attention(with_rope(config, settings[kind])).rope for kind in layer_types]
    return describe_shared(config).with_attentions(
        rope=ropes,
        window=read_windows(layer_types, config["sliding_window"]),
        scale=[float(config["query_pre_attn_scalar"] ** -0.5)] * len(ropes),
    )


def describe_shared(config: Json) -> ModelSpec:
    """With Gemma 4."""
    require(config, "hidden_activation", "gelu_pytorch_tanh")
    require(config, "use_bidirectional_attention", None, False, "vision")
    spec = llama.describe(with_rope(config, {}) | {"hidden_act": "silu"})
    return replace(spec, activation="gelu", has_qk_norms=True, has_post_norms=True)


def with_rope(config: Json, settings: Json) -> Json:
    return config | {"rope_scaling": None, "rope_parameters": settings}
