"""Drafters in llama.cpp's GGUF form, read as a flat config with its tensors, and written."""

from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import gguf
import numpy as np
import torch
from torch import Tensor

from paradraft.core.errors import UserError
from paradraft.core.files import Json, writing_whole
from paradraft.drafter.config import DFlash2Sizes, DrafterConfig
from paradraft.drafter.formats import flat
from paradraft.drafter.formats.keys import EAGLE_TAPS
from paradraft.kernels.rope import inverse_frequencies
from paradraft.models.gguf.config import ROPE_DIVISORS, describe_layers, read_layers
from paradraft.models.gguf.file import read_gguf
from paradraft.models.gguf.finding import find_parts
from paradraft.models.tensors import Place, Stored

_MASK_TOKEN = "tokenizer.ggml.mask_token_id"
# By llama.cpp's architecture: its keys, with their names in a flat config.
_KEYS = {
    "eagle3": {
        "target_layers": EAGLE_TAPS,
        **{key: key for key in ("target_hidden_size", "norm_before_residual", "norm_before_fc")},
    },
    "dflash": {
        "target_layers": "taps",
        "has_confidence_head": "enable_confidence_head",
        "embedding_scale": "input_embedding_scale",
        "logit_scale": "output_multiplier",
        "attention.causal": "is_causal",
        "attention.sliding_window": "sliding_window",
        "attention.sliding_window_pattern": "slides",
        "rope.dimension_sections": "rope_sections",  # a drafter has only the one for text
        **{key: key for key in ("block_size", "sample_from_anchor", "final_logit_softcapping")},
        **{key: key for key in DFlash2Sizes._fields},
    },
}
_OUTSIDE_LAYERS = {
    "embed_tokens.weight": "token_embd.weight",
    "lm_head.weight": "output.weight",
    "norm.weight": "output_norm.weight",
    "markov_head.markov_w1.weight": "markov_w1.weight",
    "markov_head.markov_w2.weight": "markov_w2.weight",
    "confidence_head.proj.weight": "conf_proj.weight",
    "confidence_head.proj.bias": "conf_proj.bias",
    "candidate_selector.predecessor_codebook": "selector_predecessor.weight",
    "candidate_selector.successor_codebook": "selector_successor.weight",
    "candidate_selector.hidden_projection.weight": "selector_hidden.weight",
}
_IN_LAYERS = {
    "input_layernorm.weight": "attn_norm.weight",
    "hidden_norm.weight": "attn_norm_2.weight",
    "post_attention_layernorm.weight": "ffn_norm.weight",
    "self_attn.o_proj.weight": "attn_output.weight",
    **{f"self_attn.{part}_proj.weight": f"attn_{part}.weight" for part in "qkv"},
    **{f"self_attn.{part}_norm.weight": f"attn_{part}_norm.weight" for part in "qk"},
    **{f"mlp.{part}_proj.weight": f"ffn_{part}.weight" for part in ("gate", "up", "down")},
    "attention_conv.base_kernel": "attn_conv_base",
    "attention_conv.kernel_projection.weight": "attn_conv_proj.weight",
    "mlp_conv.base_kernel": "ffn_conv_base",
    "mlp_conv.kernel_projection.weight": "ffn_conv_proj.weight",
}


def read_drafter(source: str) -> tuple[Json, dict[str, Stored]]:
    keys, places = read_gguf(find_parts(source, of_drafter=True))
    if (family := str(keys.get("general.architecture"))) not in _KEYS:
        raise UserError(
            f"{source} is no drafter: its architecture is {family}, not eagle3 or dflash."
        )
    config = read_layers(keys, places, source, _KEYS[family])
    try:
        config["vocab_size"] = len(keys["tokenizer.ggml.tokens"])
        config["draft_vocab_size"] = places["d2t"].shape[0] if "d2t" in places else None
        if family == "eagle3":
            config |= {"model_type": "llama", "rope_is_neox_style": False}
        else:
            config |= _read_block(config, places, keys[_MASK_TOKEN])
        ours = {theirs: name for name, theirs in _name_tensors(family, config).items()}
        names = places.keys() - {ROPE_DIVISORS}
        return config, {ours.get(name, name): _read_tensor(name, places[name]) for name in names}
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(f"The drafter {source} has a missing or wrong key: {error}.") from error


def write_drafter(
    path: Path,
    config: DrafterConfig,
    tensors: Mapping[str, Tensor],
    token_ids: Tensor,
    of_tokenizer: Json,
) -> None:
    """It appears whole or not at all. llama.cpp wants the model's tokenizer in it too."""
    family, described = "eagle3" if config.is_eagle else "dflash", flat.describe(config, "")
    described["target_hidden_size"] = config.state_width
    described["taps"] = list(config.tap_layers)
    if described["sliding_window"]:
        described["slides"] = [bool(layer.window) for layer in config.decoder.attentions]
    keys = {
        f"{family}.{key}": one for key, one in describe_layers(described, _KEYS[family]).items()
    }
    keys |= of_tokenizer | ({} if config.is_eagle else {_MASK_TOKEN: config.mask_token})

    writer = gguf.GGUFWriter(None, family)
    for key, value in keys.items():
        kind = gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, gguf.GGUFValueType.UINT32 if type(value) is int else kind)
    names = _name_tensors(family, described)
    for name, tensor in tensors.items():
        if config.is_eagle and (".q_proj." in name or ".k_proj." in name):  # it rotates neighbours
            halves = tensor.unflatten(0, (-1, 2, config.decoder.head_dim // 2))
            tensor = halves.transpose(1, 2).flatten(0, 2)
        _add_tensor(writer, names.get(name, name), tensor)
    if len(token_ids) < config.decoder.vocab_size:
        writer.add_tensor("d2t", token_ids.numpy())
    if (rope := config.rope).scaling == "llama3" or rope.divisors:
        plain, cpu = replace(rope, scaling="linear", factor=1, divisors=()), torch.device("cpu")
        divisors = inverse_frequencies(plain, cpu) / inverse_frequencies(rope, cpu)
        writer.add_tensor(ROPE_DIVISORS, divisors.numpy())
    try:
        with writing_whole(path) as unfinished, closing(writer):
            writer.write_header_to_file(unfinished)
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error}") from error


def _read_block(config: Json, places: Mapping[str, Place], mask_token: int) -> Json:
    slides = config.get("slides") or [False] * config["num_hidden_layers"]
    markov = places.get("markov_w1.weight")
    return {
        "model_type": "qwen3",
        "layer_types": [f"{'sliding' if one else 'full'}_attention" for one in slides],
        "use_sliding_window": any(slides),
        "input_embedding_scale": config.get("input_embedding_scale", 1.0),
        "markov_rank": markov.shape[-1] if markov else 0,
        "enable_confidence_head": "conf_proj.weight" in places,
        "dflash_config": {
            "mask_token_id": mask_token,
            "target_layer_ids": [tap - 1 for tap in config["taps"]],
        },
    }


def _name_tensors(family: str, config: Json) -> dict[str, str]:
    """llama.cpp's names by ours, where they differ."""
    of_features = "input_norm.weight" if family == "eagle3" else "hidden_norm.weight"
    return (
        _OUTSIDE_LAYERS
        | {of_features: "enc.output_norm.weight"}
        | {
            f"layers.{layer}.{name}": f"blk.{layer}.{theirs}"
            for layer in range(config["num_hidden_layers"])
            for name, theirs in _IN_LAYERS.items()
        }
    )


def _read_tensor(name: str, place: Place) -> Stored:
    stored = place.read()
    if name == "d2t":  # it holds ids, and ours offsets
        ids = np.frombuffer(stored.data, np.int64)
        return Stored("I64", stored.shape, (ids - np.arange(len(ids))).view(np.uint8).data)
    if name == "conf_proj.weight":  # llama-quantize drops its first dimension
        return stored._replace(shape=(1, stored.shape[-1]))
    return stored


def _add_tensor(writer: gguf.GGUFWriter, name: str, tensor: Tensor) -> None:
    """llama.cpp takes narrow types only for matrices."""
    if tensor.ndim == 2 and tensor.dtype == torch.bfloat16:
        data = tensor.contiguous().view(torch.uint8).numpy()
        writer.add_tensor(name, data, raw_dtype=gguf.GGMLQuantizationType.BF16)
    else:
        is_narrow = tensor.ndim == 2 and tensor.dtype == torch.float16
        writer.add_tensor(name, (tensor if is_narrow else tensor.float()).contiguous().numpy())
