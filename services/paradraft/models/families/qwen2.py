"""Qwen2 and Qwen2.5: biases on queries, keys and values, and a window in later layers."""

from dataclasses import replace

from paradraft.core.files import Json
from paradraft.models.configs import FULL, SLIDING, read_windows
from paradraft.models.families import llama
from paradraft.models.spec import ModelSpec

DEFAULTS = {
    **{"use_sliding_window": False, "sliding_window": 4096},
    **{"max_window_layers": 28, "layer_types": None, "dual_chunk_attention_config": None},
}


def describe(config: Json) -> ModelSpec:
    biased = frozenset({"q_proj", "k_proj", "v_proj"})
    return replace(describe_with_windows(config), biased_projections=biased)


def describe_with_windows(config: Json) -> ModelSpec:
    if chunks := config.get("dual_chunk_attention_config"):  # within one, attention is the usual
        length = min(config["max_position_embeddings"], chunks["chunk_size"] - chunks["local_size"])
        config = config | {"max_position_embeddings": length}
    spec = llama.describe(config)
    layer_types = config.get("layer_types") or [
        FULL if depth < config.get("max_window_layers", 28) else SLIDING
        for depth in range(spec.num_layers)
    ]
    window = config.get("sliding_window") if config.get("use_sliding_window") else None
    return spec.with_attentions(window=read_windows(layer_types, window))
