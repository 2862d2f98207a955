"""GGUF files of tiny models, written with the gguf package, and the weights that they stand for."""

import json
import shutil

import gguf
import numpy as np
import torch
from safetensors.torch import load_file, save_file

# Whole super-blocks, which the K types need.
WIDE = {
    **{"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "head_dim": 64},
    "initializer_range": 0.05,
}
# Where a block has its fp16 numbers, and sizes for them that give weights of about 0.05.
_HALVES = {
    **{"Q4_0": {0: 1e-2}, "Q5_0": {0: 5e-3}, "Q8_0": {0: 7e-4}, "Q6_K": {208: 4e-5}},
    **{"Q4_1": {0: 1e-2, 2: -7.5e-2}, "Q5_1": {0: 5e-3, 2: -7.7e-2}},
    **{"Q4_K": {0: 2e-4, 2: 1.5e-3}, "Q5_K": {0: 1e-4, 2: 1.55e-3}},
    **{"IQ4_NL": {0: 7e-4}, "IQ4_XS": {0: 4e-5}},
}
BLOCK_TYPES = [*_HALVES]


def random_blocks(rng, kind, num_outputs, num_inputs):
    """The package cannot round to most types, and random bytes reach every code and scale."""
    size, num_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    blocks = rng.integers(0, 256, (num_outputs, num_inputs // size, num_bytes), np.uint8)
    factors = rng.uniform(0.5, 1.5, (*blocks.shape[:2], 1))
    factors *= rng.choice([-1, 1], factors.shape)
    for place, usual in _HALVES[kind].items():
        blocks[..., place : place + 2] = (usual * factors).astype("f2").view("u1")
    return blocks.reshape(num_outputs, -1)


def dequantize(rows, kind):
    return torch.from_numpy(gguf.dequantize(rows, gguf.GGMLQuantizationType[kind]).copy())


def save_gguf(path, folder, kind="Q8_0", keys=(), change=None, reference=None, **of_writer):
    """`kind` may be a function of a tensor's name. `keys` override, and None removes.

    `change` edits the file's tensors, and `reference` is a folder for the model that it holds.
    """
    config = json.loads((folder / "config.json").read_text())
    family, rng = config["model_type"], np.random.default_rng(0)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[family.upper()], config["num_hidden_layers"])
    head_dim = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    tensors, exact = {}, {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        theirs = names.get_name(name, try_suffixes=(".weight", ".bias"))
        own = "F32" if tensor.ndim == 1 else kind(theirs) if callable(kind) else kind
        try:
            rows = gguf.quantize(tensor.float().numpy(), gguf.GGMLQuantizationType[own])
        except NotImplementedError:
            rows = random_blocks(rng, own, *tensor.shape)
        if reference:
            exact[name] = dequantize(rows, own)
        if family in ("llama", "smollm3") and ("q_proj" in name or "k_proj" in name):
            order = np.arange(len(rows)).reshape(-1, head_dim)
            rows = rows[np.stack(np.split(order, 2, axis=1), axis=2).ravel()]
        tensors[theirs] = rows, own
    if change:
        change(tensors)
    if reference:
        shutil.copytree(folder, reference, dirs_exist_ok=True)
        save_file(exact, reference / "model.safetensors", {"format": "pt"})

    all_keys = (
        _describe(config, head_dim) | _describe_tokenizer(folder, config["vocab_size"]) | dict(keys)
    )
    writer = gguf.GGUFWriter(path, all_keys.pop("general.architecture"), **of_writer)
    for key, value in all_keys.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, (rows, own) in tensors.items():
        writer.add_tensor(name, rows, raw_dtype=gguf.GGMLQuantizationType[own])
    _write(writer)
    return path


def _describe(config, head_dim):
    own = {
        "block_count": config["num_hidden_layers"],
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config["intermediate_size"],
        "attention.head_count": config["num_attention_heads"],
        "attention.head_count_kv": config["num_key_value_heads"],
        "attention.key_length": head_dim,
        "attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
        "rope.freq_base": float(config.get("rope_parameters", config)["rope_theta"]),
    }
    family = config["model_type"]
    return {"general.architecture": family} | {f"{family}.{key}": own[key] for key in own}


def _describe_tokenizer(folder, vocab_size):
    whole = json.loads((folder / "tokenizer.json").read_text())
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    ids, special = whole["model"]["vocab"], {one["content"] for one in whole["added_tokens"]}
    tokens = sorted(ids, key=ids.get)
    merges = [one if isinstance(one, str) else " ".join(one) for one in whole["model"]["merges"]]
    if not merges:  # a file cannot hold an empty list
        tokens, merges = [*tokens, "zq"], ["z q"]
    types = [3 if token in special else 1 for token in tokens] + [5] * (vocab_size - len(tokens))
    tokens += [f"[PAD{number}]" for number in range(len(tokens), vocab_size)]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "smollm",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": types,
        "tokenizer.ggml.merges": merges,
        "tokenizer.ggml.eos_token_id": ids[settings["eos_token"]],
        "tokenizer.chat_template": settings["chat_template"],
    }


def round_gguf(source, path, kind):
    """As llama-quantize does, to the matrices that it can. Returns how many those were."""
    reader, kind = gguf.GGUFReader(source), gguf.GGMLQuantizationType[kind]
    writer = gguf.GGUFWriter(path, reader.fields["general.architecture"].contents())
    for key, field in reader.fields.items():
        if not key.startswith(("GGUF.", "general.architecture")):
            writer.add_key_value(key, field.contents(), *field.types)
    rounded = {t.name for t in reader.tensors if len(t.shape) > 1 and t.shape[0] % 32 == 0}
    rounded = {name for name in rounded if "ffn_gate_inp" not in name}
    for tensor in reader.tensors:
        if tensor.name in rounded:
            rows = gguf.quantize(gguf.dequantize(tensor.data, tensor.tensor_type), kind)
            writer.add_tensor(tensor.name, rows, raw_dtype=kind)
        else:
            writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    _write(writer)
    return len(rounded)


def _write(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
