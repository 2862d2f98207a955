"""Qwen2 and Qwen2.5: biases on queries, keys and values, and a window in later layers."""

from dataclasses import replace

from paradraft.core.files import Json
from paradraft.models.configs import FULL, SLIDING, read_windows
from paradraft.models.families import llama
from paradraft.models.spec import ModelSpec

DEFAULTS = {
    **{"use_sliding_window": False, "sliding_window": 4096},
    **{"max_window_layers": 28, "layer_types": None},
}


def describe(config: Json) -> ModelSpec:
    biased = frozenset({"q_proj", "k_proj", "v_proj"})
    return replace(with_windows(llama.describe(config), config), biased_projections=biased)


def with_windows(spec: ModelSpec, config: Json) -> ModelSpec:
    layer_types = config.get("layer_types") or [
        FULL if depth < config.get("max_window_layers", 28) else SLIDING
        for depth in range(spec.num_layers)
    ]
    window = config.get("sliding_window") if config.get("use_sliding_window") else None
    return spec.with_attentions(window=read_windows(layer_types, window))
