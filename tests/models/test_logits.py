"""The model against Transformers."""

import json
import random
import shutil

import pytest
import torch

from paradraft.core.errors import UserError
from paradraft.core.settings.engine import EngineSettings
from paradraft.kernels.reference.backend import TorchBackend
from paradraft.verifier.native.loading import load_engine
from support.models import (
    ALL_KERNELS,
    load_reference,
    make_engine,
    prefill,
    random_tokens,
    save_changed,
    save_tiny_model,
    source_of,
)

TOKENS = random_tokens(random.Random(0), 150)


def rope(rope_type, **settings):
    return {"rope_parameters": {"rope_type": rope_type, "rope_theta": 1000.0, **settings}}


SHORT = {"factor": 4.0, "original_max_position_embeddings": 128}
VARIANTS = {
    "llama": ("llama", {}),
    "llama tied": ("llama", {"tie_word_embeddings": True, "num_key_value_heads": 6}),
    "llama biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama3 rope": ("llama", rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **SHORT)),
    "linear rope": ("llama", rope("linear", factor=2.0)),
    "dynamic rope": ("llama", rope("dynamic", factor=2.0)),
    "qwen2": ("qwen2", {}),
    "qwen2 yarn": ("qwen2", rope("yarn", **SHORT)),
    "qwen2 window": (
        "qwen2",
        {"use_sliding_window": True, "sliding_window": 37, "max_window_layers": 2},
    ),
    "qwen3": ("qwen3", {"head_dim": 128, "num_key_value_heads": 1}),
    "qwen3 yarn": (
        "qwen3",
        rope("yarn", beta_fast=8, truncate=False, mscale=2.0, mscale_all_dim=1.0, **SHORT),
    ),
    "smollm3": ("smollm3", {"pad_token_id": None}),
    "smollm3 window": (
        "smollm3",
        {
            "pad_token_id": None,
            "no_rope_layers": [0, 1, 0, 1],
            "use_sliding_window": True,
            "sliding_window": 37,
        },
    ),
    "fp32 in shards": ("qwen3", {"dtype": torch.float32, "shard": "100KB"}),
    "fp16": ("qwen2", {"dtype": torch.float16}),
}


def assert_matches_transformers(folder, tokens, tolerance):
    expected = load_reference(folder)(torch.tensor([tokens]), output_hidden_states=True)
    expected_taps = torch.stack([expected.hidden_states[layer][0] for layer in (0, 2)], dim=1)
    for kernels in ALL_KERNELS:
        logits, taps = prefill(make_engine(folder, kernels).model, tokens, tap_layers=(0, 2))
        torch.testing.assert_close(logits, expected.logits[0], atol=tolerance, rtol=0)
        torch.testing.assert_close(taps, expected_taps, atol=tolerance, rtol=1e-4)


def edit_config(source, target, **changes):
    shutil.copytree(source, target, dirs_exist_ok=True)
    config = json.loads((target / "config.json").read_text())
    (target / "config.json").write_text(json.dumps(config | changes))
    return target


@pytest.mark.parametrize("variant", VARIANTS)
def test_tiny_models_match(tmp_path, variant):
    model_type, options = VARIANTS[variant]
    assert_matches_transformers(save_tiny_model(tmp_path, model_type, **options), TOKENS, 3e-4)


def test_the_older_spelling_of_rope_scaling_matches(tmp_path, tiny_model):
    old = {"rope_parameters": None, "rope_theta": 300.0, "rope_scaling": {"type": "yarn", **SHORT}}
    assert_matches_transformers(edit_config(tiny_model, tmp_path, **old), TOKENS, 3e-4)


def test_smollm3s_defaults_match(tmp_path):
    folder = save_tiny_model(tmp_path, "smollm3", pad_token_id=None)
    config = json.loads((folder / "config.json").read_text())
    for key in ("no_rope_layers", "layer_types", "rope_parameters", "tie_word_embeddings"):
        del config[key]
    (folder / "config.json").write_text(json.dumps(config))
    assert_matches_transformers(folder, TOKENS, 3e-4)


@pytest.mark.parametrize("without", [[], ["model.embed_tokens.weight"]])
def test_a_stored_head_counts_even_if_the_config_ties_it(tmp_path, tiny_model, without):
    save_changed(tmp_path / "a", tiny_model, lambda tensors: [*map(tensors.pop, without)])
    tied = edit_config(tmp_path / "a", tmp_path / "b", tie_word_embeddings=True)
    assert_matches_transformers(tied, TOKENS, 3e-4)


def test_smollm_matches(smollm):
    assert_matches_transformers(smollm, list(range(1000, 1070)), 2e-3)


def test_the_precision_used_on_cuda_stays_close(tiny_model):
    backend = TorchBackend(torch.device("cpu"), torch.bfloat16)
    logits, _ = prefill(load_engine(source_of(tiny_model), EngineSettings(), backend).model, TOKENS)
    expected = load_reference(tiny_model)(torch.tensor([TOKENS])).logits[0]
    assert (logits - expected).norm() < 0.05 * expected.norm()


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "gpt_oss", "architectures": ["GptOssForCausalLM"]}, "GptOssFor.*vllm"),
        ({"architectures": ["Qwen3ForSequenceClassification"]}, "SequenceClassification"),
        ({"quantization_config": {"quant_method": "awq"}}, "awq"),
        ({"hidden_act": "gelu"}, "gelu"),
        (rope("mystery"), "mystery"),
        (rope("default", partial_rotary_factor=0.5), "partial_rotary_factor"),
        ({"intermediate_size": 80}, "gate_proj.weight .* shape"),
        ({"attention_bias": True}, "lacks the tensor .*q_proj.bias"),
        ({"num_attention_heads": "six"}, "'six' is not a whole number"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(tmp_path, tiny_model, changes, named):
    with pytest.raises(UserError, match=named):
        make_engine(edit_config(tiny_model, tmp_path, **changes))


def test_truncated_weights_are_refused(tmp_path, tiny_model):
    weights = edit_config(tiny_model, tmp_path) / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(UserError, match=r"Cannot read .*model\.safetensors"):
        make_engine(tmp_path)
