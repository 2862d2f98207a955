"""The commands on a GGUF of the default model, and with --quantization."""

import json
import re

import pytest

from paradraft import LLM, SamplingParams
from paradraft.core.errors import UserError
from paradraft.drafter.checkpoint import read_checkpoint
from paradraft.models import open_model
from paradraft.runtime.default_drafter import default_drafter
from support.gguf_files import WIDE, save_gguf
from support.learning import (
    FLAGS,
    UNSEEN,
    accepted_on_unseen,
    save_learnable_model,
    send_traffic,
    wait_for,
)
from support.models import save_changed, save_tiny_model
from support.processes import ADMIN_KEY, ask, run_cli, run_here, serving, wait_until

QUESTION = "What is the capital of France?"
CHAT = "/v1/chat/completions"


@pytest.fixture(scope="module")
def server(smollm_gguf):
    flags = "--num-speculative-tokens", 4, "--draft-timeout-ms", 5000, "--admin-key", ADMIN_KEY
    with serving(smollm_gguf, *flags) as running:
        yield running


def test_a_gguf_is_served_with_the_drafter_of_its_16_bit_model(server, smollm_gguf):
    reply = server.both_ways(CHAT, messages=ask(QUESTION), max_tokens=100)
    assert "Paris" in reply["choices"][0]["message"]["content"]
    assert reply["choices"][0]["finish_reason"] == "stop"
    assert server.accepted("model")
    size = smollm_gguf.stat().st_size
    assert server.metric("paradraft:weight_bytes") == pytest.approx(size, rel=0.02)


def test_a_grammar_holds_with_a_gguf_s_tokenizer(server):
    schema = {"type": "object", "properties": {"city": {"enum": ["Paris"]}}, "required": ["city"]}
    form = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
    reply = server.both_ways(CHAT, messages=ask(QUESTION), response_format=form)
    assert json.loads(reply["choices"][0]["message"]["content"])["city"] == "Paris"


def test_no_load_changes_a_gguf_s_text(server, tmp_path):
    (prompts := tmp_path / "prompts.txt").write_text(f"{QUESTION}\nCount to 20.\nName a fruit.")
    checked = run_cli("check", "--url", server.url, "--prompts", prompts, "--max-tokens", 24)
    assert checked.returncode == 0, checked.stdout + checked.stderr


def test_a_swap_keeps_a_gguf_s_text(server):
    for source, counted in [("lookup", "lookup"), ("bundled", "model")]:
        assert server.admin("drafter", source=source).is_success
        before = server.accepted(counted)
        server.both_ways(CHAT, messages=ask(f"Write a Python class for a {source} table."))
        assert server.accepted(counted) > before


def test_learning_makes_a_drafter_for_a_gguf(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "head_dim": 16}
    model = save_gguf(tmp_path / "a.gguf", save_learnable_model(tmp_path / "model", **sizes))
    with serving(model, "--drafter", "none", "--learn", tmp_path / "learned", *FLAGS) as server:
        texts = send_traffic(server, UNSEEN, learn=False)
        send_traffic(server, range(100))
        wait_for(server, version=1)
        wait_until(lambda: accepted_on_unseen(server) > 20)
        assert send_traffic(server, UNSEEN, learn=False) == texts


def test_only_a_copy_of_the_drafter_s_model_gets_no_warning(smollm, smollm_gguf, tmp_path, caplog):
    read_checkpoint("bundled", open_model(str(smollm_gguf)))
    assert not caplog.messages

    def tune(tensors):
        tensors["model.layers.7.input_layernorm.weight"][3] *= 1.01

    other = save_gguf(tmp_path / "tuned", save_changed(tmp_path / "a", smollm, tune), "BF16")
    assert default_drafter(str(other)) == "lookup"
    read_checkpoint("bundled", open_model(str(other)))
    assert "weights are not those of" in caplog.text


def test_a_drafter_trained_on_a_gguf_fits_the_16_bit_model(tmp_path, caplog):
    folder = save_tiny_model(tmp_path / "model", "llama", **WIDE)
    (prompts := tmp_path / "prompts.txt").write_text("\n".join(map(str, range(40))))
    model, budget = (
        save_gguf(tmp_path / "a.gguf", folder, "Q4_0"),
        ["--max-tokens", 12, "--steps", 2],
    )
    run_here("train", model, "--prompts", prompts, "--out", tmp_path / "drafter", *budget)
    caplog.clear()
    assert read_checkpoint(str(tmp_path / "drafter"), open_model(str(folder))).config.num_drafts
    assert "weights are not those of" not in caplog.text


def test_the_python_api_rounds_a_model_on_request(smollm):
    def answer(**settings):
        with LLM(num_speculative_tokens=4, **settings) as llm:
            greedy = SamplingParams(temperature=0, max_tokens=20, logprobs=0)
            return llm.chat(ask(QUESTION), greedy)[0].outputs[0]

    whole, rounded = answer(), answer(quantization="q8_0")
    assert "Paris" in rounded.text
    assert rounded.logprobs != whole.logprobs
    assert rounded.speculation.num_accepted_draft_tokens


def test_a_dry_run_counts_the_packed_weights(smollm_gguf, capsys):
    def planned(*arguments):
        run_here("serve", *arguments, "--dry-run")
        return float(re.search(r"The model's weights +([\d.]+)", capsys.readouterr().out)[1])

    assert planned("--quantization", "q4_0") <= planned(smollm_gguf) < planned()


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--engine", "vllm"], "is a GGUF, which only --engine native runs"),
        (["--device", "cuda"], "run only on --device cpu"),
        (["--quantization", "q4_0"], "would round weights again"),
        (["--quantization", "q4_0", "--engine", "vllm"], "--quantization needs --engine native"),
    ],
)
def test_what_cannot_run_a_gguf_says_so(smollm_gguf, flags, named):
    with pytest.raises(UserError, match=named):
        run_here("serve", smollm_gguf, *flags, "--dry-run")
