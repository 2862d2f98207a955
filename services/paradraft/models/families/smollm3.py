"""SmolLM3: Llama, but every fourth layer has no RoPE, and only those may have a window."""

from paradraft.core.files import Json
from paradraft.models.families import llama
from paradraft.models.spec import ModelSpec, read_windows

_DEFAULTS = {
    "rope_theta": 2e6,
    "num_key_value_heads": 4,
    "no_rope_layer_interval": 4,
    "tie_word_embeddings": True,
}


def describe(config: Json) -> ModelSpec:
    config = _DEFAULTS | config
    spec, interval = llama.describe(config), config["no_rope_layer_interval"]
    # In spite of its name, this list has a 1 for each layer with RoPE.
    listed = config.get("no_rope_layers") or [(n + 1) % interval for n in range(spec.num_layers)]
    has_rope, window = [*map(bool, listed[: spec.num_layers])], config.get("sliding_window")
    layer_types = config.get("layer_types") or [
        "sliding_attention"
        if config.get("use_sliding_window") and not rotates
        else "full_attention"
        for rotates in has_rope
    ]
    return spec.with_layers(has_rope=has_rope, window=read_windows(layer_types, window))
