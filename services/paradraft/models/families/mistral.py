"""Mistral and the first Ministral: Llama with a window, in every layer unless they are listed."""

from paradraft.core.files import Json
from paradraft.models.configs import SLIDING, read_windows
from paradraft.models.families import llama
from paradraft.models.spec import ModelSpec

DEFAULTS = {
    **{"sliding_window": 4096, "layer_types": None},
    **{"num_key_value_heads": 8, "max_position_embeddings": 131_072},
}


def describe(config: Json, *rope_keys: str) -> ModelSpec:
    spec = llama.describe(config, *rope_keys)
    layer_types = config.get("layer_types") or [SLIDING] * spec.num_layers
    return spec.with_attentions(window=read_windows(layer_types, config["sliding_window"]))
