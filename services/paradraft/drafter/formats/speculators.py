"""The Speculators format, which is also the one that we write."""

import logging
import math

from paradraft.drafter.config import EAGLE_FAMILY, Calibration, DrafterConfig, Origin
from paradraft.drafter.formats import keys
from paradraft.drafter.formats.keys import Config
from paradraft.models.configs import whole_number
from paradraft.models.spec import Dimensions

log = logging.getLogger(__name__)

FORMAT_VERSION = 1

_CLASSES = {
    "eagle3": "Eagle3DraftModel",
    "peagle": "PEagleDraftModel",
    "dflash": "DFlashDraftModel",
    "dflash2": "DFlash2DraftModel",
    "dspark": "DSparkDraftModel",
}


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
            norms_fingerprint=config.get("paradraft_verifier_norms_fingerprint"),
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
        "paradraft_verifier_norms_fingerprint": origin.norms_fingerprint,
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


def can_hold(config: DrafterConfig) -> bool:
    """It has no keys for scales, nor for causal block layers without a window."""
    masks = () if config.is_eagle else config.decoder.attentions
    return not (config.scales.in_use or any(mask.causal and not mask.window for mask in masks))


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
            fields["calibration"] = _parse_calibration(stored, fields["num_drafts"])
    return fields


def _parse_calibration(stored: Config, num_drafts: int) -> Calibration:
    greedy, sampled = (_parse_fits(stored[name], num_drafts) for name in ("greedy", "sampled"))
    if not 0 <= (head_share := float(stored.get("head_share", 1))) <= 1:
        raise ValueError("paradraft_confidence_calibration needs a head_share from 0 to 1")
    return Calibration(greedy, sampled, head_share)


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
    masks = config.decoder.attentions
    described = {
        "aux_hidden_state_layer_ids": list(config.tap_layers),
        **keys.describe_block(config),
        # vLLM's DFlash applies this to every layer, so it is true even without sliding ones.
        "sliding_window_non_causal": not any(mask.causal for mask in masks),
    }
    if config.calibration:
        described["paradraft_confidence_calibration"] = config.calibration._asdict()
    return described


def _describe_layers(config: DrafterConfig) -> Config:
    described = keys.describe_layers(config)
    # vLLM looks for these two here, and not at the top level.
    if config.is_eagle:
        described["num_aux_hidden_states"] = len(config.tap_layers)
    elif described["sliding_window"] and config.causal is False:
        described["is_causal"] = False
    return described
