"""Qwen3.5 with experts, beside a shared one that has a gate."""

from dataclasses import replace

from paradraft.core.files import Json
from paradraft.models.configs import read_experts, require
from paradraft.models.families import qwen3_5
from paradraft.models.spec import ModelSpec

DEFAULTS = qwen3_5.DEFAULTS | {
    **{"num_experts": 256, "num_experts_per_tok": 8, "num_key_value_heads": 2},
    **{"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512},
    **{"norm_topk_prob": True, "decoder_sparse_step": 1},
}


def describe(config: Json) -> ModelSpec:
    require(config, "norm_topk_prob", True)
    require(config, "decoder_sparse_step", 1)
    if not (width := config["shared_expert_intermediate_size"]):
        raise ValueError("it needs a shared expert")
    spec = qwen3_5.describe(config | {"intermediate_size": width})
    sizes = config["num_experts_per_tok"], config["moe_intermediate_size"]
    experts = read_experts(config, *sizes, gates_mlp=True)
    return replace(
        spec,
        layers=tuple(replace(layer, experts=experts) for layer in spec.layers),
        mtp_layer=spec.mtp_layer and replace(spec.mtp_layer, experts=experts),
    )
