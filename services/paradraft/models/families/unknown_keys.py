"""Tells the keys that might change the logits from the labels that programs leave in a config."""

import re
from collections.abc import Collection

from paradraft.core.errors import UserError
from paradraft.core.files import Json
from paradraft.models.configs import FULL

_LLAMAS = {
    *("num_hidden_layers", "num_attention_heads", "num_key_value_heads", "head_dim"),
    *("rms_norm_eps", "hidden_act", "attention_bias", "mlp_bias"),
    *("rope_theta", "rope_scaling", "rope_parameters"),
}
_OF_ARITHMETIC = re.compile(
    r"(^|_)(act|alibi|attn|attention|bias|clamp|clip|expert|gate|gating|head|layer|logit|lora|m?rope"
    r"|moe|multiplier|norm|parallel_resid|residual|rotary|rout|scal|scoring|sink|topk|softcap|temperature_|window)"
)
_OF_SOMETHING_ELSE = re.compile(
    r"vision|image|audio|video|projector|^mm_"  # other senses
    r"|dropout|loss|jitter|checkpointing"  # training
    r"|^_|^output_(attentions|router_logits)|flash|fp32|implementation|nextn"
)


def refuse_unknown_keys(config: Json, understood: Collection[str]) -> None:
    for key in sorted(config.keys() - _LLAMAS - {*understood}):
        if _might_matter(key, config[key]):
            raise UserError(f"config.json sets {key}, which is not supported.")


def _might_matter(key: str, value: object) -> bool:
    if key == "is_causal":
        return value is False
    if key == "layer_types" and isinstance(value, list):
        return any(kind != FULL for kind in value)
    is_one = value == 1 and value is not True
    if not value or (is_one and re.search("scal|multiplier|factor|_mod$", key)):
        return False
    return bool(_OF_ARITHMETIC.search(key)) and not _OF_SOMETHING_ELSE.search(key)
