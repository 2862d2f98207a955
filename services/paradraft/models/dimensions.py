"""What a drafter and its training must know of a verifier, whatever its architecture."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from paradraft.models.hub import read_json
from paradraft.models.spec import explaining_config, whole_number

# Their norms multiply by one plus the stored gain.
_CENTRED_GAINS = ("gemma", "gemma2", "gemma3", "qwen3_next", "qwen3_5", "qwen3_5_moe")


@dataclass(frozen=True, kw_only=True)
class Dimensions:
    vocab_size: int
    hidden_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    max_positions: int
    tied_embeddings: bool
    norm_epsilon: float
    gain_offset: float
    logit_cap: float | None  # logits approach it smoothly


def read_dimensions(folder: Path) -> Dimensions:
    config = read_text_config(folder)
    family = str(config.get("model_type")).removesuffix("_text")
    with explaining_config():
        hidden_size = whole_number(config["hidden_size"])
        num_heads = whole_number(config["num_attention_heads"])
        return Dimensions(
            vocab_size=whole_number(config["vocab_size"]),
            hidden_size=hidden_size,
            num_layers=whole_number(config["num_hidden_layers"]),
            num_heads=num_heads,
            num_kv_heads=whole_number(config.get("num_key_value_heads") or num_heads),
            head_dim=whole_number(config.get("head_dim") or hidden_size // num_heads),
            max_positions=whole_number(config["max_position_embeddings"]),
            tied_embeddings=config.get("tie_word_embeddings", family.startswith("gemma")),
            norm_epsilon=float(config.get("rms_norm_eps", 1e-6)),
            gain_offset=float(family in _CENTRED_GAINS),
            logit_cap=config.get("final_logit_softcapping"),
        )


def read_text_config(folder: Path) -> dict[str, Any]:
    """A multimodal model nests its language model's."""
    config = read_json(folder / "config.json")
    return config | (config.get("text_config") or {})
