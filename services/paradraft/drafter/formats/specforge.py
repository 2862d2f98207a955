"""What SpecForge means by its configs, said in the keys of the z-lab and flat EAGLE-3 formats."""

import logging
from collections.abc import Callable

from paradraft.drafter.formats import keys
from paradraft.drafter.formats.keys import Config
from paradraft.models.source import ModelSource

log = logging.getLogger(__name__)

_EAGLE3, _PEAGLE = ["LlamaForCausalLMEagle3"], ["PEagleDraftModel"]
_USUAL_PEAGLE_DEPTHS = 8  # a setting of the run, which is not stored
_SECTION_TYPES = {
    "attention_config": ["gqa", "mha"],
    "residual_config": ["standard"],
    "ffn_config": ["dense"],
}


def translate(config: Config, find_mask_token: Callable[[], int | None]) -> Config:
    """Other makers' configs pass unchanged."""
    if config.get("architectures") in (_EAGLE3, _PEAGLE):
        config = config | {"model_type": "llama"}  # the one that it states is the verifier's
    if config.get("architectures") == _PEAGLE:
        return _translate_peagle(config, find_mask_token)
    if "spec_config" in config and not config.get("dflash_config"):
        config = _join_sections(config)
    return _translate_block(config) if config.get("dflash_config") else config


def usual_mask_token(model: ModelSource) -> int | None:
    """The one that SpecForge trains P-EAGLE with unless it is told another. It stores neither."""
    tokenizer, named = model.tokenizer, model.named_tokens
    mask, *others = (
        tokenizer.token_to_id(named[name]) if name in named else None
        for name in ("mask_token", "pad_token", "eos_token", "unk_token")
    )
    tokens = mask, tokenizer.get_vocab_size(), *others  # the second is the first spare row
    return next((token for token in tokens if token in range(model.dimensions.vocab_size)), None)


def _translate_peagle(config: Config, find_mask_token: Callable[[], int | None]) -> Config:
    config = dict(config)
    stated = config | (config.pop("dflash_config", None) or {})
    mask_token = keys.read_number(stated, "mask_token_id")
    if mask_token is None:
        if (mask_token := find_mask_token()) is None:
            raise KeyError("mask_token_id")
        log.warning(
            "The drafter states no mask_token_id. Taking %d, as SpecForge does.", mask_token
        )
    # Its layers take only the base of their RoPE, whatever scaling came from the verifier's config.
    rope = config | (config.pop("rope_parameters", None) or {})
    return config | {
        "pard_token": mask_token,
        "num_depths": config.get("num_depths", _USUAL_PEAGLE_DEPTHS),
        "draft_vocab_size": config.get("draft_vocab_size"),
        "rope_theta": rope.get("rope_theta", 10_000.0),
        "rope_scaling": None,
    }


def _join_sections(config: Config) -> Config:
    """Some configs have a section for each part of a layer, and no `dflash_config`."""
    own = dict(config["spec_config"])
    keys.require(own, "schema_version", [1])
    keys.require(own, "algorithm", ["dflash", "dflash2"])
    del own["schema_version"], own["algorithm"]
    for section, types in _SECTION_TYPES.items():
        stated = dict(config.get(section) or {})
        keys.require({section: stated.pop("type", None)}, section, [*types, None])
        own |= stated  # where a key that we do not know is refused
    is_causal = own.pop("is_causal", config.get("is_causal"))
    return config | {"is_causal": is_causal, "dflash_config": own}


def _translate_block(config: Config) -> Config:
    own = dict(config["dflash_config"])
    keys.require(own, "projector_type", ["dspark", None])
    keys.require(own, "attention_mode", ["gqa", "mha", None])  # which the head counts also tell
    own.pop("attention_mode", None)
    loss_weight = own.pop("confidence_head_alpha", None) or 0
    if own.pop("projector_type", None):
        own = {
            "sample_from_anchor": True,
            "input_embedding_scale": 1,
            "markov_rank": 0,
            "enable_confidence_head": loss_weight > 0,
            "confidence_head_with_markov": False,
            **{key: config[key] for key in keys.DSPARK_KEYS if key in config},
            **own,
        }
    return config | {"dflash_config": own}
