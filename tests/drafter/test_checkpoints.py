"""Finding, refusing and exporting drafters. test_oracles.py checks what they compute."""

import json
import os
import shlex
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from oracles.cases import DFLASH2
from paradraft.core.errors import UserError
from paradraft.core.sampling import Sampling
from paradraft.drafter.checkpoint import read_checkpoint, read_config, write_checkpoint
from paradraft.drafter.formats import parse_config
from paradraft.drafter.formats.speculators import describe
from paradraft.drafter.local import LocalDrafter
from paradraft.models.configs import read_dimensions
from paradraft.models.hub import BUNDLED_FOLDER
from paradraft.speculation.interface import Context, DraftRequest
from paradraft.speculation.states import StateRows
from support.drafters import save_random_drafter
from support.hub import serving_hub
from support.models import TINY, make_backend, save_fine_tune, save_tiny_model, source_of
from support.processes import run_cli

LAYERS = {**TINY, "model_type": "qwen3", "num_hidden_layers": 1}
VERIFIER = read_dimensions(LAYERS | {"num_hidden_layers": 36})
ZLAB = LAYERS | {"num_target_layers": 36, "dflash_config": {"mask_token_id": 5}}
DEEPSPEC = LAYERS | {"architectures": ["Qwen3Eagle3Model"], "target_layer_ids": [-1, 9]}
SECTIONED = LAYERS | {
    "spec_config": {"schema_version": 1, "algorithm": "dflash2", "mask_token_id": 5, **DFLASH2}
}


def edited(source, folder, changes=None, tensors=None, without=()):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    config = json.loads((source / "config.json").read_text()) | (changes or {})
    tensors = load_file(source / "model.safetensors") | (tensors or {})
    for name in without:
        (config if name in config else tensors).pop(name)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors")
    return str(folder)


@pytest.mark.parametrize(
    ("other", "named"),
    [
        ({"hidden_size": 48}, "hidden size is 60, and the model's is 48"),
        ({"vocab_size": 300}, "vocabulary size is 261, and the model's is 300"),
        ({"num_hidden_layers": 2}, "reads layer 3 of 2"),
    ],
)
def test_a_drafter_made_for_another_model_is_refused(tmp_path, tiny_drafter, other, named):
    with pytest.raises(UserError, match=named):
        read_checkpoint(str(tiny_drafter), source_of(save_tiny_model(tmp_path, "llama", **other)))


def test_a_drafter_for_a_deeper_model_is_refused(tmp_path, tiny_model):
    (tmp_path / "config.json").write_text(json.dumps(ZLAB))
    with pytest.raises(UserError, match="number of layers is 36, and the model's is 4"):
        read_checkpoint(str(tmp_path), source_of(tiny_model))


def test_a_drafter_for_other_weights_gets_a_warning(tmp_path, tiny_drafter, tiny_model, caplog):
    read_checkpoint(str(tiny_drafter), source_of(tiny_model))
    assert "was made for" not in caplog.text
    read_checkpoint(str(tiny_drafter), source_of(save_tiny_model(tmp_path, "qwen3", seed=1)))
    assert "was made for" in caplog.text


def test_so_does_one_for_the_base_of_a_fine_tune(tmp_path, tiny_drafter, tiny_model, caplog):
    tuned = str(save_fine_tune(tmp_path / "tuned", tiny_model))
    older = edited(tiny_drafter, tmp_path / "a", without=["paradraft_verifier_layers_fingerprint"])
    read_checkpoint(older, source_of(tuned))
    assert "was made for" not in caplog.text
    read_checkpoint(str(tiny_drafter), source_of(tuned))
    assert "was made for" in caplog.text


@pytest.mark.parametrize(
    ("edit", "named"),
    [
        ({"changes": {"speculators_model_type": "xpress"}}, "xpress"),
        ({"changes": {"markov_head_type": "rnn"}}, "rnn"),
        ({"changes": {"markov_head_type": "gated"}}, "gated"),
        ({"changes": {"paradraft_format_version": 2}}, "paradraft_format_version"),
        ({"changes": {"block_size": 4.5}}, "4.5 is not a whole number"),
        ({"changes": {"mask_token_id": 9999}}, "mask_token_id"),
        ({"changes": {"sample_from_anchor": "false"}}, "sample_from_anchor"),
        ({"changes": {"markov_rank": 9}}, "markov_w1.weight .* has the shape"),
        ({"changes": {"paradraft_confidence_calibration": {"greedy": []}}}, "calibration"),
        ({"tensors": {"layers.0.mlp_conv.base_kernel": torch.zeros(1)}}, "mlp_conv"),
        ({"tensors": {"d2t": torch.full([87], 200)}}, "d2t points outside"),
        ({"tensors": {"d2t": -torch.arange(87)}}, "a token twice"),
        ({"tensors": {"norm.weight": torch.ones(60, dtype=torch.int8)}}, "quantised"),
        ({"tensors": {"norm.weight": torch.ones(60).to(torch.float8_e4m3fn)}}, "quantised"),
        ({"without": ["d2t"]}, "lacks the tensor d2t"),
        ({"without": ["block_size"]}, "lacks 'block_size'"),
    ],
)
def test_an_unsupported_checkpoint_is_refused_by_name(
    tmp_path, tiny_drafter, tiny_model, edit, named
):
    with pytest.raises(UserError, match=named):
        read_checkpoint(edited(tiny_drafter, tmp_path, **edit), source_of(tiny_model))


@pytest.mark.parametrize(
    ("config", "named"),
    [
        (ZLAB | {"dflash_config": {"mask_token_id": 5, "use_swa": True}}, "use_swa"),
        (ZLAB | {"conv_kernel_size": 2}, "lacks 'conv_group_size'"),
        (ZLAB | DFLASH2 | {"conv_group_size": 7}, "must divide"),
        (ZLAB | DFLASH2 | {"selector_top_k": 0}, "selector_top_k must lie"),
        (ZLAB | DFLASH2 | {"draft_vocab_size": 9}, "reduced vocabulary"),
        (ZLAB | {"markov_rank": 7, "final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        (ZLAB | {"output_multiplier": -1}, "output_multiplier must be a positive"),
        (ZLAB | {"dflash_config": {"projector_type": "domino"}}, "domino"),
        (ZLAB | {"dflash_config": {"attention_mode": "mla"}}, "mla"),
        (ZLAB | {"use_gemma_norm": True}, "Gemma's norms"),
        (ZLAB | {"rope_parameters": {"rope_dim": 2}}, "rope_dim"),
        (ZLAB | {"rope_parameters": {"rope_theta": 0}}, "rope_theta is 0"),
        (ZLAB | {"rms_norm_eps": -1}, "rms_norm_eps is -1"),
        (ZLAB | {"rope_is_neox_style": "false"}, "not true or false"),
        (ZLAB | {"attention_sink_bias": True}, "attention sinks"),
        (ZLAB | {"quantization_config": {"quant_method": "modelopt"}}, "quantised"),
        (SECTIONED | {"ffn_config": {"type": "moe"}}, "ffn_config is 'moe'"),
        (SECTIONED | {"attention_config": {"output_gate": True}}, "output_gate"),
        (LAYERS | {"draft_vocab_size": 9, "kv_lora_rank": 8}, "latent attention"),
        (LAYERS | {"architectures": ["PEagleDraftModel"]}, "lacks 'mask_token_id'"),
        (ZLAB | {"target_layer_ids": [3, 35]}, "after the final norm"),
        (ZLAB | {"target_layer_ids": [9, 1]}, "ascending"),
        (ZLAB | {"model_type": "gemma3"}, "gemma3"),
        (DEEPSPEC | {"architectures": ["Gemma4Eagle3Model"]}, "Gemma4Eagle3Model"),
        (DEEPSPEC | {"num_hidden_layers": 2}, "num_hidden_layers"),
        (LAYERS | {"architectures": ["Qwen3ForCausalLM"]}, "Qwen3ForCausalLM, is not a drafter"),
    ],
)
def test_an_unsupported_flat_config_is_refused_by_name(config, named):
    with pytest.raises(UserError, match=named):
        parse_config(config, "it", VERIFIER)


def test_a_drafter_without_weights_is_refused(tmp_path, tiny_drafter, tiny_model):
    shutil.copy(tiny_drafter / "config.json", tmp_path)
    with pytest.raises(UserError, match=r"no pytorch_model\.bin either"):
        read_checkpoint(str(tmp_path), source_of(tiny_model))
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": []}')
    with pytest.raises(UserError, match="weight_map"):
        read_checkpoint(str(tmp_path), source_of(tiny_model))


def test_what_speculators_cannot_hold_is_saved_flat(tmp_path, tiny_drafter, tiny_model):
    start = read_checkpoint(str(tiny_drafter), source_of(tiny_model))
    full = {"layer_types": ["full_attention"] * start.config.decoder.num_layers}
    config = replace(start.config, layers=start.config.layers | full, causal=True)
    write_checkpoint(tmp_path, config, start.tensors, start.token_ids)
    saved = read_checkpoint(str(tmp_path), source_of(tiny_model))
    assert (saved.config.decoder, saved.config.tap_layers) == (config.decoder, config.tap_layers)
    torch.testing.assert_close(saved.tensors, start.tensors)


def test_taps_are_numbered_as_each_format_means_them():
    def taps(config):
        return parse_config(config, "it", VERIFIER).tap_layers

    assert taps(ZLAB | {"num_hidden_layers": 5}) == (2, 10, 18, 26, 34)
    assert taps(DEEPSPEC) == (0, 10)
    eagle, ids = LAYERS | {"draft_vocab_size": 9}, {"eagle_aux_hidden_state_layer_ids": [1, 17, 33]}
    assert taps(eagle) == (2, 18, 33)
    assert taps(eagle | ids) == (1, 17, 33)
    assert taps(eagle | {"eagle_config": ids}) == (2, 18, 34)


def test_a_config_in_sections_is_read_as_the_flat_one():
    sliding = {
        "layer_types": ["sliding_attention"],
        "sliding_window": 8,
        "use_sliding_window": True,
    }
    sectioned = SECTIONED | {"attention_config": {"type": "gqa", "is_causal": False}}
    first, second = (
        describe(parse_config(config | sliding, "it", VERIFIER), "float32")
        for config in (sectioned, ZLAB | DFLASH2 | {"is_causal": False})
    )
    assert first == second
    assert (first["speculators_model_type"], first["sliding_window_non_causal"]) == (
        "dflash2",
        True,
    )


@pytest.mark.parametrize("model_type", ["phi3", "qwen3"])
def test_specforges_eagle_has_llamas_layers_whatever_its_type(model_type):
    config = LAYERS | {"architectures": ["LlamaForCausalLMEagle3"], "model_type": model_type}
    assert not parse_config(config, "it", VERIFIER).decoder.has_qk_norms


@pytest.mark.parametrize(
    ("vocab_size", "named", "stated", "expected"),
    [
        (261, {}, {}, 257),  # the first row that the tokenizer does not use
        (257, {}, {}, 0),  # its end token
        (261, {"mask_token": "!"}, {}, 1),
        (261, {"mask_token": "!"}, {"mask_token_id": 9}, 9),
    ],
)
def test_specforges_peagle_masks_with_the_token_that_it_was_trained_with(
    tmp_path, vocab_size, named, stated, expected
):
    model = save_tiny_model(tmp_path / "model", "llama", vocab_size=vocab_size, num_hidden_layers=8)
    tokens = json.loads((model / "tokenizer_config.json").read_text())
    (model / "tokenizer_config.json").write_text(json.dumps(tokens | named))
    config = LAYERS | {"architectures": ["PEagleDraftModel"], "vocab_size": vocab_size, **stated}
    (tmp_path / "config.json").write_text(json.dumps(config))
    read = read_config(str(tmp_path), source_of(model))
    assert (read.algorithm, read.mask_token, read.num_drafts) == ("peagle", expected, 8)


def test_heads_may_have_their_early_names(tmp_path, tiny_drafter, tiny_model):
    stored = load_file(tiny_drafter / "model.safetensors")
    heads = [name for name in stored if name.startswith(("markov_head", "confidence_head"))]
    renamed = {f"logit_head.{name}": stored[name] for name in heads}
    early = edited(tiny_drafter, tmp_path, tensors=renamed, without=heads)
    read = read_checkpoint(early, source_of(tiny_model)).tensors
    assert [read[name].equal(stored[name]) for name in heads] == [True] * 4


def test_a_zlab_drafter_is_anchor_first_only_with_a_head():
    def is_anchor_first(rank):
        heads = {"markov_rank": rank, "enable_confidence_head": False}
        return parse_config(ZLAB | heads, "it", VERIFIER).sample_from_anchor

    assert (is_anchor_first(8), is_anchor_first(0)) == (True, False)


def test_absent_keys_mean_what_vllm_takes_them_to(tmp_path, tiny_drafter, tiny_model, caplog):
    old_dspark = edited(tiny_drafter, tmp_path / "a", without=["sample_from_anchor"])
    assert read_checkpoint(old_dspark, source_of(tiny_model)).config.num_drafts == 3
    eagle = save_random_drafter(tmp_path / "eagle", tiny_model, "eagle3")
    old_eagle = edited(eagle, tmp_path / "b", without=["norm_before_residual"])
    assert read_checkpoint(old_eagle, source_of(tiny_model)).config.norm_before_residual
    assert "norm_before_residual" in caplog.text


@pytest.mark.parametrize(
    ("changes", "non_causal", "is_causal"),
    [
        ({}, True, None),
        ({"layer_types": ["sliding_attention"]}, False, None),
        ({"layer_types": ["sliding_attention"], "is_causal": False}, True, False),
    ],
)
def test_an_export_tells_vllm_which_layers_are_causal(changes, non_causal, is_causal):
    config = ZLAB | {"sliding_window": 8, "use_sliding_window": True, **changes}
    described = describe(parse_config(config, "it", VERIFIER), "bfloat16")
    assert described["sliding_window_non_causal"] is non_causal
    assert described["transformer_layer_config"].get("is_causal") is is_causal


def test_an_eagle_may_be_narrower_than_its_model(tmp_path, tiny_model):
    narrow = save_random_drafter(tmp_path / "narrow", tiny_model, "eagle3")
    wide_model = str(save_tiny_model(tmp_path / "model", "llama", hidden_size=72))
    edit = {"changes": {"target_hidden_size": 72}, "tensors": {"fc.weight": torch.randn(60, 144)}}
    with pytest.raises(UserError, match="lacks the tensor embed_tokens"):
        read_checkpoint(edited(narrow, tmp_path / "a", **edit), source_of(wide_model))
    edit["tensors"]["embed_tokens.weight"] = torch.randn(261, 60)
    drafter = LocalDrafter(
        edited(narrow, tmp_path / "b", **edit), source_of(wide_model), make_backend()
    )
    (draft,) = drafter.draft(
        [DraftRequest(Context(0, 0, StateRows.of(torch.randn(2, 2, 72)), [1, 2]), 3, Sampling())]
    )
    assert len(draft.tokens) == 3


class MakesFolder:
    def __reduce__(self):
        return os.mkdir, ("made-by-a-pickle",)


@pytest.mark.parametrize(
    ("name", "content", "named"),
    [
        ("pytorch_model.bin", {"fc.weight": MakesFolder()}, "holds more than tensors"),
        ("pytorch_model.bin", [torch.ones(1)], "must map names to tensors"),
        ("pytorch_model.bin", {"module": {"fc.weight": torch.ones(1)}}, "must map names"),
        ("pytorch_model.bin", {"fc.weight": torch.ones(1)}, "fc.weight .* has the shape"),
        ("pytorch_model.bin", {"fc.weight": torch.ones(1).expand(60, 120)}, "must map names"),
        ("mask_embedding.pt", torch.ones(1), "needs mask"),
        ("weights.pt", {}, "lacks model.safetensors"),
    ],
)
def test_a_pickle_may_hold_only_the_drafters_tensors(
    tmp_path, tiny_drafter, tiny_model, monkeypatch, name, content, named
):
    monkeypatch.chdir(tmp_path)
    shutil.copy(tiny_drafter / "config.json", tmp_path)
    if isinstance(content, dict):
        content = load_file(tiny_drafter / "model.safetensors") | content
    torch.save(content, name)
    with pytest.raises(UserError, match=named):
        read_checkpoint(str(tmp_path), source_of(tiny_model))
    assert not (tmp_path / "made-by-a-pickle").exists()


def test_a_pickle_is_fetched_when_the_hub_has_no_safetensors(tmp_path, tiny_drafter):
    shutil.copytree(tiny_drafter, repo := tmp_path / "repo")
    torch.save(tensors := load_file(repo / "model.safetensors"), repo / "pytorch_model.bin")
    (repo / "model.safetensors").unlink()
    with serving_hub(repo, "team/drafter", revision="main") as (url, _):
        env = os.environ | {"HF_ENDPOINT": url, "HF_HUB_CACHE": str(tmp_path / "cache")}
        env["HF_HOME"] = str(tmp_path)
        done = run_cli("export", "team/drafter", "--out", tmp_path / "out", env=env)
    assert done.returncode == 0, done.stderr
    torch.testing.assert_close(load_file(tmp_path / "out" / "model.safetensors"), tensors)


def test_a_hub_drafter_is_fetched_without_its_code_and_then_needs_no_hub(tmp_path, tiny_drafter):
    edited(tiny_drafter, tmp_path / "repo", {"auto_map": {"AutoConfig": "config.Mine"}})
    (tmp_path / "repo" / "config.py").write_text("raise SystemExit('ran')")
    (tmp_path / "repo" / "pytorch_model.bin").write_text("the same weights again")
    with serving_hub(tmp_path / "repo", "team/drafter", revision="v2") as (url, fetched):
        env = os.environ | {
            "HF_ENDPOINT": url,
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HOME": str(tmp_path),
        }
        online = run_cli("export", "team/drafter@v2", "--out", tmp_path / "a", env=env)
        assert online.returncode == 0, online.stderr
        assert {path.rpartition("/")[2] for path in fetched if "/resolve/" in path} == {
            "config.json",
            "model.safetensors",
        }
        fetched.clear()
        assert (
            run_cli("export", "team/drafter@v2", "--out", tmp_path / "b", env=env).returncode == 0
        )
        assert not fetched


def test_exporting_the_bundled_drafter_loses_nothing_and_overwrites_nothing(tmp_path, smollm):
    result = run_cli("export", "bundled", "--out", tmp_path)
    assert json.loads(shlex.split(result.stdout.splitlines()[1])[-1]) == {
        "model": str(tmp_path),
        "method": "eagle3",
        "num_speculative_tokens": 7,
    }
    exported, bundled, model = (
        load_file(folder / "model.safetensors") for folder in (tmp_path, BUNDLED_FOLDER, smollm)
    )
    bundled["embed_tokens.weight"] = model["model.embed_tokens.weight"]  # as Speculators saves it
    torch.testing.assert_close(exported, bundled, atol=0, rtol=0)
    assert (tmp_path / "config.json").read_text() == (BUNDLED_FOLDER / "config.json").read_text()
    assert "already holds a model" in run_cli("export", "bundled", "--out", tmp_path).stderr
