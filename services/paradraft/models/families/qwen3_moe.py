"""Qwen3-MoE: Qwen3 with experts in place of most MLPs. A window holds in every layer."""

from dataclasses import replace

from paradraft.core.files import Json
from paradraft.models.configs import SLIDING, read_experts, require
from paradraft.models.families import qwen3
from paradraft.models.spec import LayerSpec, ModelSpec

DEFAULTS = {
    **{"use_sliding_window": False, "sliding_window": 4096, "max_window_layers": None},
    **{"num_experts": 128, "num_local_experts": None, "num_experts_per_tok": 8},
    **{"moe_intermediate_size": 768, "norm_topk_prob": False, "num_key_value_heads": 4},
    **{"decoder_sparse_step": 1, "mlp_only_layers": None},
    **{"use_qk_norm": True, "dual_chunk_attention_config": None},
}


def describe(config: Json) -> ModelSpec:
    require(config, "use_qk_norm", True)
    spec = qwen3.describe(config | {"layer_types": [SLIDING] * config["num_hidden_layers"]})
    sizes = config["num_experts_per_tok"], config["moe_intermediate_size"]
    experts = read_experts(config, *sizes, renormalises=bool(config["norm_topk_prob"]))
    dense, step = config["mlp_only_layers"] or (), config["decoder_sparse_step"]
    layers = (
        layer if depth in dense or (depth + 1) % step else LayerSpec(layer.mixer, 0, experts)
        for depth, layer in enumerate(spec.layers)
    )
    return replace(spec, layers=tuple(layers))
