"""Keys that several formats spell alike."""

from collections.abc import Collection
from typing import Any

from paradraft.core.errors import UserError
from paradraft.drafter.config import DFlash2Sizes, DrafterConfig
from paradraft.models.configs import whole_number
from paradraft.models.spec import Dimensions

Config = dict[str, Any]

USUAL_NUM_DRAFTS = 3  # for EAGLE configs that state none
EAGLE_TAPS = "eagle_aux_hidden_state_layer_ids"
EAGLE_FLAGS = ("norm_before_fc", "fc_norm", "norm_before_residual", "norm_output")
DSPARK_KEYS = (
    *("sample_from_anchor", "markov_rank", "markov_head_type"),
    *("enable_confidence_head", "confidence_head_with_markov"),
)
_ROPE_KEYS = ("rope_parameters", "rope_theta", "rope_scaling")


def read_flag(config: Config, key: str, default: bool = False) -> bool:
    value = default if config.get(key) is None else config[key]
    if not isinstance(value, bool):
        raise ValueError(f"{key} is {value!r}, not true or false")
    return value


def read_number(config: Config, key: str) -> int | None:
    return None if config.get(key) is None else whole_number(config[key])


def require(
    config: Config, key: str, supported: Collection[object], default: object = None
) -> None:
    if (value := config.get(key, default)) not in supported:
        choices = ", ".join(repr(choice) for choice in supported if choice is not None)
        raise UserError(f"Its {key} is {value!r}, which is not supported. Supported: {choices}.")


def read_eagle_fields(config: Config, model: Dimensions) -> Config:
    """Fields of a DrafterConfig, as are the results of the other `read_*_fields`."""
    usual_taps = (2, model.num_layers // 2, model.num_layers - 3)
    taps = config.get(EAGLE_TAPS) or usual_taps
    flags = {key: read_flag(config, key) for key in EAGLE_FLAGS}
    return {"tap_layers": tuple(sorted(map(whole_number, taps))), **flags}


def read_block_fields(config: Config, *, usually_from_anchor: bool) -> Config:
    sample_from_anchor = read_flag(config, "sample_from_anchor", usually_from_anchor)
    return {
        "sample_from_anchor": sample_from_anchor,
        "num_drafts": whole_number(config["block_size"]) - (0 if sample_from_anchor else 1),
        "mask_token": whole_number(config["mask_token_id"]),
    }


def read_dflash2_sizes(config: Config) -> DFlash2Sizes:
    return DFlash2Sizes(*(whole_number(config[key]) for key in DFlash2Sizes._fields))


def read_dspark_fields(config: Config) -> Config:
    require(config, "markov_head_type", ["vanilla", None])
    rank = whole_number(config["markov_rank"])
    has_confidence = read_flag(config, "enable_confidence_head", True)
    sees_markov = read_flag(config, "confidence_head_with_markov", True)
    return {
        "markov_rank": rank,
        "enable_confidence_head": has_confidence,
        "confidence_head_with_markov": sees_markov and has_confidence and rank > 0,
    }


def describe_block(config: DrafterConfig) -> Config:
    described: Config = {
        "block_size": config.num_drafts + config.num_idle_slots,
        "mask_token_id": config.mask_token,
        "sample_from_anchor": config.sample_from_anchor,
        **(config.dflash2._asdict() if config.dflash2 else {}),
    }
    if config.algorithm == "dspark":
        described |= {
            "markov_rank": config.markov_rank,
            "markov_head_type": "vanilla",
            "enable_confidence_head": config.enable_confidence_head,
            "confidence_head_with_markov": config.confidence_head_with_markov,
        }
    return described


def describe_layers(config: DrafterConfig) -> Config:
    """As a Transformers config."""
    decoder = config.decoder
    window = max(mask.window or 0 for mask in decoder.attentions)
    rope = {key: config.layers[key] for key in _ROPE_KEYS if config.layers.get(key)}
    if "rope_theta" not in rope.get("rope_parameters", {}):  # readers differ on the usual one
        rope["rope_theta"] = config.rope.theta
    return {
        "model_type": config.layers["model_type"],
        "vocab_size": decoder.vocab_size,
        "hidden_size": decoder.hidden_size,
        "intermediate_size": decoder.layers[0].mlp_width,
        "num_hidden_layers": decoder.num_layers,
        "num_attention_heads": decoder.num_heads,
        "num_key_value_heads": decoder.num_kv_heads,
        "head_dim": decoder.head_dim,
        "hidden_act": "silu",
        "attention_bias": "q_proj" in decoder.biased_projections,
        "rms_norm_eps": decoder.norm_epsilon,
        "max_position_embeddings": config.layers["max_position_embeddings"],
        "layer_types": [
            f"{'sliding' if m.window else 'full'}_attention" for m in decoder.attentions
        ],
        "sliding_window": window or None,
        "use_sliding_window": window > 0,
        **({"mlp_bias": True} if config.layers.get("mlp_bias") else {}),
        **rope,
    }
