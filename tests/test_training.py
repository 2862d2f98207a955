"""`paradraft train`, and the drafter that it made for the package."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file

from paradraft.cli.services import BUNDLED_FOLDER
from paradraft.drafter.local import LocalDrafter
from paradraft.errors import UserError
from paradraft.gateway.tokenizer import Tokenizer
from paradraft.model_files import DEFAULT_MODEL
from paradraft.training.answer_store import AnswerStore, Manifest
from paradraft.training.evaluation import acceptance_by_position
from paradraft.training.questions import plan_questions
from support.models import load_reference, make_engine, save_tiny_model
from support.processes import run_cli, serving


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("training")
    # Small weights make a model that is simple enough to learn in seconds.
    model = save_tiny_model(folder / "model", "llama", initializer_range=0.04)
    rows = [{"messages": [{"role": "user", "content": f"Count to {n**3}"}]} for n in range(200)]
    (folder / "prompts.jsonl").write_text("\n".join(map(json.dumps, rows)))
    arguments = [
        "train",
        model,
        "--prompts",
        folder / "prompts.jsonl",
        "--max-tokens",
        40,
        "--threads",
        1,
    ]
    result = run_cli(*arguments, "--algorithm", "dspark", "--out", folder / "out", "--steps", 120)
    assert result.returncode == 0, result.stderr
    return folder, arguments, result


def open_store(folder):
    return AnswerStore(folder, Manifest(**json.loads((folder / "manifest.json").read_text())))


def test_a_trained_drafter_is_accepted_on_new_prompts(trained):
    folder, _, result = trained
    assert float(re.search(r"held-out prompts: ([\d.]+)", result.stdout)[1]) > 1.5
    assert all(stage in result.stderr for stage in ("Answering", "Training", "Evaluating"))
    arguments = result.stdout.partition("Serve it with: paradraft serve")[2].split()
    with serving(*arguments, "--no-lookup") as server:
        assert server.answer("Count to 7") == server.answer("Count to 7", speculation=False)
        assert server.accepted() > 10
    assert arguments == [str(folder / "model"), "--drafter", str(folder / "out")]


def test_recorded_states_are_those_of_transformers(trained):
    folder = trained[0]
    answer = next(iter(open_store(folder / "out.data").answers.values()))
    reference = load_reference(folder / "model").model
    reference.norm = torch.nn.Identity()  # the final state is stored without it
    states = reference(answer.tokens[None, :-1], output_hidden_states=True).hidden_states
    expected = torch.stack([states[layer][0] for layer in (1, 2, 3, 4)], dim=1)
    torch.testing.assert_close(answer.states.float(), expected, atol=1e-4, rtol=0.01)


def test_a_second_run_reuses_the_answers_and_never_overwrites_a_drafter(trained):
    folder, arguments, _ = trained
    refused = run_cli(*arguments, "--out", folder / "out")
    assert (refused.returncode, "already holds a model" in refused.stderr) == (2, True)
    shards = sorted((folder / "out.data").iterdir())
    reusing = ["--out", folder / "again", "--data-dir", folder / "out.data", "--minutes", 0.001]
    assert run_cli(*arguments, *reusing).returncode == 0
    assert sorted((folder / "out.data").iterdir()) == shards


def test_answers_of_another_model_are_refused(trained):
    with pytest.raises(UserError, match="model_fingerprint"):
        AnswerStore(trained[0] / "out.data", Manifest("another", [1, 2, 3, 4], 40))


def test_held_out_prompts_are_never_trained_on_and_repeats_are_sampled():
    questions, held_out = plan_questions([(n,) for n in range(100)] * 2)
    assert len(held_out) == 5
    assert not {question.prompt for question in questions} & set(held_out)
    assert len({question.key for question in questions}) == 190
    greedy = [question.prompt for question in questions if question.sampling.temperature == 0]
    assert 0 < len(greedy) == len(set(greedy))


def test_the_bundled_drafter_is_small_and_standard():
    assert sum(path.stat().st_size for path in BUNDLED_FOLDER.iterdir()) <= 25e6
    names = {re.sub(r"\.\d+\.", ".N.", n) for n in load_file(BUNDLED_FOLDER / "model.safetensors")}
    layer = [f"self_attn.{part}_proj" for part in "qkvo"] + ["self_attn.q_norm", "self_attn.k_norm"]
    layer += ["mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"]
    layer += ["input_layernorm", "post_attention_layernorm"]
    modules = ["fc", "hidden_norm", "norm", "lm_head", "confidence_head.proj"]
    modules += ["markov_head.markov_w1", "markov_head.markov_w2", *(f"layers.N.{m}" for m in layer)]
    assert names == {"d2t", "t2d", "confidence_head.proj.bias", *(f"{m}.weight" for m in modules)}


@pytest.mark.parametrize("preamble", ["", "The weather was mild that week. " * 90], ids=len)
def test_the_bundled_drafter_is_accepted_at_every_position(smollm, preamble):
    questions = [
        "A baker sells 24 rolls a day for $2 each. How much does he earn in 5 days?",
        "Lena reads 15 pages an hour. How many hours does she need for 120 pages?",
    ]
    encode = Tokenizer(smollm).encode_chat
    prompts = [encode([{"role": "user", "content": preamble + text}]) for text in questions]
    engine = make_engine(smollm)
    drafter = LocalDrafter(str(BUNDLED_FOLDER), DEFAULT_MODEL, engine.model.backend)
    acceptance = acceptance_by_position(engine, drafter, prompts, max_tokens=80)
    assert 1 + sum(acceptance) > 2
    assert min(acceptance) > 0.05
