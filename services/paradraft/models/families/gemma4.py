"""Gemma 4: Gemma 3, whose full layers have heads of their own size.

Small models add an embedding for each layer, and their last layers read earlier ones' keys and
values. One has experts beside each MLP.
"""

from dataclasses import replace

from paradraft.core.errors import UserError
from paradraft.core.files import Json
from paradraft.models.configs import (
    FULL,
    SLIDING,
    read_experts,
    read_layer_types,
    read_windows,
    require,
    whole_number,
)
from paradraft.models.families import gemma3, llama
from paradraft.models.rope import PARTIAL
from paradraft.models.spec import Attention, Experts, LayerSpec, ModelSpec

DEFAULTS = gemma3.SHARED_DEFAULTS | {
    **{"vocab_size": 262_144, "num_hidden_layers": 30, "sliding_window": 512},
    **{"global_head_dim": 512, "num_global_key_value_heads": None, "attention_k_eq_v": False},
    **{"hidden_size_per_layer_input": 256, "vocab_size_per_layer_input": 262_144},
    **{"num_kv_shared_layers": 0, "use_double_wide_mlp": False, "per_layer_config": None},
    **{"enable_moe_block": False, "num_experts": None, "top_k_experts": None},
    **{"moe_intermediate_size": None, "expert_intermediate_size": None},
}
UNIFIED_DEFAULTS = DEFAULTS | {
    **{"hidden_size_per_layer_input": 0, "sliding_window": 1024},
    "max_position_embeddings": 262_144,
}
ROPES: Json = {
    SLIDING: {"rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "rope_theta": 1e6, PARTIAL: 0.25},
}


def describe(config: Json) -> ModelSpec:
    spec = gemma3.describe_shared(config)
    if input_width := whole_number(config["hidden_size_per_layer_input"] or 0):
        require(config, "vocab_size_per_layer_input", spec.vocab_size)
    layer_types = [*read_layer_types(config, SLIDING, 6)[:-1], FULL]
    num_own = spec.num_layers - whole_number(config["num_kv_shared_layers"] or 0)
    sources = {kind: depth for depth, kind in enumerate(layer_types[: max(0, num_own)])}
    if sources.keys() != {*layer_types}:
        raise UserError("Layers that read another model's keys and values are not supported.")

    layers, experts = list[LayerSpec](), _read_experts(config)
    for depth, (kind, usual) in enumerate(zip(layer_types, spec.layers, strict=True)):
        attention, width = _read_attention(config, kind, depth), usual.mlp_width
        if depth >= num_own:
            if attention != layers[sources[kind]].mixer:
                raise ValueError(f"layer {depth} differs from the one whose keys it reads")
            attention = replace(attention, source=sources[kind])
            width *= 2 if config["use_double_wide_mlp"] else 1
        layers.append(LayerSpec(attention, width, experts))
    spec = replace(spec, layers=tuple(layers), scales_layers=True, layer_input_width=input_width)
    if len(spec.ropes) > len(ROPES):
        raise UserError("Heads of several sizes within one layer type are not supported.")
    return spec


def _read_attention(config: Json, kind: str, depth: int) -> Attention:
    has_values, own = kind == SLIDING or not config["attention_k_eq_v"], {}
    if config["per_layer_config"] is not None:
        own = {int(key): one for key, one in config["per_layer_config"].items()}.get(depth, {})
    elif kind == FULL:
        own["head_dim"] = config["global_head_dim"]
        if not has_values and config["num_global_key_value_heads"]:
            own["num_key_value_heads"] = config["num_global_key_value_heads"]
    if unknown := own.keys() - {"head_dim", "num_key_value_heads"}:
        raise UserError(f"A layer's own {min(unknown)} is not supported.")
    rope = (config.get("rope_parameters") or ROPES)[kind]
    keys = [PARTIAL] if rope.get("rope_type") == "proportional" else []
    usual = llama.read_attention(gemma3.with_rope(config | own, rope), *keys)
    (window,) = read_windows([kind], config["sliding_window"])
    return replace(usual, scale=1.0, window=window, has_values=has_values, norms_values=True)


def _read_experts(config: Json) -> Experts | None:
    if not config["enable_moe_block"]:
        return None
    width = config["moe_intermediate_size"] or config["expert_intermediate_size"]
    return read_experts(config, config["top_k_experts"], width, has_own_norms=True)
