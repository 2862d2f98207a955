"""Llama, from which the other families depart."""

from paradraft.core.errors import UserError
from paradraft.core.files import Json
from paradraft.models.rope import read_rope
from paradraft.models.spec import LayerSpec, ModelSpec, read_dimensions, whole_number


def describe(config: Json) -> ModelSpec:
    if config.get("hidden_act", "silu") != "silu":
        raise UserError(f"The activation {config['hidden_act']!r} is not supported; silu is.")
    sizes = read_dimensions(config)
    if not sizes.num_layers or sizes.num_heads % sizes.num_kv_heads or sizes.head_dim % 2:
        raise ValueError("it needs a layer, whole groups of heads and an even head_dim")
    attention = ["q_proj", "k_proj", "v_proj", "o_proj"] if config.get("attention_bias") else []
    mlp = ["gate_proj", "up_proj", "down_proj"] if config.get("mlp_bias") else []
    return ModelSpec(
        **vars(sizes),
        intermediate_size=whole_number(config["intermediate_size"]),
        rope=read_rope(config, sizes.head_dim, sizes.max_positions),
        layers=(LayerSpec(),) * sizes.num_layers,
        biased_projections=frozenset(attention + mlp),
    )
