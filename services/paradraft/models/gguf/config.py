"""A GGUF's keys as the config that Transformers would have."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import numpy as np

from paradraft.core.errors import UserError
from paradraft.core.files import Json
from paradraft.models.configs import explaining_config
from paradraft.models.families import FAMILIES
from paradraft.models.gguf.architectures import ARCHITECTURES
from paradraft.models.tensors import Place

ROPE_DIVISORS = "rope_freqs.weight"
ROPE_TENSORS = {
    ROPE_DIVISORS: "divisors",
    **{f"rope_factors_{kind}.weight": f"{kind}_factor" for kind in ("short", "long")},
}

# After the architecture's name, with Transformers' names for them.
_REQUIRED = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "attention.head_count": "num_attention_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
}
_OPTIONAL = {
    "feed_forward_length": "intermediate_size",
    "attention.key_length": "head_dim",
    "attention.head_count_kv": "num_key_value_heads",
}
_OF_ROPE = {
    "rope.freq_base": "rope_theta",
    "rope.dimension_count": "rope_dim",
    "rope.scale_linear": "factor",
    "rope.scaling.type": "rope_type",
    "rope.scaling.factor": "factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
    "rope.scaling.yarn_truncate": "truncate",
}
_WRITTEN_SCALING = [f"rope.scaling.{key}" for key in ("type", "factor", "original_context_length")]
# They change nothing in llama.cpp, or a tensor's shape says the same.
_IGNORED = {
    *("vocab_size", "pooling_type", "attention.layer_norm_epsilon", "attention.value_length"),
    "attention.value_length_swa",
    *("use_parallel_residual", "tensor_data_layout"),
    *("rope.scaling.finetuned", "rope.scaling.yarn_attn_factor", "rope.scaling.yarn_ext_factor"),
}
_NEUTRAL = {
    **{"expert_count": 0, "expert_used_count": 0, "expert_shared_feed_forward_length": 0},
    **{"attention.causal": True, "rope.scaling.attn_factor": 1},
}
# Outside the architecture's keys, and they would change the answer.
_UNSUPPORTED = ("adapter.", "prism.hadamard.")
_OF_SAMPLING = {
    **{"temp": "temperature", "penalty_repeat": "repetition_penalty"},
    **{name: name for name in ("top_k", "top_p", "min_p")},
}


def read_config(keys: Json, places: Mapping[str, Place], owner: str) -> Json:
    name = str(keys.get("general.architecture"))
    if not (architecture := ARCHITECTURES.get(name)):
        raise UserError(
            f"{owner} has the architecture {name}, which is not supported. "
            f"These are: {', '.join(ARCHITECTURES)}."
        )
    config = read_layers(keys, places, owner, architecture.keys)
    if "token_embd.weight" not in places:
        raise UserError(f"{owner} lacks the tensor token_embd.weight.")
    config["model_type"] = architecture.model_type
    config["vocab_size"] = places["token_embd.weight"].shape[0]
    config["tie_word_embeddings"] = "output.weight" not in places
    with naming(owner), explaining_config():
        architecture.finish(config, places.keys())
    return config | {"architectures": FAMILIES[config["model_type"]].architectures[:1]}


@contextmanager
def naming(owner: str) -> Iterator[None]:
    """Rewords what is said of a config.json. vLLM is no way out for a GGUF."""
    try:
        yield
    except UserError as error:
        reason = str(error).replace("config.json", "its config").removesuffix(" Try --engine vllm.")
        raise UserError(f"{owner}: {reason}") from error


def read_layers(
    keys: Json, places: Mapping[str, Place], owner: str, more: Mapping[str, str]
) -> Json:
    """What models and drafters share, and the `more` keys that the caller understands."""
    family = keys["general.architecture"]
    own, names = within(keys, f"{family}."), {**_REQUIRED, **_OPTIONAL, **more}
    if missing := _REQUIRED.keys() - own.keys():
        raise UserError(f"{owner} lacks the key {family}.{min(missing)}.")
    if own["block_count"] not in range(len(places)):
        raise UserError(f"{owner} has too few tensors for {own['block_count']!r} layers.")
    unknown = own.keys() - names.keys() - _OF_ROPE.keys() - _IGNORED
    refused = [f"{family}.{key}" for key in unknown if own[key] != _NEUTRAL.get(key)]
    if refused := refused + [key for key in keys if key.startswith(_UNSUPPORTED)]:
        raise UserError(f"{owner} sets {min(refused)}, which is not supported.")
    return {
        "num_key_value_heads": own["attention.head_count"],
        **_rename(own, names),
        "attention_bias": "blk.0.attn_output.bias" in places,
        "mlp_bias": "blk.0.ffn_up.bias" in places,
        "rope_parameters": _read_rope(own, places),
    }


def describe_layers(config: Json, more: Mapping[str, str]) -> Json:
    """The reverse of `read_layers`, but for the architecture's name and Llama 3's scaling."""
    rope = config | (config.get("rope_scaling") or config.get("rope_parameters") or {})
    scaling = rope.get("rope_type", rope.get("type"))
    of_rope = {"rope.freq_base": float(rope["rope_theta"])}
    if scaling in ("linear", "yarn"):
        rope |= {"rope_type": scaling, "factor": float(rope["factor"])}
        of_rope |= {key: rope[_OF_ROPE[key]] for key in _WRITTEN_SCALING if _OF_ROPE[key] in rope}
    names = {**_REQUIRED, **_OPTIONAL, "attention.value_length": "head_dim", **more}
    return of_rope | {
        key: config[name] for key, name in names.items() if config.get(name) is not None
    }


def read_sampling_defaults(keys: Json) -> Json:
    """A file holds 0.6 as 0.60000002."""
    found = _rename(within(keys, "general.sampling."), _OF_SAMPLING)
    found |= _rename(keys, {"tokenizer.ggml.suppress_tokens": "suppress_tokens"})
    return {name: round(one, 6) if isinstance(one, float) else one for name, one in found.items()}


def within(keys: Json, prefix: str) -> Json:
    return {key.removeprefix(prefix): one for key, one in keys.items() if key.startswith(prefix)}


def _read_rope(own: Json, places: Mapping[str, Place]) -> Json:
    rope = {"rope_theta": 10_000.0, "rope_type": "linear", **_rename(own, _OF_ROPE)}
    if rope["rope_type"] == "none" or (rope["rope_type"] == "linear" and not rope.get("factor")):
        rope["rope_type"] = "default"
    for name, key in ROPE_TENSORS.items():
        if place := places.get(name):
            rope[key] = np.frombuffer(place.read().data, "f4").tolist() * (place.format == "F32")
    return rope


def _rename(keys: Json, names: Mapping[str, str]) -> Json:
    return {name: keys[key] for key, name in names.items() if key in keys}
