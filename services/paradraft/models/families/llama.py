"""Llama, from which the other families depart."""

from paradraft.core.errors import UserError
from paradraft.core.files import Json
from paradraft.models.configs import read_dimensions, whole_number
from paradraft.models.rope import read_rope
from paradraft.models.spec import Attention, LayerSpec, ModelSpec

# Configs that were converted from other families keep these. Transformers passes over them.
DEFAULTS = dict.fromkeys(["sliding_window", "use_sliding_window", "max_window_layers"])


def describe(config: Json, *rope_keys: str) -> ModelSpec:
    if config.get("hidden_act", "silu") != "silu":
        raise UserError(f"The activation {config['hidden_act']!r} is not supported; silu is.")
    if not (sizes := read_dimensions(config)).num_layers:
        raise ValueError("it needs a layer")
    layer = LayerSpec(read_attention(config, *rope_keys), whole_number(config["intermediate_size"]))
    attention = ["q_proj", "k_proj", "v_proj", "o_proj"] if config.get("attention_bias") else []
    mlp = ["gate_proj", "up_proj", "down_proj"] if config.get("mlp_bias") else []
    return ModelSpec(
        **vars(sizes),
        layers=(layer,) * sizes.num_layers,
        biased_projections=frozenset(attention + mlp),
    )


def read_attention(config: Json, *rope_keys: str) -> Attention:
    sizes = read_dimensions(config)
    if sizes.num_heads % sizes.num_kv_heads or sizes.head_dim % 2:
        raise ValueError("it needs whole groups of heads and an even head_dim")
    return Attention(
        num_heads=sizes.num_heads,
        num_kv_heads=sizes.num_kv_heads,
        head_dim=sizes.head_dim,
        rope=read_rope(config, sizes.head_dim, sizes.max_positions, rope_keys),
        scale=sizes.head_dim**-0.5,
    )
