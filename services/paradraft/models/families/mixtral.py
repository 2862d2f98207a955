"""Mixtral: Mistral with experts in place of each MLP."""

from dataclasses import replace

from paradraft.core.files import Json
from paradraft.models.configs import read_experts
from paradraft.models.families import mistral
from paradraft.models.spec import LayerSpec, ModelSpec

DEFAULTS = {
    **{"sliding_window": None, "num_key_value_heads": 8, "rope_theta": 1e6, "rms_norm_eps": 1e-5},
    **{"num_experts": 8, "num_local_experts": None, "num_experts_per_tok": 2},
}


def describe(config: Json) -> ModelSpec:
    spec = mistral.describe(config)
    experts = read_experts(config, config["num_experts_per_tok"], config["intermediate_size"])
    return replace(spec, layers=tuple(LayerSpec(one.mixer, 0, experts) for one in spec.layers))
