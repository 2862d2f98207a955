"""Ministral 3: Mistral, whose queries grow each time that a text passes the trained length."""

from paradraft.core.files import Json
from paradraft.models.families import mistral
from paradraft.models.rope import QUERY_GROWTH
from paradraft.models.spec import ModelSpec

DEFAULTS = {
    **{"sliding_window": None, "num_key_value_heads": 8, "head_dim": 128, "rms_norm_eps": 1e-5},
    "max_position_embeddings": 262_144,
    "rope_parameters": {
        **{"rope_type": "yarn", "rope_theta": 1e6, "factor": 16.0, QUERY_GROWTH: 0.1},
        **{"original_max_position_embeddings": 16_384, "mscale": 1.0, "mscale_all_dim": 1.0},
    },
}


def describe(config: Json) -> ModelSpec:
    return mistral.describe(config, QUERY_GROWTH)
