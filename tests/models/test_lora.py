"""Adapters that PEFT made, against PEFT's own unmerged model."""

import json
import random
import shutil

import peft
import pytest
import torch

from paradraft.core.errors import UserError
from paradraft.core.settings.services import ServeSettings
from paradraft.models import open_model
from support.families import save_family
from support.gguf_files import WIDE, save_gguf
from support.models import (
    load_reference,
    make_engine,
    prefill,
    random_tokens,
    save_adapter,
    save_tiny_model,
)

TOKENS = random_tokens(random.Random(0), 60)


def logits_of(model, adapter=None, **settings):
    return prefill(make_engine(model, lora=adapter and str(adapter), **settings).model, TOKENS)[0]


def expected_logits(model, adapter):
    adapted = peft.PeftModel.from_pretrained(load_reference(model), adapter)
    return adapted.requires_grad_(False)(torch.tensor([TOKENS])).logits[0]


@pytest.mark.filterwarnings("ignore::UserWarning")  # PEFT's, about tied tables
@pytest.mark.parametrize(
    ("name", "options"),
    [
        (
            "mistral",
            {
                "use_rslora": True,
                "rank_pattern": {"v_proj": 2},
                "alpha_pattern": {"1.mlp.up_proj": 3},
            },
        ),
        ("mistral", {"target_modules": ["q_proj"], "modules_to_save": ["lm_head", "norm"]}),
        ("phi3", {"use_dora": True}),  # whose projections are fused
        ("gemma3", {"target_modules": ["embed_tokens", "o_proj"], "modules_to_save": ["q_norm"]}),
        ("gemma4-e", {"target_modules": ["lm_head", "per_layer_projection"]}),
        ("gemma4-e", {"target_modules": ["embed_tokens_per_layer"]}),
        ("qwen3.5", {}),
        ("qwen3-moe", {}),  # which adapts the experts and the router too
        ("mixtral", {"use_rslora": True}),
        ("qwen3.5-moe", {"target_modules": [], "target_parameters": ["mlp.experts.down_proj"]}),
    ],
)
def test_a_merged_adapter_gives_pefts_logits(tmp_path, name, options):
    model = save_family(tmp_path / "model", name, dtype=torch.float32)
    expected = expected_logits(model, adapter := save_adapter(tmp_path / "lora", model, **options))
    torch.testing.assert_close(logits_of(model, adapter), expected, atol=1e-3, rtol=0)
    assert logits_of(model).dist(expected) > 0.1 * expected.norm()


def test_an_adapter_merges_into_rounded_weights_too(tmp_path):
    wide, exact = save_tiny_model(tmp_path / "wide", "llama", **WIDE), tmp_path / "exact"
    path, adapter = (
        save_gguf(tmp_path / "a.gguf", wide, "Q4_K", reference=exact),
        save_adapter(tmp_path / "lora", wide),
    )
    for model, reference, rounding in [
        (wide, wide, None),
        (wide, wide, "q8_0"),
        (path, exact, None),
    ]:
        expected = expected_logits(reference, adapter)
        assert (
            logits_of(model, adapter, quantization=rounding).dist(expected) < 0.05 * expected.norm()
        )
        assert logits_of(model, quantization=rounding).dist(expected) > 0.2 * expected.norm()


@pytest.fixture(scope="module")
def adapter(tmp_path_factory, tiny_model):
    return save_adapter(tmp_path_factory.mktemp("adapter"), tiny_model)


def with_config(adapter, folder, **changes):
    path = shutil.copytree(adapter, folder / "changed") / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return str(path.parent)


def test_each_adapter_makes_another_model(tiny_model, adapter, tmp_path):
    adapters = None, str(adapter), with_config(adapter, tmp_path, lora_alpha=5)
    models = [open_model(str(tiny_model), one) for one in adapters]
    assert len({one.fingerprint for one in models}) == 3
    assert len({one.norms_fingerprint for one in models}) == 3  # by which a GGUF is known


@pytest.mark.parametrize(
    "changes",
    [
        {"peft_type": "IA3"},
        {"init_lora_weights": "pissa"},
        {"alora_invocation_tokens": [1]},
        {"layer_replication": [[0, 2], [1, 3]]},
        {"next_years_setting": 2},
    ],
)
def test_what_cannot_be_merged_is_refused_by_name(tiny_model, adapter, tmp_path, changes):
    with pytest.raises(UserError, match=min(changes)):
        open_model(str(tiny_model), with_config(adapter, tmp_path, **changes))


def test_a_wrong_folder_model_or_engine_is_refused(tiny_model, adapter, family):
    with pytest.raises(UserError, match=r"lacks adapter_config\.json"):
        open_model(str(tiny_model), str(tiny_model))
    with pytest.raises(UserError, match="but the model needs"):
        open_model(str(family("phi4-mini")), str(adapter))
    with pytest.raises(UserError, match="which the model lacks"):
        open_model(str(family("mixtral")), str(adapter))
    with pytest.raises(UserError, match="--lora needs --engine native"):
        ServeSettings.read({"engine": "vllm", "lora": adapter})
