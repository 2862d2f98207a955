"""SmolLM3: Llama, but every fourth layer has no RoPE, and only those may have a window."""

from paradraft.core.files import Json
from paradraft.models.configs import FULL, SLIDING, read_windows
from paradraft.models.families import llama
from paradraft.models.spec import ModelSpec

DEFAULTS = llama.DEFAULTS | {
    **{"rope_theta": 2e6, "num_key_value_heads": 4, "tie_word_embeddings": True},
    **{"no_rope_layer_interval": 4, "no_rope_layers": None, "layer_types": None},
}


def describe(config: Json) -> ModelSpec:
    spec, interval = llama.describe(config), config["no_rope_layer_interval"]
    # In spite of its name, this list has a 1 for each layer with RoPE.
    listed = config["no_rope_layers"] or [(n + 1) % interval for n in range(spec.num_layers)]
    ropes = [spec.ropes[0] if rotates else None for rotates in listed[: spec.num_layers]]
    layer_types = config["layer_types"] or [
        SLIDING if config["use_sliding_window"] and not rope else FULL for rope in ropes
    ]
    windows = read_windows(layer_types, config["sliding_window"])
    return spec.with_attentions(rope=ropes, window=windows)
