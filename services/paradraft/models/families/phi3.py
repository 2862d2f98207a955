"""Phi-3 and Phi-4: Mistral, with RoPE that may be LongRoPE and may turn only part of a head."""

from paradraft.core.files import Json
from paradraft.models.families import mistral
from paradraft.models.rope import PARTIAL
from paradraft.models.spec import ModelSpec

_TRAINED = "original_max_position_embeddings"
DEFAULTS = {"sliding_window": None, "rms_norm_eps": 1e-5, PARTIAL: None, _TRAINED: 4096}


def describe(config: Json) -> ModelSpec:
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if rope.get("rope_type", rope.get("type")) in ("su", "yarn"):  # LongRoPE's early names
        rope = rope | {"rope_type": "longrope"}
    return mistral.describe(config | {"rope_scaling": rope | {_TRAINED: config[_TRAINED]}}, PARTIAL)
