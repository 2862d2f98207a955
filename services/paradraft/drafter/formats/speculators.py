"""The Speculators format, which is also the one that we write."""

import logging
import math

from paradraft.core.errors import UserError
from paradraft.drafter.config import EAGLE_FAMILY, Calibration, DrafterConfig, Origin
from paradraft.drafter.formats import keys
from paradraft.drafter.formats.keys import Config
from paradraft.models.spec import Dimensions, whole_number

log = logging.getLogger(__name__)

FORMAT_VERSION = 1

_CLASSES = {
    "eagle3": "Eagle3DraftModel",
    "peagle": "PEagleDraftModel",
    "dflash": "DFlashDraftModel",
    "dflash2": "DFlash2DraftModel",
    "dspark": "DSparkDraftModel",
}
_ROPE_KEYS = ("rope_parameters", "rope_theta", "rope_scaling")


def parse(config: Config, model: Dimensions) -> DrafterConfig:
    keys.require(config, "paradraft_format_version", [FORMAT_VERSION], FORMAT_VERSION)
    keys.require(config, "speculators_model_type", list(_CLASSES))
    algorithm, layers = config["speculators_model_type"], config["transformer_layer_config"]
    verifier = config["speculators_config"]["verifier"]
    fields = _parse_eagle(config, model) if algorithm in EAGLE_FAMILY else _parse_block(config)
    return DrafterConfig(
        algorithm="dflash" if algorithm == "dflash2" else algorithm,
        layers={"model_type": "qwen3", **layers},
        origin=Origin(
            name=verifier["name_or_path"],
            architectures=tuple(verifier.get("architectures") or ()),
            fingerprint=config.get("paradraft_verifier_fingerprint"),
            layers_fingerprint=config.get("paradraft_verifier_layers_fingerprint"),
            hidden_size=keys.read_number(config, "target_hidden_size"),
        ),
        draft_vocab_size=whole_number(config["draft_vocab_size"]),
        **fields,
    )


def describe(config: DrafterConfig, dtype: str) -> Config:
    """The content of config.json. Every key is explicit, since readers differ on defaults."""
    origin = config.origin
    proposal = {
        "proposal_type": "greedy",
        "speculative_tokens": config.num_drafts,
        "verifier_accept_k": 1,
        "accept_tolerance": 0.0,
    }
    return {
        "architectures": [_CLASSES[config.kind]],
        "draft_vocab_size": config.draft_vocab_size,
        "dtype": dtype,
        "paradraft_format_version": FORMAT_VERSION,
        "paradraft_verifier_fingerprint": origin.fingerprint,
        "paradraft_verifier_layers_fingerprint": origin.layers_fingerprint,
        "speculators_config": {
            "algorithm": config.kind,
            "default_proposal_method": "greedy",
            "proposal_methods": [proposal],
            "verifier": {"name_or_path": origin.name, "architectures": list(origin.architectures)},
        },
        "speculators_model_type": config.kind,
        "speculators_version": "0.9.0",
        "target_hidden_size": origin.hidden_size,
        "tie_word_embeddings": False,
        "transformer_layer_config": _describe_layers(config),
        **(_describe_eagle(config) if config.is_eagle else _describe_block(config)),
    }


def _parse_eagle(config: Config, model: Dimensions) -> Config:
    if config["speculators_model_type"] == "eagle3" and "norm_before_residual" not in config:
        log.warning("The drafter does not state norm_before_residual. Taking true, as vLLM does.")
        config = config | {"norm_before_residual": True}
    (proposal, *_) = config["speculators_config"].get("proposal_methods") or [{}]
    return {
        **keys.read_eagle_fields(config, model),
        "num_drafts": keys.read_number(proposal, "speculative_tokens") or keys.USUAL_NUM_DRAFTS,
        "mask_token": keys.read_number(config, "mask_token_id"),
    }


def _parse_block(config: Config) -> Config:
    # Files without sample_from_anchor predate it, whatever the package's default is now.
    fields = keys.read_block_fields(config, usually_from_anchor=False)
    fields["tap_layers"] = tuple(sorted(map(whole_number, config["aux_hidden_state_layer_ids"])))
    if is_dflash2 := config["speculators_model_type"] == "dflash2":
        fields["dflash2"] = keys.read_dflash2_sizes(config)
    if keys.read_flag(config, "sliding_window_non_causal", is_dflash2):
        fields["causal"] = False
    elif (layers := config["transformer_layer_config"]).get("is_causal") is not None:
        fields["causal"] = keys.read_flag(layers, "is_causal")
    if config["speculators_model_type"] == "dspark":
        fields |= keys.read_dspark_fields(config)
        if stored := config.get("paradraft_confidence_calibration"):
            fits = (_parse_fits(stored[name], fields["num_drafts"]) for name in Calibration._fields)
            fields["calibration"] = Calibration(*fits)
    return fields


def _parse_fits(stored: list[list[float]], num_drafts: int) -> list[tuple[float, float]]:
    fits = [(float(slope), float(offset)) for slope, offset in stored]
    if not 0 < len(fits) <= num_drafts or not all(math.isfinite(sum(fit)) for fit in fits):
        raise ValueError("paradraft_confidence_calibration needs two numbers for each position")
    return fits


def _describe_eagle(config: DrafterConfig) -> Config:
    return {
        keys.EAGLE_TAPS: list(config.tap_layers),
        "embed_requires_grad": config.algorithm == "peagle",
        **{key: getattr(config, key) for key in keys.EAGLE_FLAGS},
        **({"mask_token_id": config.mask_token} if config.algorithm == "peagle" else {}),
    }


def _describe_block(config: DrafterConfig) -> Config:
    masks = config.decoder.layers
    if any(mask.causal and mask.window is None for mask in masks):
        raise UserError("The Speculators format cannot hold causal full-attention block layers.")
    if scales := config.scales.in_use:
        raise UserError(f"The Speculators format cannot hold its {' or '.join(scales)}.")
    described = {
        "aux_hidden_state_layer_ids": list(config.tap_layers),
        "block_size": config.num_drafts + config.num_idle_slots,
        "mask_token_id": config.mask_token,
        "sample_from_anchor": config.sample_from_anchor,
        # vLLM's DFlash applies this to every layer, so it is true even without sliding ones.
        "sliding_window_non_causal": not any(mask.causal for mask in masks),
    }
    if config.dflash2:
        described |= config.dflash2._asdict()
    if config.algorithm == "dspark":
        described |= {
            "markov_rank": config.markov_rank,
            "markov_head_type": "vanilla",
            "enable_confidence_head": config.enable_confidence_head,
            "confidence_head_with_markov": config.confidence_head_with_markov,
        }
    if config.calibration:
        described["paradraft_confidence_calibration"] = config.calibration._asdict()
    return described


def _describe_layers(config: DrafterConfig) -> Config:
    decoder = config.decoder
    window = max(mask.window or 0 for mask in decoder.layers)
    described = {
        "model_type": config.layers["model_type"],
        "vocab_size": decoder.vocab_size,
        "hidden_size": decoder.hidden_size,
        "intermediate_size": decoder.intermediate_size,
        "num_hidden_layers": decoder.num_layers,
        "num_attention_heads": decoder.num_heads,
        "num_key_value_heads": decoder.num_kv_heads,
        "head_dim": decoder.head_dim,
        "hidden_act": "silu",
        "attention_bias": "q_proj" in decoder.biased_projections,
        "rms_norm_eps": decoder.norm_epsilon,
        "max_position_embeddings": config.layers["max_position_embeddings"],
        "layer_types": [f"{'sliding' if m.window else 'full'}_attention" for m in decoder.layers],
        "sliding_window": window or None,
        "use_sliding_window": window > 0,
        **{key: config.layers[key] for key in ("mlp_bias", *_ROPE_KEYS) if config.layers.get(key)},
    }
    # vLLM looks for these two here, and not at the top level.
    if config.is_eagle:
        described["num_aux_hidden_states"] = len(config.tap_layers)
    elif window and config.causal is False:
        described["is_causal"] = False
    return described
