"""Each family against Transformers, from safetensors and from llama.cpp's converter."""

import json
import random
import shutil

import pytest
import torch
import transformers

from paradraft.core.errors import UserError
from paradraft.core.generation import Request
from paradraft.core.sampling import Sampling
from paradraft.models import open_model
from paradraft.models.blocks import round_to_blocks
from paradraft.models.families import FAMILIES as SUPPORTED
from paradraft.models.sizes import ModelSize
from support.families import FAMILIES, TRAINED, WINDOW, F, convert, edit_config, save_family
from support.gguf_files import WIDE, round_gguf
from support.models import (
    ALL_KERNELS,
    INSTRUCTION_SETS,
    TINY,
    generate,
    load_reference,
    make_engine,
    prefill,
    random_tokens,
    randomize_gains_and_biases,
    save_byte_tokenizer,
    save_changed,
)

TOKENS = random_tokens(random.Random(0), 150)
# The converter lacks two of these classes, and drops Mistral's window.
NOT_CONVERTED = {"ministral", "mistral", "gemma4-unified"}


def expected_logits(folder, tokens=TOKENS):
    return load_reference(folder)(torch.tensor([tokens])).logits[0]


def assert_logits(path, expected, kernels=("auto",), **settings):
    for one in kernels:
        logits, _ = prefill(make_engine(path, one, **settings).model, TOKENS[: len(expected)])
        torch.testing.assert_close(logits, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", FAMILIES)
def test_logits_taps_and_the_number_of_weights_are_transformers(family, name):
    reference = load_reference(folder := family(name))
    expected = reference(torch.tensor([TOKENS]), output_hidden_states=True)
    assert_logits(folder, expected.logits[0], ALL_KERNELS)
    _, taps = prefill(make_engine(folder).model, TOKENS, (0, 3))
    expected_taps = torch.stack([expected.hidden_states[depth][0] for depth in (0, 3)], dim=1)
    torch.testing.assert_close(taps, expected_taps, atol=1e-3, rtol=1e-4)
    num_scalars = sum(name.endswith("layer_scalar") for name in reference.state_dict())
    assert (
        ModelSize(open_model(str(folder))).num_weights == reference.num_parameters() + num_scalars
    )


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("gemma3", {"query_pre_attn_scalar": 3, "final_logit_softcapping": 2.0}),
        ("gemma4", {"attention_bias": True}),
        ("qwen3-moe", {"norm_topk_prob": False, "mlp_only_layers": [1], "decoder_sparse_step": 2}),
        ("qwen3-moe", {"use_sliding_window": True, "sliding_window": WINDOW}),
        ("qwen3.5", {"attention_bias": True, "linear_conv_kernel_dim": 2, "dtype": torch.float32}),
    ],
)
def test_rarer_settings_match(tmp_path, name, changes):
    folder = save_family(tmp_path, name, **changes)
    assert_logits(folder, expected_logits(folder), ["auto", "torch"])


@pytest.mark.parametrize(
    ("name", "without", "changes"),
    [
        ("mistral", ["sliding_window"], {}),
        ("mistral", [], {"layer_types": FAMILIES["ministral"][1]["layer_types"]}),
        (
            "gemma3",
            ["rope_parameters", "layer_types", "query_pre_attn_scalar", "_sliding_window_pattern"],
            {
                **{"rope_local_base_freq": 70, "sliding_window_pattern": 2},
                "rope_scaling": {"rope_type": "linear", "factor": 3.0},
            },
        ),
        (
            "gemma4",
            ["per_layer_config", "rope_parameters"],
            {"global_head_dim": 24, "num_global_key_value_heads": 1},
        ),
        ("mixtral", ["rope_parameters", "rms_norm_eps", "num_experts_per_tok"], {}),
        ("qwen3.5", ["rope_parameters", "partial_rotary_factor"], {}),
    ],
)
def test_defaults_and_older_spellings_match(tmp_path, family, name, without, changes):
    folder = edit_config(shutil.copytree(family(name), tmp_path / "a"), without, **changes)
    assert_logits(folder, expected_logits(folder))


@pytest.mark.parametrize("name", ["mixtral", "qwen3-moe", "qwen3.5-moe"])
def test_experts_may_be_stored_in_stacks(tmp_path, family, name):
    shutil.copytree(family(name), tmp_path, dirs_exist_ok=True)
    load_reference(family(name)).save_pretrained(tmp_path, save_original_format=False)
    assert any(key.endswith("experts.gate_up_proj") for key in open_model(str(tmp_path)).tensors())
    assert_logits(tmp_path, expected_logits(family(name)))


def test_max_model_len_alone_chooses_longropes_factors(family):
    folder = family("phi4-mini")
    short, long = expected_logits(folder, TOKENS[:TRAINED]), expected_logits(folder)[:TRAINED]
    assert short.dist(long) > 1
    assert_logits(folder, short, max_model_len=TRAINED)
    assert_logits(folder, long, max_model_len=TRAINED + 1)
    assert_logits(folder, long, num_blocks=2)  # which limits the context, but not the factors


VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
VISION |= {"num_attention_heads": 2, "head_dim": 8, "depth": 1, "num_heads": 2}


@pytest.mark.parametrize(
    ("name", "whole"),
    [
        ("gemma3", "gemma3"),
        ("gemma4-e", "gemma4"),
        ("ministral3", "mistral3"),
        ("qwen3.5", "qwen3_5"),
    ],
)
def test_the_text_model_of_a_multimodal_checkpoint_matches(tmp_path, name, whole):
    model_type, options = FAMILIES[name]
    text = TINY | options | {"model_type": model_type}
    ties = {"tie_word_embeddings": name.startswith("gemma")}
    config = transformers.AutoConfig.for_model(
        whole, text_config=text, vision_config={**VISION}, **ties
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config).requires_grad_(False)
    randomize_gains_and_biases(model)
    model.save_pretrained(tmp_path)
    save_byte_tokenizer(tmp_path)
    tokens = [token + (token == 10) for token in TOKENS]  # which stands for Mistral's images
    logits, _ = prefill(make_engine(tmp_path).model, tokens)
    torch.testing.assert_close(logits, model(torch.tensor([tokens])).logits[0], atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", FAMILIES)
def test_every_key_of_transformers_config_is_known(name):
    """A release that adds one fails here, and not in a user's text."""
    model_type = FAMILIES[name][0]
    keys = {*transformers.AutoConfig.for_model(model_type).to_dict()}
    keys -= {
        *transformers.LlamaConfig().to_dict(),
        *SUPPORTED[model_type.removesuffix("_text")].defaults,
    }
    assert keys <= {
        *("resid_pdrop", "embd_pdrop", "_sliding_window_pattern"),
        "attn_logit_softcapping",  # which is refused
        *("output_router_logits", "router_aux_loss_coef", "router_jitter_noise"),
    }


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("gemma3", {"attn_logit_softcapping": 50.0}),
        ("gemma3", {"use_bidirectional_attention": True}),
        ("gemma3", {"hidden_activation": "relu"}),
        ("gemma3", {"quantization": {"bits": 4}}),
        ("gemma4-e", {"vocab_size_per_layer_input": 100}),
        ("mistral", {"final_logit_softcapping": 30.0}),
        ("mistral", {"residual_multiplier": 0.22}),
        ("mistral", {"is_causal": False}),
        ("mixtral", {"scoring_func": "sigmoid"}),
        ("qwen3-moe", {"n_shared_experts": 1}),
        ("qwen3-moe", {"use_qk_norm": False}),
        ("qwen3-moe", {"layer_types": [F, F, F, "sliding_attention"]}),
        ("qwen3.5", {"attn_output_gate": False}),
        ("qwen3.5", {"output_gate_type": "sigmoid"}),
    ],
)
def test_a_key_that_would_change_the_logits_is_refused(tmp_path, family, name, changes):
    shutil.copy(family(name) / "config.json", tmp_path)
    with pytest.raises(UserError, match=f"({'|'.join(changes)}|4 bits).*--engine vllm"):
        _ = open_model(str(edit_config(tmp_path, **changes))).spec


def test_keys_of_qwens_coding_and_long_models_are_understood(tmp_path, family):
    shutil.copy(family("qwen3-moe") / "config.json", tmp_path)
    chunks = {"chunk_size": 100, "local_size": 20}
    rope = {"rope_theta": 1e4, "attn_factor": 0.9}
    edit_config(
        tmp_path, use_qk_norm=True, dual_chunk_attention_config=chunks, rope_parameters=rope
    )
    assert open_model(str(tmp_path)).spec.max_length == 80


@pytest.mark.parametrize("rope", [{"short_mscale": 1.2}, {"llama_4_scaling_beta": 0.1}, {F: {}}])
def test_an_unknown_setting_of_rope_is_refused(tmp_path, family, rope):
    shutil.copy(family("mistral") / "config.json", tmp_path)
    with pytest.raises(UserError, match=f"RoPE setting {min(rope)}"):
        _ = open_model(str(edit_config(tmp_path, rope_parameters=rope))).spec


def test_labels_are_accepted(tmp_path, family):
    labels = {"unsloth_fixed": True, "full_attn_mod": 1, "lm_head_bias": False, "logit_scale": 1.0}
    labels |= {"_attn_implementation_autoset": True, "use_flash_attn": True, "pretraining_tp": 2}
    shutil.copy(family("phi3") / "config.json", tmp_path)
    assert (
        open_model(str(edit_config(tmp_path, **labels))).spec
        == open_model(str(family("phi3"))).spec
    )


@pytest.mark.parametrize("name", ["gemma4", "phi3"])
@pytest.mark.parametrize("kernels", ["auto", "torch"])
def test_suppressed_tokens_get_the_lowest_logit(tmp_path, family, name, kernels):
    folder, expected = shutil.copytree(family(name), tmp_path / "a"), expected_logits(family(name))
    likeliest = int(expected[-1].argmax())
    (folder / "generation_config.json").write_text(json.dumps({"suppress_tokens": [likeliest]}))
    expected[:, likeliest] = -3 if name == "gemma4" else expected[:, likeliest] - 1e4
    engine = make_engine(folder, kernels)
    assert generate(engine, [Request(prompt=TOKENS, max_tokens=1)]) == [[expected[-1].argmax()]]
    torch.testing.assert_close(prefill(engine.model, TOKENS)[0], expected, atol=2e-3, rtol=0)


@pytest.mark.parametrize("kernels", INSTRUCTION_SETS)
def test_a_capped_head_draws_from_its_own_logits(family, kernels):
    model = make_engine(family("gemma4"), kernels).model
    draws = [Sampling(row % 3, seed=row).draw_at(row) for row in range(len(TOKENS))]
    states, _ = model.read_alone(TOKENS)
    assert model.draw(states, draws).equal(model.backend.sample(model.logits(states), draws))


# Whole blocks in every matrix. Every expert is chosen, so that rounding cannot change which.
_ALL_EXPERTS = WIDE | {"moe_intermediate_size": 64, "num_experts": 3}
QUANTISED = {
    "gemma4-moe": _ALL_EXPERTS | {"global_head_dim": 128},
    "gemma4-e": WIDE | {"global_head_dim": 128, "hidden_size_per_layer_input": 32},
    "qwen3.5-moe": _ALL_EXPERTS
    | {"shared_expert_intermediate_size": 96, "linear_value_head_dim": 32},
}


def make_roundable(tensors):
    """Gemma 4 does not scale its scores, so gains near 1 would magnify the rounding of inputs."""
    for name, tensor in tensors.items():
        if tensor.ndim > 1 and tensor.shape[-1] % 32 == 0:
            rounded = round_to_blocks(tensor.flatten(0, -2), "Q8_0")
            tensors[name] = rounded.to(torch.float32).view_as(tensor)
        tensors[name] *= 0.1 if "q_norm" in name else 1


@pytest.fixture(scope="module")
def converted(family, tmp_path_factory):
    """It gives the folders of the wide models."""
    root, wide = tmp_path_factory.mktemp("wide"), {}
    for name, sizes in QUANTISED.items():
        sharp = save_family(root / f"sharp-{name}", name, **sizes)
        wide[name] = save_changed(root / name, sharp, make_roundable)
    # The converter knows Ministral 3 only as the multimodal model that it is published as.
    edit_config(family("ministral3"), architectures=["Mistral3ForConditionalGeneration"])
    convert(*map(family, FAMILIES.keys() - NOT_CONVERTED), *wide.values())
    return wide


@pytest.mark.parametrize("name", sorted(FAMILIES.keys() - NOT_CONVERTED))
def test_a_converted_file_gives_the_same_logits(converted, family, name):
    folder = family(name)
    assert_logits(f"{folder}.gguf", expected_logits(folder), ["auto", "torch"])
    ours, theirs = (open_model(f"{folder}{suffix}") for suffix in ("", ".gguf"))
    assert ours.norms_fingerprint == theirs.norms_fingerprint


@pytest.mark.parametrize("name", QUANTISED)
def test_weights_in_blocks_give_the_same_logits(converted, tmp_path, name):
    path, expected = tmp_path / "a.gguf", expected_logits(converted[name], TOKENS[:40])
    assert round_gguf(f"{converted[name]}.gguf", path, "Q8_0") > 20
    for source, rounding in ((path, None), (converted[name], "q8_0")):
        assert_logits(source, expected, ["torch"], quantization=rounding)
        logits, _ = prefill(make_engine(source, quantization=rounding).model, TOKENS[:40])
        assert 0 < logits.dist(expected) < 0.1 * expected.norm()  # the C kernels round inputs
