"""Speculators checkpoints in the formats that no package writes: DeepSpec's and flat EAGLE-3's."""

import json

import torch
from safetensors.torch import load_file, save_file

from oracles.cases import NUM_DRAFTS, NUM_VERIFIER_LAYERS


def deepspec(config, architecture, **keys):
    taps = config.get("aux_hidden_state_layer_ids") or config["eagle_aux_hidden_state_layer_ids"]
    return {
        "architectures": [architecture],
        "target_layer_ids": [tap - 1 for tap in taps],
        "num_target_layers": NUM_VERIFIER_LAYERS,
        **keys,
    }


def deepspec_block(config, **heads):
    return deepspec(config, "Qwen3DSparkModel", block_size=NUM_DRAFTS, mask_token_id=5, **heads)


def flat_eagle(config, **keys):
    layers = config["transformer_layer_config"]
    return {
        "architectures": ["LlamaForCausalLMEagle3"],
        "draft_vocab_size": config["draft_vocab_size"],
        "rope_theta": layers.pop("rope_parameters")["rope_theta"],
        **keys,
    }


def dspark_as_zlab(config):
    ids = [tap - 1 for tap in config["aux_hidden_state_layer_ids"]]
    keys = {"target_layer_ids": ids, "block_size": NUM_DRAFTS, "mask_token_id": 5, "markov_rank": 7}
    return {"dflash_config": keys}


# The case that each is made from, and the keys that it adds to that case's layer config.
RELABELLED = {
    "deepspec-dspark": (
        "dspark",
        lambda c: deepspec_block(
            c,
            markov_rank=7,
            enable_confidence_head=True,
            markov_head_type="vanilla",
            confidence_head_with_markov=True,
        ),
    ),
    "deepspec-dflash": (
        "dflash-anchor-first",
        lambda c: deepspec_block(c, markov_rank=0, enable_confidence_head=False),
    ),
    "deepspec-eagle3": ("eagle3-qwen3", lambda c: deepspec(c, "Qwen3Eagle3Model", ttt_length=7)),
    "flat-eagle3": ("eagle3", flat_eagle),
    "classic-eagle3": ("eagle3", lambda c: flat_eagle(c, architectures=["LlamaForCausalLM"])),
    "flat-peagle": (
        "peagle",
        lambda c: flat_eagle(
            c, pard_token=5, eagle_config={"eagle_aux_hidden_state_layer_ids": [0, 3, 5]}
        ),
    ),
    "flat-dspark": ("dspark", dspark_as_zlab),
    "interleaved-dspark": ("dspark", lambda c: dspark_as_zlab(c) | {"rope_is_neox_style": False}),
}


def relabel(root, name):
    source, added_keys = RELABELLED[name]
    config = json.loads((root / source / "config.json").read_text())
    keys = added_keys(config)
    tensors = load_file(root / source / "model.safetensors")
    if name in ("flat-eagle3", "classic-eagle3"):
        tensors = {key.replace("layers.0.", "midlayer."): tensors[key] for key in tensors}
    if name == "interleaved-dspark":
        head_dim = config["transformer_layer_config"]["head_dim"]
        order = [i // 2 + i % 2 * head_dim // 2 for i in range(head_dim)]
        for key in tensors:
            if key.split(".")[-2:-1] in (["q_proj"], ["k_proj"], ["q_norm"], ["k_norm"]):
                tensors[key] = tensors[key].unflatten(0, (-1, head_dim))[:, order].flatten(0, 1)
    (root / name).mkdir()
    (root / name / "config.json").write_text(json.dumps(config["transformer_layer_config"] | keys))
    if name == "classic-eagle3":
        torch.save(tensors, root / name / "pytorch_model.bin")
    else:
        save_file(tensors, root / name / "model.safetensors")
    (root / name / "oracle.safetensors").symlink_to(root / source / "oracle.safetensors")
