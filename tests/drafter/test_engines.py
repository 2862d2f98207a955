"""What `export` tells of other engines. test_oracles.py checks what the exports compute."""

import json
import shlex
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from paradraft.core.errors import UserError
from paradraft.drafter.engines import ENGINES
from paradraft.drafter.export import export
from paradraft.drafter.formats import parse_config
from paradraft.models.configs import read_dimensions
from support.models import TINY
from support.processes import run_cli

LAYERS = TINY | {"model_type": "qwen3", "num_hidden_layers": 2, "use_sliding_window": True}
VERIFIER = read_dimensions(LAYERS | {"num_hidden_layers": 12})
EAGLE = LAYERS | {"model_type": "llama", "num_hidden_layers": 1, "draft_vocab_size": 50}
DFLASH = LAYERS | {"dflash_config": {"mask_token_id": 5, "block_size": 5}}
DSPARK = DFLASH | {"markov_rank": 7}
DFLASH2 = DFLASH | {"conv_kernel_size": 2, "conv_group_size": 6}
DFLASH2 |= {"selector_rank": 7, "selector_top_k": 4}
MIXED = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 9}
SLIDING = {"layer_types": ["sliding_attention"] * 2, "sliding_window": 9}
TAPS = "eagle_aux_hidden_state_layer_ids"
LLAMA3 = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}
OTHERS = {"sglang", "llama.cpp"}


def engine(name, config, **own):
    return replace(
        ENGINES[name](parse_config(config, "it", VERIFIER), VERIFIER, False, False), **own
    )


@pytest.mark.parametrize(
    ("config", "own", "refusing", "named"),
    [
        *((config, {}, set(), "") for config in (EAGLE, DFLASH, DFLASH2, DSPARK)),
        (EAGLE | {"pard_token": 5}, {}, OTHERS, "P-EAGLE"),
        (EAGLE | {"model_type": "qwen3"}, {}, OTHERS, "query and key norms"),
        (EAGLE | {"num_hidden_layers": 2}, {}, OTHERS, "several EAGLE layers"),
        (EAGLE | {TAPS: [1, 2, 3, 4]}, {}, {"llama.cpp"}, "4 taps"),
        (EAGLE | {TAPS: [1]}, {}, OTHERS, "tap"),
        (EAGLE | {TAPS: [1, 2, 12]}, {}, {"sglang"}, "after the last layer"),
        (EAGLE | {"norm_output": True}, {}, {"llama.cpp"}, "norm_output"),
        (EAGLE | {"norm_before_residual": True}, {}, {"sglang"}, "norm_before_residual"),
        (EAGLE, {"has_own_embedding": True}, {"sglang"}, "embedding of its own"),
        (DFLASH | {"sample_from_anchor": True}, {}, OTHERS, "anchor-first"),
        (DFLASH | {"input_embedding_scale": 3}, {}, {"vllm", "sglang"}, "scaled embedding"),
        (DFLASH2 | {"input_embedding_scale": 3}, {}, {"sglang"}, "scaled embedding"),
        (DFLASH2 | {"selector_top_k": 8}, {}, {"llama.cpp"}, "selector_top_k"),
        (DFLASH | {"attention_bias": True}, {}, {"llama.cpp"}, "biases"),
        (DFLASH | MIXED, {}, {"llama.cpp"}, "causal and bidirectional"),
        (DFLASH | {"rope_scaling": LLAMA3}, {}, {"llama.cpp"}, "RoPE scaling"),
        (DSPARK, {"verifier": replace(VERIFIER, embedding_scale=8)}, {"sglang"}, "scales its"),
        (DFLASH, {"has_own_head": True}, set(), ""),
        (DSPARK, {"has_own_head": True}, OTHERS, "output head of its own"),
        (DSPARK | {"draft_vocab_size": 50}, {}, {"sglang"}, "reduced vocabulary"),
        (DSPARK | {"markov_rank": 0, "enable_confidence_head": True}, {}, {*ENGINES}, "Markov"),
        (DSPARK | {"confidence_head_with_markov": False}, {}, {"llama.cpp"}, "confidence head"),
    ],
)
def test_an_engine_refuses_by_name_what_it_would_not_compute(config, own, refusing, named):
    refusals = {name: text for name in ENGINES if (text := engine(name, config, **own).refusal)}
    assert refusals.keys() == refusing
    assert all(named in text for text in refusals.values())


def test_each_engine_finds_the_taps_as_it_counts_them():
    described = engine("sglang", EAGLE).describe("float32")
    assert (described[TAPS], described["eagle_config"][TAPS]) == ([2, 6, 9], [1, 5, 8])
    assert "target_hidden_size" not in described


def test_a_config_states_what_an_engine_would_guess_wrongly():
    def described(name, config, **own):
        return engine(name, config, **own).describe("float32")

    unstated = {key: value for key, value in DFLASH.items() if not key.startswith("rope")}
    assert described("vllm", unstated)["transformer_layer_config"]["rope_theta"] == 10_000
    assert described("llama.cpp", DSPARK | SLIDING)["is_causal"] is True
    assert described("llama.cpp", DFLASH)["dflash_config"]["input_embedding_scale"] == 1
    reduced = described("llama.cpp", DFLASH | {"draft_vocab_size": 50})
    assert (reduced["architectures"], reduced["sample_from_anchor"]) == (
        ["Qwen3DSparkModel"],
        False,
    )
    assert described("sglang", DFLASH, has_own_head=True)["has_own_lm_head"]
    assert "speculators_model_type" in described("vllm", DFLASH | SLIDING)
    assert {"speculators_model_type", "is_causal"}.isdisjoint(described("vllm", DFLASH | MIXED))


def test_sglang_is_told_an_eagles_window_and_counts_the_anchor(tmp_path):
    config = EAGLE | SLIDING | {"layer_types": ["sliding_attention"]}
    assert {
        "--speculative-algorithm=EAGLE3",
        "--speculative-num-steps=3",
        "--speculative-num-draft-tokens=4",
        "--speculative-draft-window-size=9",
    } < set(shlex.split(engine("sglang", config).usage(tmp_path)))
    assert "ignores its window" in engine("llama.cpp", config).usage(tmp_path)


def test_sglang_is_allowed_a_longer_context_than_the_drafters(tmp_path):
    short = engine("sglang", EAGLE | {"max_position_embeddings": 16})
    assert "LONGER_CONTEXT_LEN=1" in short.usage(tmp_path)
    assert "LONGER_CONTEXT_LEN" not in engine("sglang", EAGLE).usage(tmp_path)


def test_an_export_says_of_each_engine_how_to_run_it_or_why_not(tmp_path, tiny_drafter):
    usual = export(str(tiny_drafter), None, tmp_path / "usual").advice
    assert json.loads(shlex.split(usual["vllm"])[-1])["method"] == "dspark"
    assert "reduced vocabulary" in usual["sglang"]
    assert usual["llama.cpp"].endswith("--engine llama.cpp.")
    done = run_cli("export", tiny_drafter, "--out", tmp_path / "flat", "--engine", "llama.cpp")
    assert "--spec-type draft-dspark" in done.stdout, done.stderr
    assert "For vLLM, export it with --engine vllm." in done.stdout
    with pytest.raises(UserError, match=r"SGLang cannot run .* reduced vocabulary"):
        export(str(tiny_drafter), None, tmp_path / "refused", "sglang")
    assert not (tmp_path / "refused").exists()


@pytest.mark.parametrize("is_changed", [False, True])
def test_a_copy_of_the_models_embedding_is_not_its_own(
    tmp_path, tiny_drafter, tiny_model, is_changed
):
    embedding = load_file(tiny_model / "model.safetensors")["model.embed_tokens.weight"].float()
    embedding[5] += is_changed
    tensors = load_file(tiny_drafter / "model.safetensors") | {"embed_tokens.weight": embedding}
    save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text((tiny_drafter / "config.json").read_text())
    advice = export(str(tmp_path), None, tmp_path / "out", "llama.cpp").advice
    assert ("embedding of its own" in advice["sglang"]) is is_changed
    stored = load_file(tmp_path / "out" / "model.safetensors").get("embed_tokens.weight")
    torch.testing.assert_close(stored, embedding if is_changed else None)
