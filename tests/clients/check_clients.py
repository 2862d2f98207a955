"""Clients that we did not write, on local data. `make test-clients` installs and runs them."""

import json
import os
import subprocess
from pathlib import Path

import pytest

HERE = Path(__file__).parent
BIN = HERE.parents[1] / ".venv" / "clients" / "bin"
FACTS = [
    ("What is the capital of France?", ["Rome", "Paris", "a river"], 1),
    ("Which animal barks?", ["the dog", "the cat", "the fish"], 0),
    ("What is 2 + 2?", ["3", "22", "4"], 2),
    ("What colour is grass?", ["green", "blue", "café au lait"], 0),
    ("Which is larger, a whale or an ant?", ["an ant", "a whale"], 1),
    ("What do bees make?", ["milk", "steel", "honey"], 2),
]
TASKS = {
    "choose": {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": "right",
    },
    "write": {
        "output_type": "generate_until",
        "doc_to_target": "{{choices[right]}}",
        "generation_kwargs": {"until": ["Question:"], "max_gen_toks": 24, "do_sample": False},
    },
    "read": {"output_type": "loglikelihood_rolling", "doc_to_target": "{{question}} {{choices}}"},
}


@pytest.fixture
def server(drafting_server):
    before = drafting_server.metric("paradraft:accepted_tokens_total")
    yield drafting_server
    assert drafting_server.metric("paradraft:accepted_tokens_total") > before


@pytest.fixture
def run(tmp_path):
    def run(program, *arguments):
        offline = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": str(tmp_path / "cache")}
        command, env = [BIN / program, *map(str, arguments)], os.environ | offline
        done = subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
        return done.stdout

    return run


def test_langchain_gets_structured_output_and_calls_tools(server, run):
    results = json.loads(run("python", HERE / "langchain_app.py", f"{server.url}/v1", server.model))
    assert results["json_schema"]["city"] == results["function_calling"]["city"] == "Paris"
    assert results["calls"] == [{"city": "Paris"}] * 2
    assert results["answer"]


def test_guidellm_measures_without_an_error(server, run, smollm, tmp_path):
    run(
        "guidellm",
        "run",
        f"--backend=kind=openai_http,target={server.url}",
        f"--tokenizer=kind=huggingface_auto,model={smollm}",
        "--data=kind=synthetic_text,prompt_tokens=48,output_tokens=32",
        "--profile=kind=concurrent,streams=2",
        "--constraint=kind=max_requests,count=8",
        "--output=kind=json,path=report.json",
    )
    (benchmark,) = json.loads((tmp_path / "report.json").read_text())["benchmarks"]
    requests = benchmark["requests"]
    assert (len(requests["successful"]), requests["errored"]) == (8, [])
    assert {request["output_tokens"] for request in requests["successful"]} == {32}


def test_lm_eval_scores_as_it_does_with_transformers(server, run, smollm, tmp_path):
    rows = [dict(zip(("question", "choices", "right"), fact, strict=True)) for fact in FACTS]
    (tmp_path / "facts.jsonl").write_text("\n".join(map(json.dumps, rows)))
    data = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": "facts.jsonl"}}}
    common = {**data, "test_split": "test", "doc_to_text": "Question: {{question}}\nAnswer:"}
    for name, task in TASKS.items():
        (tmp_path / f"{name}.yaml").write_text(json.dumps({"task": name, **common, **task}))

    def evaluate(kind, settings):
        flags = [f"--model={kind}", f"--model_args={settings}", f"--output_path={kind}"]
        flags += [
            f"--tasks={','.join(TASKS)}",
            "--include_path=.",
            "--batch_size=4",
            "--device=cpu",
        ]
        run("lm_eval", *flags, "--log_samples")
        (summary,) = (tmp_path / kind).glob("*/results_*.json")
        scores = {
            (task, metric): value
            for task, own in json.loads(summary.read_text())["results"].items()
            for metric, value in own.items()
            if isinstance(value, float)
        }
        answers = {}
        for name in TASKS:
            (samples,) = (tmp_path / kind).glob(f"*/samples_{name}_*.jsonl")
            lines = samples.read_text().splitlines()
            answers[name] = [one for line in lines for one in json.loads(line)["filtered_resps"]]
        return scores, answers

    scores, answers = evaluate("hf", f"pretrained={smollm},dtype=float32")
    address = f"model={server.model},base_url={server.url}/v1/completions"
    our_scores, ours = evaluate(
        "local-completions", f"{address},tokenizer_backend=huggingface,tokenizer={smollm}"
    )
    assert len(scores) >= 6
    assert our_scores == pytest.approx(scores, rel=1e-4)
    assert ours["write"] == answers["write"]
    for (logprob, is_greedy), expected in zip(ours["choose"], answers["choose"], strict=True):
        assert (float(logprob), is_greedy) == (
            pytest.approx(float(expected[0]), abs=1e-3),
            expected[1],
        )
