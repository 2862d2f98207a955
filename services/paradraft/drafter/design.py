"""The shape of a new drafter for a model."""

import math
from dataclasses import dataclass
from typing import Any

from paradraft.core.errors import UserError
from paradraft.drafter.config import Algorithm, DrafterConfig, Origin
from paradraft.models.spec import Dimensions
from paradraft.speculation.interface import usual_taps

DRAFT_VOCAB_SIZE = 4096
# A parallel drafter needs two layers, since in the first a masked slot has nothing to search by.
SEQUENTIAL_BODY, PARALLEL_BODY = (1, 1.75), (2, 1.0)  # layers, and an MLP's width over the model's
ROPE_THETA = 1e6  # so that most of a head hardly turns within the window, and can match by content
# With a window, long prompts neither cost the drafter more nor show it distances it never saw.
WINDOW = 256
_VARIANTS: dict[Algorithm, dict[str, Any]] = {
    "eagle3": {"norm_before_residual": True, "norm_output": True},
    "peagle": {"norm_before_residual": True},
    "dflash": {},  # fill-in, which is the layout that other engines serve it in
    "dspark": {
        "sample_from_anchor": True,
        "markov_rank": 64,
        "enable_confidence_head": True,
        "confidence_head_with_markov": True,
    },
}


@dataclass(frozen=True, kw_only=True)
class Shape:
    algorithm: Algorithm = "eagle3"
    num_speculative_tokens: int = 4
    num_layers: int | None = None
    draft_vocab_size: int | None = None


def design_config(shape: Shape, verifier: Dimensions) -> DrafterConfig:
    """Its mask token is provisional until `build_network` has seen the answers."""
    if (shape.draft_vocab_size or 0) > verifier.vocab_size:
        raise UserError(f"--draft-vocab-size exceeds the model's {verifier.vocab_size} tokens.")
    num_layers, mlp_ratio = SEQUENTIAL_BODY if shape.algorithm == "eagle3" else PARALLEL_BODY
    return DrafterConfig(
        algorithm=shape.algorithm,
        layers=_describe_layers(verifier, shape.num_layers or num_layers, mlp_ratio),
        origin=Origin(),
        tap_layers=usual_taps(verifier.num_layers),
        num_drafts=shape.num_speculative_tokens,
        draft_vocab_size=shape.draft_vocab_size or min(DRAFT_VOCAB_SIZE, verifier.vocab_size),
        mask_token=0,
        **_VARIANTS[shape.algorithm],
    )


def _describe_layers(verifier: Dimensions, num_layers: int, mlp_ratio: float) -> dict[str, Any]:
    return {
        "model_type": "qwen3",
        "vocab_size": verifier.vocab_size,
        "hidden_size": verifier.hidden_size,
        "intermediate_size": 32 * math.ceil(verifier.hidden_size * mlp_ratio / 32),
        "num_hidden_layers": num_layers,
        "num_attention_heads": verifier.num_heads,
        "num_key_value_heads": verifier.num_heads,  # each head has a job of its own
        "head_dim": verifier.head_dim,
        "rms_norm_eps": verifier.norm_epsilon,
        "max_position_embeddings": verifier.max_positions,
        "rope_parameters": {"rope_type": "default", "rope_theta": ROPE_THETA},
        "layer_types": ["sliding_attention"] * num_layers,
        "sliding_window": WINDOW,
        "use_sliding_window": True,
    }
