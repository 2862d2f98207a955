"""The other families and LoRA, through the commands."""

import re

import pytest

from paradraft import LLM, SamplingParams
from support.families import save_family
from support.learning import save_learnable_model
from support.models import load_reference, save_adapter
from support.processes import run_here, serving

NOISY = {"temperature": 2, "seed": 1, "ignore_eos": True}  # which a random head often foresees


def train(folder, capsys, model, out, *flags):
    """The accepted length on held-out prompts."""
    (prompts := folder / "prompts.txt").write_text(
        "\n".join(f"Count to {n**3}" for n in range(120))
    )
    budget = "--max-tokens", 24, "--steps", 25, "--no-timing"
    run_here("train", model, "--prompts", prompts, "--out", folder / out, *budget, *flags)
    return float(re.search(r"held-out prompts: ([\d.]+)", capsys.readouterr().out)[1])


def test_serve_finds_the_mtp_head_of_an_adapted_model_and_runs_it_in_a_worker(family, tmp_path):
    model, prompt = family("qwen3.5"), "A prompt that is longer than two blocks. " * 2
    adapter = save_adapter(tmp_path, model)
    fixed = "--num-speculative-tokens", 3, "--draft-timeout-ms", 5000
    with serving(model, "--lora", adapter, *fixed) as server:
        assert "(drafter: mtp)" in server.process.banner
        reply = server.both_ways("/v1/completions", prompt=prompt, max_tokens=100, **NOISY)
        assert server.worker("drafter")
        assert server.accepted("model") > 3
    assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 64
    texts = []
    for lora in (adapter, None):
        with LLM(str(model), lora=lora, drafter="none") as llm:
            texts.append(
                llm.generate(prompt, SamplingParams(max_tokens=100, **NOISY))[0].outputs[0].text
            )
    assert texts[0] == reply["choices"][0]["text"] != texts[1]


@pytest.mark.parametrize(("name", "algorithm"), [("gemma3", "eagle3"), ("qwen3.5-moe", "dspark")])
def test_a_drafter_learns_another_family(tmp_path, capsys, name, algorithm):
    model = load_reference(save_family(tmp_path / "model", name, initializer_range=0.02))
    model.model.norm.weight += 40  # or its choices would be nearly even
    model.save_pretrained(tmp_path / "model")
    assert train(tmp_path, capsys, tmp_path / "model", "drafter", "--algorithm", algorithm) > 1.1


def test_a_drafter_is_adapted_to_a_lora(tmp_path, capsys, caplog):
    model = save_learnable_model(tmp_path / "model")
    flags = "--lora", save_adapter(tmp_path / "lora", model), "--init", tmp_path / "base"
    train(tmp_path, capsys, model, "base")
    assert train(tmp_path, capsys, model, "adapted", *flags) > 1.2
    assert "whose weights are not those of" in caplog.text
    caplog.clear()
    with LLM(str(model), lora=tmp_path / "lora", drafter=tmp_path / "adapted"):
        assert "whose weights are not those of" not in caplog.text
