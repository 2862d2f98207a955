"""The z-lab, DeepSpec and flat EAGLE-3 formats: a Transformers config with a few more keys."""

from dataclasses import replace

from paradraft.core.errors import UserError
from paradraft.drafter.config import (
    GEMMA_DSPARK,
    NO_SCALES,
    DFlash2Sizes,
    DrafterConfig,
    Origin,
    Scales,
)
from paradraft.drafter.formats import keys
from paradraft.drafter.formats.keys import Config
from paradraft.models.configs import FULL, whole_number
from paradraft.models.spec import Dimensions

# By DrafterConfig.kind. vLLM, SGLang and llama.cpp all know these.
ARCHITECTURES = {
    "eagle3": "LlamaForCausalLMEagle3",
    "dflash": "DFlashDraftModel",
    "dflash2": "DFlash2DraftModel",
    "dspark": "Qwen3DSparkModel",
}
_ZLAB_BLOCK_SIZE = 16
_ZLAB_KEYS = {
    *("block_size", "mask_token_id", "target_layer_ids", "num_target_layers", "causal"),
    *keys.DSPARK_KEYS,
    *Scales._fields,
    *DFlash2Sizes._fields,
}
# Keys that would change the arithmetic, with the values at which they do not.
_NEUTRAL: dict[str, list[object]] = {
    "input_embedding_scale": [1, None],
    "output_multiplier": [1, None],
    "final_logit_softcapping": [0, None],
    "logit_scale": [1, None],
    "use_aux_hidden_state": [True, None],
}
_UNSUPPORTED = {
    "attention_sink_bias": "attention sinks",
    "kv_lora_rank": "latent attention",
    "quantization_config": "quantised weights",
    "use_gemma_norm": "Gemma's norms",
}


def parse_zlab(config: Config, model: Dimensions) -> DrafterConfig:
    own = config.get("dflash_config") or {}
    _refuse_other_layers(config | own)
    if unknown := {key for key in own if own[key]} - _ZLAB_KEYS - _NEUTRAL.keys():
        raise UserError(f"Its dflash_config has {min(unknown)}, which is not supported.")
    config = {"block_size": _ZLAB_BLOCK_SIZE, **config, **own}
    if not config.get("target_layer_ids"):
        config["target_layer_ids"] = _usual_zlab_ids(config["num_hidden_layers"], model.num_layers)
    has_heads = bool(config.get("markov_rank") or config.get("enable_confidence_head"))
    scales = NO_SCALES if has_heads else _take_scales(config, model)
    parsed = replace(_parse_block(config, usually_from_anchor=has_heads), scales=scales)
    if parsed.tap_layers[-1] == parsed.origin.num_layers:
        raise UserError("It reads the state after the final norm, which is not supported.")
    return parsed


def parse_deepspec(config: Config) -> DrafterConfig:
    supported = [["Qwen3DSparkModel"], [GEMMA_DSPARK], ["Qwen3Eagle3Model"]]
    keys.require(config, "architectures", supported)
    _refuse_other_layers(config)
    if config["architectures"] == [GEMMA_DSPARK]:
        return _parse_gemma_dspark(config)
    if config["architectures"] == ["Qwen3DSparkModel"]:
        return _parse_block(config, usually_from_anchor=True)
    keys.require(config, "num_hidden_layers", [1])  # each of several would read the embedding
    return DrafterConfig(
        algorithm="eagle3",
        tap_layers=_read_taps(config),
        num_drafts=keys.read_number(config, "ttt_length") or keys.USUAL_NUM_DRAFTS,
        **_read_shared_fields(config),
    )


def parse_eagle(config: Config, model: Dimensions) -> DrafterConfig:
    architectures = config.get("architectures") or ["not stated"]
    if "draft_vocab_size" not in config and "eagle3" not in architectures[0].lower():
        raise UserError(
            f"Its architecture, {architectures[0]}, is not a drafter in the Speculators, z-lab, "
            "DeepSpec or flat EAGLE-3 format."
        )
    _refuse_other_layers(config)
    nested = config.get("eagle_config") or {}
    if ids := nested.get(keys.EAGLE_TAPS):  # SpecForge's, which name the layer whose output is read
        nested = nested | {keys.EAGLE_TAPS: config.get(keys.EAGLE_TAPS) or [i + 1 for i in ids]}
    config = config | nested
    mask_token = keys.read_number(
        config, "pard_token" if "pard_token" in config else "ptd_token_id"
    )
    return DrafterConfig(
        algorithm="eagle3" if mask_token is None else "peagle",
        num_drafts=keys.read_number(config, "num_depths") or keys.USUAL_NUM_DRAFTS,
        mask_token=mask_token,
        **keys.read_eagle_fields(config, model),
        **_read_shared_fields(config),
    )


def describe(config: DrafterConfig, dtype: str) -> Config:
    """The content of config.json. Readers look in different places, so some facts stand twice."""
    width = config.origin.hidden_size
    return {
        "architectures": [ARCHITECTURES[config.kind]],
        "draft_vocab_size": config.draft_vocab_size,
        "dtype": dtype,
        "num_target_layers": config.origin.num_layers,
        "tie_word_embeddings": False,
        **({"target_hidden_size": width} if width else {}),  # SGLang would take a null for a size
        **keys.describe_layers(config),
        **(_describe_eagle(config) if config.is_eagle else _describe_block(config)),
    }


def _describe_eagle(config: DrafterConfig) -> Config:
    assert not config.decoder.has_qk_norms, "its architecture means Llama's layers"
    return {
        keys.EAGLE_TAPS: list(config.tap_layers),
        "eagle_config": {keys.EAGLE_TAPS: [tap - 1 for tap in config.tap_layers]},
        "num_depths": config.num_drafts,
        **{key: getattr(config, key) for key in keys.EAGLE_FLAGS},
    }


def _describe_block(config: DrafterConfig) -> Config:
    own = {
        "target_layer_ids": [tap - 1 for tap in config.tap_layers],
        "input_embedding_scale": 1.0,  # or it would be taken to scale as Gemma does
        **config.scales.in_use,
        **keys.describe_block(config),
    }
    causal, *others = {mask.causal for mask in config.decoder.attentions}
    # llama.cpp does not take sliding layers to be causal.
    stated = {} if others else {"is_causal": causal}
    return {"model_type": "qwen3", "dflash_config": own, **own, **stated}


def _parse_block(config: Config, *, usually_from_anchor: bool) -> DrafterConfig:
    heads = keys.read_dspark_fields(config) if "markov_rank" in config else {}
    has_heads = heads.get("markov_rank") or heads.get("enable_confidence_head")
    override = next((key for key in ("is_causal", "causal") if config.get(key) is not None), None)
    is_dflash2 = any(map(config.get, DFlash2Sizes._fields))
    return DrafterConfig(
        algorithm="dspark" if has_heads else "dflash",
        dflash2=keys.read_dflash2_sizes(config) if is_dflash2 else None,
        tap_layers=_read_taps(config),
        causal=keys.read_flag(config, override) if override else None,
        **heads,
        **keys.read_block_fields(config, usually_from_anchor=usually_from_anchor),
        **_read_shared_fields(config),
    )


def _parse_gemma_dspark(config: Config) -> DrafterConfig:
    """Its config is a copy of the model's, but every layer is a full one with its own keys."""
    for key in ("enable_moe_block", "hidden_size_per_layer_input", "num_kv_shared_layers"):
        keys.require(config, key, [0, None])
    scales = Scales(config["hidden_size"] ** 0.5, 1, config.get("final_logit_softcapping") or 0)
    own = {"layer_types": [FULL] * config["num_hidden_layers"], "final_logit_softcapping": None}
    if "global_head_dim" in config:
        own["per_layer_config"] = None
    return replace(_parse_block(config | own, usually_from_anchor=True), scales=scales)


def _take_scales(config: Config, model: Dimensions) -> Scales:
    """No key tells that z-lab's drafters for Gemma scale its embedding as Gemma does."""
    stated = {key: config.pop(key, None) for key in Scales._fields}
    usual = Scales(input_embedding_scale=model.embedding_scale)
    return usual._replace(**{key: float(stated[key]) for key in stated if stated[key] is not None})


def _refuse_other_layers(config: Config) -> None:
    if found := [f"{what} ({key})" for key, what in _UNSUPPORTED.items() if config.get(key)]:
        raise UserError(f"It has {' and '.join(found)}, which Paradraft cannot run.")


def _read_shared_fields(config: Config) -> Config:
    for key, neutral in _NEUTRAL.items():
        keys.require(config, key, neutral)
    return {
        "layers": config,
        "origin": Origin(
            hidden_size=keys.read_number(config, "target_hidden_size"),
            num_layers=keys.read_number(config, "num_target_layers"),
        ),
        "draft_vocab_size": keys.read_number(config, "draft_vocab_size") or config["vocab_size"],
    }


def _read_taps(config: Config) -> tuple[int, ...]:
    """These formats name the layer whose output is read, from 0, and the embedding as -1."""
    return tuple(whole_number(layer + 1) for layer in config["target_layer_ids"])


def _usual_zlab_ids(num_layers: int, num_verifier_layers: int) -> list[int]:
    if num_layers == 1:
        return [num_verifier_layers // 2]
    return [round(1 + i * (num_verifier_layers - 4) / (num_layers - 1)) for i in range(num_layers)]
