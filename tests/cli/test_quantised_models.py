"""The commands on a GGUF of the default model, and with --quantization."""

import json
import re
import subprocess
from contextlib import ExitStack

import pytest

from paradraft import LLM, SamplingParams
from paradraft.core.errors import UserError
from paradraft.drafter.checkpoint import read_checkpoint
from paradraft.drafter.export import export
from paradraft.models import open_model
from paradraft.runtime.default_drafter import default_drafter
from support.drafters import save_random_drafter
from support.gguf_files import WIDE, round_gguf, save_gguf
from support.learning import (
    FLAGS,
    UNSEEN,
    accepted_on_unseen,
    save_learnable_model,
    send_traffic,
    wait_for,
)
from support.models import VOCAB_SIZE, save_adapter, save_changed, save_tiny_model
from support.processes import (
    ADMIN_KEY,
    CHAT,
    TEXT,
    Server,
    ask,
    parse,
    run_cli,
    run_here,
    running,
    serving,
    wait_until,
)

QUESTION = "What is the capital of France?"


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
    schema["additionalProperties"] = False
    form = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
    reply = server.both_ways(CHAT, messages=ask(QUESTION), response_format=form)
    assert json.loads(reply["choices"][0]["message"]["content"])["city"] == "Paris"


def test_no_load_changes_a_gguf_s_text(server, tmp_path):
    (prompts := tmp_path / "prompts.txt").write_text(f"{QUESTION}\nCount to 20.\nName a fruit.")
    checked = run_cli("check", "--url", server.url, "--prompts", prompts, "--max-tokens", 24)
    assert checked.returncode == 0, checked.stdout + checked.stderr


def test_bench_measures_a_gguf(server, tmp_path, capsys):
    (prompts := tmp_path / "prompts.txt").write_text("Count to 20.")
    run_here("bench", "--url", server.url, "--prompts", prompts, "--max-tokens", 24, "--json")
    plain, speculative = json.loads(capsys.readouterr().out)["results"]
    assert (speculative["num_equal_texts"], speculative["accepted_length"] > 1.2) == (1, True)
    assert plain["floor_ms"] > 0


def test_a_batch_on_a_gguf_gets_the_server_s_reply(server, smollm_gguf, tmp_path):
    body = {"messages": ask(QUESTION), "temperature": 0, "max_tokens": 12}
    row = {"custom_id": "a", "method": "POST", "url": CHAT, "body": body}
    (given := tmp_path / "in.jsonl").write_text(json.dumps(row))
    run_here("run-batch", smollm_gguf, "-i", given, "-o", tmp_path / "out.jsonl")
    reply = json.loads((tmp_path / "out.jsonl").read_text())["response"]["body"]
    assert reply["choices"] == server.post(CHAT, **body)["choices"]


def test_a_swap_keeps_a_gguf_s_text(server):
    for source, counted in [("lookup", "lookup"), ("bundled", "model")]:
        assert server.admin("drafter", source=source).is_success
        before = server.accepted(counted)
        server.both_ways(CHAT, messages=ask(f"Write a Python class for a {source} table."))
        assert server.accepted(counted) > before


@pytest.mark.slow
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
    assert default_drafter(parse("serve", other)).source == "lookup"
    read_checkpoint("bundled", open_model(str(other)))
    assert "weights are not those of" in caplog.text


@pytest.mark.parametrize("is_file", [True, False])
def test_a_drafter_trained_on_a_rounded_copy_fits_the_16_bit_model(tmp_path, caplog, is_file):
    folder = save_tiny_model(tmp_path / "model", "llama", **WIDE)
    (prompts := tmp_path / "prompts.txt").write_text("\n".join(map(str, range(40))))
    model = [folder, "--quantization", "q4_0"]
    if is_file:
        model = [save_gguf(tmp_path / "a.gguf", folder, "Q4_0")]
    budget = "--max-tokens", 12, "--steps", 2
    run_here(
        "train", *model, "--prompts", prompts, "--out", tmp_path / "drafter", *budget, "--no-timing"
    )
    caplog.clear()
    assert read_checkpoint(str(tmp_path / "drafter"), open_model(str(folder))).config.num_drafts
    assert "weights are not those of" not in caplog.text


def test_a_drafter_s_gguf_may_be_quantised(tmp_path):
    folder = save_tiny_model(tmp_path / "model", "qwen3", **WIDE)
    drafter = save_random_drafter(tmp_path / "drafter", folder, "dspark", range(VOCAB_SIZE), None)
    model = str(save_gguf(tmp_path / "model.gguf", folder, "BF16"))
    export(str(drafter), model, tmp_path / "whole", "llama.cpp")
    files = tmp_path / "whole" / "drafter.gguf", tmp_path / "rounded.gguf"
    assert round_gguf(*files, "Q8_0") > 10
    whole, rounded = (read_checkpoint(str(file), open_model(model)).tensors for file in files)
    assert whole.keys() == rounded.keys()
    errors = [whole[name].float().dist(rounded[name]) / whole[name].norm() for name in whole]
    assert 0 < max(errors) < 0.02


def test_the_python_api_rounds_a_model_on_request(smollm):
    def answer(**settings):
        with LLM(num_speculative_tokens=4, **settings) as llm:
            greedy = SamplingParams(temperature=0, max_tokens=20, logprobs=0)
            return llm.chat(ask(QUESTION), greedy)[0].outputs[0]

    whole, rounded = answer(), answer(quantization="q8_0")
    assert "Paris" in rounded.text
    assert rounded.logprobs != whole.logprobs
    assert rounded.speculation.num_accepted_draft_tokens


@pytest.mark.parametrize("flag", ["--quantization", "--lora", "--kv-cache-dtype"])
def test_replicas_with_other_weights_never_share_an_answer(tiny_model, tmp_path, flag):
    values = {"--quantization": "q8_0", "--kv-cache-dtype": "float16"}
    value = values.get(flag) or save_adapter(tmp_path, tiny_model)
    with ExitStack() as stack:
        verifiers = [
            stack.enter_context(running("verifier", tiny_model, "--port=0", *flags))
            for flags in ([], [flag, value])
        ]
        addresses = ",".join(verifier.address for verifier in verifiers)
        flags = "--port=0", "--verifier-address", addresses, "--failover-seconds=2"
        flags += "--admin-key", ADMIN_KEY
        started = running("gateway", tiny_model, *flags, stderr=subprocess.PIPE)
        gateway = Server(stack.enter_context(started))

        def list_ready():
            return [worker.pid for worker in gateway.ready_workers("verifier")]

        assert any(f"its {flag} is not" in line for line in gateway.process.stderr)
        (first,) = list_ready()
        body = {"prompt": "a", "max_tokens": 500, "n": 64, "ignore_eos": True, "stream": True}
        with gateway.http.stream("POST", TEXT, json=body) as response:
            next(lines := response.iter_lines())
            next(verifier for verifier in verifiers if verifier.pid == first).kill()
            assert any("The verifier is unavailable" in line for line in lines)
        wait_until(lambda: list_ready() == [one.pid for one in verifiers if one.pid != first])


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
    ],
)
def test_what_cannot_run_a_gguf_says_so(smollm_gguf, flags, named):
    with pytest.raises(UserError, match=named):
        run_here("serve", smollm_gguf, *flags, "--dry-run")


def test_vllm_refuses_rounded_models_before_looking_for_them():
    with pytest.raises(UserError, match="is a GGUF, which only"):
        run_here("serve", "./nowhere:Q4_K_M", "--engine", "vllm")
    with pytest.raises(UserError, match="--quantization needs --engine native"):
        run_here("serve", "--quantization", "q4_0", "--engine", "vllm", "--dry-run")
