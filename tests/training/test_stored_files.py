"""What release 0.1.0 stored is opened whole, and put to use."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from paradraft.learning.folder import Folder
from paradraft.learning.records import read_record
from paradraft.training.online.curriculum import Curriculum
from paradraft.training.saved_run import FILE_NAME, SavedRun
from support.learning import assert_states_are_the_models, learning_of, send_traffic
from support.processes import run_cli, run_here, serving

TRAIN = "train model --prompts prompts.txt --max-tokens 24 --data-dir answers --threads 1"
DRAFTING = ["--no-lookup", "--num-speculative-tokens=4", "--draft-timeout-ms=5000"]


@pytest.fixture(autouse=True)
def _in_a_copy(tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).parents[1] / "data/release-0.1.0", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def test_its_drafter_is_accepted_and_its_sweeps_are_compared_with_a_new_one():
    sweep = "--prompts prompts.txt --max-tokens 16 --concurrency 1 2 --repeats 1"
    with serving("model", "--drafter=drafter", *DRAFTING) as server:
        flags = [*sweep.split(), "--results=sweeps.jsonl", "--plot=both.svg"]
        result = run_cli("bench", "--url", server.url, "--name=today", *flags)
        assert result.returncode == 0, result.stderr
        assert server.accepted() > server.metric("vllm:generation_tokens_total") / 2
    assert all(f">{name}<" in Path("both.svg").read_text() for name in ("released", "today"))
    assert len(Path("sweeps.jsonl").read_text().splitlines()) == 2


def test_its_killed_run_resumes_on_its_answers():
    (shard,) = Path("answers").glob("answers-*")
    answers = load_file(shard)["tokens"].tolist()
    result = run_cli(*TRAIN.split(), "--out=killed-run", "--init=drafter", "--steps=10")
    assert "Resuming after step 1." in result.stderr, result.stderr
    assert "Answering" not in result.stderr
    assert float(result.stdout.partition("held-out prompts: ")[2].split()[0]) > 3
    assert load_file(shard)["tokens"].tolist() == answers


def test_its_killed_dspark_keeps_its_shape_and_its_function():
    shutil.copytree("killed-dspark", "further")
    run_here(*TRAIN.split(), "--out=killed-dspark", "--steps=40")
    finished = load_file("finished-dspark.safetensors")
    torch.testing.assert_close(load_file("killed-dspark/model.safetensors"), finished)
    config = json.loads(Path("killed-dspark/config.json").read_text())
    assert config["transformer_layer_config"]["rope_parameters"]["rope_theta"] == 10_000
    run_here(*TRAIN.split(), "--out=further", "--steps=42")
    further = load_file("further/model.safetensors")
    assert not further["fc.weight"].equal(finished["fc.weight"])
    torch.testing.assert_close(further, finished, atol=0.02, rtol=0.02)


def test_its_killed_run_from_its_bundled_drafter_keeps_that_drafters_shape(smollm):
    layer = {"q": [576, 1152], "k": [192, 1152], "v": [192, 1152], "o": [576, 576]}
    layer = {f"self_attn.{name}_proj": shape for name, shape in layer.items()}
    layer |= {
        "mlp.gate_proj": [1024, 576],
        "mlp.up_proj": [1024, 576],
        "mlp.down_proj": [576, 1024],
    }
    layer |= {"self_attn.q_norm": [64], "self_attn.k_norm": [64], "hidden_norm": [576]}
    layer |= {"input_layernorm": [576], "post_attention_layernorm": [576]}
    shapes = {"fc": [576, 4 * 576], "norm": [576]} | {f"layers.0.{n}": s for n, s in layer.items()}
    state = {}
    for name, shape in shapes.items():
        state[f"{name}.weight"] = 0.02 * torch.randn(shape)
        for part in ["momentum"] if shape[1:] else ["step", "exp_avg", "exp_avg_sq"]:
            state[f"{name}.weight:{part}"] = torch.ones([] if part == "step" else shape)
    run = {"identity": {"--init": "bundled"}, "progress": {"steps": 1, "batches": 2, "seconds": 1}}
    for out in map(Path, ("once", "twice")):
        out.mkdir()
        save_file(state, out / FILE_NAME, {"format_version": "1", "run": json.dumps(run)})
    SavedRun(Path("twice"), {}).save(state)  # as if it were killed again after the upgrade
    assert SavedRun(Path("twice"), {}).began_from_first_bundled

    flags = "--prompts prompts.txt --max-prompts 4 --max-tokens 6 --init bundled --steps 1"
    run_here("train", str(smollm), *flags.split(), "--out=once", "--no-timing")
    saved = load_file("once/model.safetensors")
    assert saved["layers.0.mlp.up_proj.weight"].equal(
        state["layers.0.mlp.up_proj.weight"].bfloat16()
    )
    assert (len(saved["d2t"]), saved["d2t"].sum()) == (4096, 21_574_699)


def test_its_learning_folder_serves_its_version_and_keeps_its_records():
    folder = Folder.prepare("learned")
    for entry in (stored := folder.store.entries("traffic")):
        assert_states_are_the_models(
            read_record(folder.store.path_of(entry)), entry.layers, "model"
        )
    assert len(stored) == 2
    assert Curriculum(folder.store, [1, 2, 3, 4], 0).read_answers()

    with serving("model", "--learn=learned", "--learn-max-age=1e9", *DRAFTING[1:]) as server:
        assert learning_of(server)["learned_from"] == {"requests": 99, "tokens": 5940}
        send_traffic(server, range(20), learn=False)
        assert server.accepted() > 0
    assert folder.store.entries("traffic") == stored
    assert json.loads(Path("learned/ledger.json").read_text())["serving"] == 1
