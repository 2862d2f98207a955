"""`paradraft train`, on a model that is simple enough to learn in seconds."""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from paradraft.bench.trial import Trial
from paradraft.cli.trials import Tried
from paradraft.core.errors import UserError
from paradraft.training.data.answer_store import AnswerStore, Manifest
from paradraft.training.pipeline import Report
from paradraft.training.saved_run import SavedRun
from support.drafters import ALGORITHMS
from support.learning import save_learnable_model
from support.models import load_reference
from support.processes import PARADRAFT, run_cli, run_here, wait_until

STEPS = 60


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("training")
    save_learnable_model(folder / "model")
    (folder / "prompts.txt").write_text("\n".join(f"Count to {n**3}" for n in range(400)))
    return folder


@pytest.fixture(scope="module")
def command(folder):
    def arguments(out, *more, data=folder / "data"):
        shared = ["--prompts", folder / "prompts.txt", "--max-tokens", 40, "--threads", 1]
        shared += ["--device", "cpu"]  # where runs repeat bit for bit
        shared += [] if "--timing" in more else ["--no-timing"]
        return [
            *map(str, ["train", folder / "model", *shared, "--out", out, "--data-dir", data, *more])
        ]

    return arguments


@pytest.fixture(scope="module")
def trained(folder, command):
    """What each run printed. They run at once, and share one store."""
    runs = {
        algorithm: subprocess.Popen(
            [*PARADRAFT, *command(folder / algorithm, "--algorithm", algorithm, "--steps", STEPS)],
            stdout=subprocess.PIPE,
            text=True,
        )
        for algorithm in ALGORITHMS
    }
    printed = {algorithm: run.communicate()[0] for algorithm, run in runs.items()}
    assert [run.returncode for run in runs.values()] == [0] * 4
    return printed


def train(arguments):
    run_here(*arguments)


def accepted_length(printed):
    return float(re.search(r"held-out prompts: ([\d.]+)", printed)[1])


def assert_same_weights(first, second, tolerance=0.0):
    weights = [load_file(folder / "model.safetensors") for folder in (first, second)]
    torch.testing.assert_close(*weights, atol=tolerance, rtol=tolerance)


def open_store(folder, taps):
    manifest = json.loads((folder / "manifest.json").read_text())
    return AnswerStore(folder, Manifest(*map(manifest.get, Manifest._fields)), taps, None)


def reference_states(folder, answer):
    reference = load_reference(folder / "model").model
    reference.norm = torch.nn.Identity()  # the final state is stored without it
    states = reference(answer.tokens[None, :-1], output_hidden_states=True).hidden_states
    return torch.stack([states[layer][0] for layer in (1, 2, 3, 4)], dim=1)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_trained_drafter_is_accepted_on_new_prompts(folder, trained, algorithm):
    assert accepted_length(trained[algorithm]) > 1.5
    arguments = trained[algorithm].partition("Serve it with: paradraft serve")[2].split()
    assert arguments == [str(folder / "model"), "--drafter", str(folder / algorithm)]
    assert sorted(path.name for path in (folder / algorithm).iterdir()) == [
        "config.json",
        "model.safetensors",
    ]


@pytest.mark.slow
def test_bench_serves_and_compares_all_four(folder, trained, tmp_path):
    prompts = tmp_path / "new $1.txt"
    prompts.write_text("Count to 7\nCount to 15\nCount to 99")
    result = run_cli(
        *("bench", "--model", "model", "--drafter", *ALGORITHMS, "--prompts", prompts),
        *("--no-lookup", "--num-speculative-tokens", 3, "--max-tokens", 40, "--threads", 1),
        *("--json", "--plot", tmp_path / "plot.svg"),
        cwd=folder,
    )
    assert result.returncode == 0, result.stderr
    table, rounds = map(json.loads, result.stdout.splitlines())
    plain, *speculative = table["results"]
    assert [row["name"] for row in speculative] == ALGORITHMS
    assert plain["accepted_length"] is None
    for row in speculative:
        assert (row["num_equal_texts"], len(row["acceptance_by_position"])) == (3, 3)
        assert row["accepted_length"] > 1.3
        assert [*rounds["round_ms_by_number_of_drafts"][row["name"]]] == [*"123468"]
    drawn = (tmp_path / "plot.svg").read_text()
    assert all(f">{label}<" in drawn for label in [*ALGORITHMS, "new $1", f"{row['speed_up']:.2f}"])


def test_a_run_begins_with_its_cost_and_does_not_recommend_a_useless_drafter(command, tmp_path):
    flags = "--timing", "--steps", 1, "--max-prompts", 21, "--draft-vocab-size", 2
    result = run_cli(*command(tmp_path / "out", *flags, data=tmp_path / "data"))
    assert re.search(r"Answering 20 prompts takes up to \S+ GiB and about \S+ min", result.stderr)
    timed = re.findall(r"^\| (\S+) +\| [\d.]+ +\| [\d.]+x", result.stdout, re.M)
    assert timed == ["none", "lookup", str(tmp_path / "out")]
    # Which of the two it says depends on the timing.
    assert ("not worth serving" in result.stdout) != ("Serve it with" in result.stdout)


@pytest.mark.parametrize(
    ("speed_up", "num_prompts", "first_draft", "advice"),
    [
        (1.3, 20, 0.1, "It learned from 20 prompts"),
        (1.3, 5000, 0.1, "--minutes 120"),
        (0.9, 5000, 0.9, "smaller --num-layers"),
        (1.4, 20, 0.1, None),
    ],
)
def test_a_drafter_must_beat_lookup_and_its_start(
    command, tmp_path, monkeypatch, capsys, speed_up, num_prompts, first_draft, advice
):
    def time_them(sources, *_):
        speed_ups = {"lookup": 1.1, "older": 1.3, str(tmp_path): speed_up}
        return [Tried(name, Trial(3, 10 * speed_ups[name], 10), 2**30) for name in sources]

    report = Report([first_draft], None, [], num_prompts, 512)
    monkeypatch.setattr("paradraft.training.pipeline.train", lambda _: report)
    monkeypatch.setattr("paradraft.cli.trials.try_drafters", time_them)
    train(command(tmp_path, "--timing", "--init", "older"))
    printed = capsys.readouterr().out
    assert ("Serve it with" in printed) == (advice is None)
    assert not advice or (advice in printed and "the speed of --drafter older" in printed)


def test_only_dspark_is_calibrated(folder, trained):
    for algorithm in ALGORITHMS:
        config = json.loads((folder / algorithm / "config.json").read_text())
        fits = config.get("paradraft_confidence_calibration", {})
        assert fits.pop("head_share", None) == (0.25 if algorithm == "dspark" else None)
        assert [*map(len, fits.values())] == ([4, 4] if algorithm == "dspark" else [])


def test_recorded_states_are_those_of_transformers(folder, trained):
    store = open_store(folder / "data", (1, 2, 3, 4))
    answer = next(iter(store.answers.values()))
    expected = reference_states(folder, answer)
    torch.testing.assert_close(store.read_states(answer).float(), expected, atol=1e-4, rtol=0.01)


def test_recomputed_states_train_the_same_drafter(
    folder, command, trained, tmp_path, caplog, capsys
):
    data = shutil.copytree(folder / "data", tmp_path / "data")
    dflash = ["--algorithm", "dflash", "--steps"]
    train(command(tmp_path / "a", *dflash, 1, "--max-disk", 0, data=data))
    train(command(tmp_path / "b", *dflash, STEPS, "--max-disk", "1MB", data=data))
    assert "Answering" not in capsys.readouterr().err
    assert re.search("states of 3.. answers exceed --max-disk", caplog.messages[-1])
    shards = map(load_file, data.glob("answers-*"))
    assert 0.9e6 < sum(shard["states"].nbytes for shard in shards if "states" in shard) <= 1e6
    assert_same_weights(tmp_path / "b", folder / "dflash")


def test_quantised_answers_have_nearly_the_models_states(folder, command, tmp_path, capsys):
    flags = ["--algorithm", "eagle3", "--steps", STEPS, "--quantize-answers"]
    train(command(tmp_path / "out", *flags, data=tmp_path / "data"))
    assert accepted_length(capsys.readouterr().out) > 1.5
    store = open_store(tmp_path / "data", (1, 2, 3, 4))
    answer = next(iter(store.answers.values()))
    expected = reference_states(folder, answer)
    error = (store.read_states(answer) - expected).norm() / expected.norm()
    rounding_alone = (expected.bfloat16() - expected).norm() / expected.norm()
    assert 1.5 * rounding_alone < error < 0.02


def test_only_the_c_kernels_quantise_answers(command, tmp_path):
    with pytest.raises(UserError, match="--quantize-answers needs the C kernels"):
        train(command(tmp_path, "--quantize-answers", "--kernels", "torch"))


def test_a_killed_run_resumes_to_the_same_drafter(folder, command, trained, tmp_path):
    def saved_steps():
        with safe_open(tmp_path / "training-state.safetensors", "pt") as file:
            return json.loads(file.metadata()["run"])["progress"]["steps"]

    arguments = command(tmp_path, "--steps", STEPS)
    with subprocess.Popen([*PARADRAFT, *arguments, "--algorithm=dspark"]) as run:
        wait_until((tmp_path / "training-state.safetensors").exists, seconds=120)
        run.send_signal(signal.SIGSTOP)
        with pytest.raises(UserError, match="Another run is writing"):
            train(arguments)
        run.kill()
    num_steps = saved_steps()
    assert 0 < num_steps < STEPS
    with pytest.raises(
        UserError, match="unfinished run that differs from this one in its algorithm"
    ):
        train([*arguments, "--algorithm", "peagle"])
    resumed = run_cli(*arguments)  # as after an upgrade that changed the default algorithm
    assert f"Resuming after step {num_steps}." in resumed.stderr
    assert_same_weights(tmp_path, folder / "dspark")
    with pytest.raises(UserError, match="already holds a model"):
        train(arguments)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_init_goes_on_from_a_drafter(folder, command, trained, tmp_path, capsys, algorithm):
    train(command(tmp_path, "--init", folder / algorithm, "--steps", 2))
    expected = accepted_length(trained[algorithm])
    assert accepted_length(capsys.readouterr().out) == pytest.approx(expected, rel=0.1)
    with pytest.raises(AssertionError):
        assert_same_weights(tmp_path, folder / algorithm)


def test_a_resumed_run_refuses_another_vocabulary_at_init(
    folder, command, trained, tmp_path, monkeypatch
):
    start = shutil.copytree(folder / "eagle3", tmp_path / "start")
    arguments = command(tmp_path / "out", "--init", start, "--steps", 2)
    with monkeypatch.context() as patch:
        patch.setattr("paradraft.training.pipeline._save_and_evaluate", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            train(arguments)
    tensors = load_file(start / "model.safetensors")
    reversed_ids = {
        "d2t": 260 - 2 * torch.arange(261),
        "lm_head.weight": tensors["lm_head.weight"].flip(0),
    }
    save_file(tensors | reversed_ids, start / "model.safetensors")
    with pytest.raises(UserError, match="differs from this one in its drafter at --init"):
        train(arguments)


def test_the_hint_for_reusing_answers_works_as_printed(folder, trained, tmp_path, capsys):
    hint = shlex.split(re.search("Reuse its answers with: (.*)", trained["dflash"])[1])
    prompts = ["--prompts", str(folder / "prompts.txt"), "--no-timing"]
    train(["train", str(folder / "model"), *prompts, f"--out={tmp_path}", "--steps=1", *hint])
    assert "Answering" not in capsys.readouterr().err


@pytest.mark.parametrize("changed", [{"fc": torch.ones(3)}, {"other": torch.ones(2)}])
def test_the_state_of_another_network_is_refused_and_kept(tmp_path, changed):
    SavedRun(tmp_path, {}).save({"fc": torch.arange(2.0)})
    with pytest.raises(UserError, match="the drafter at --init has changed"):
        SavedRun(tmp_path, {}).restore(changed)
    SavedRun(tmp_path, {}).restore(tensors := {"fc": torch.zeros(2)})
    assert tensors["fc"].tolist() == [0, 1]


def test_a_fine_tune_cannot_take_its_base_models_answers(folder, command, trained, tmp_path):
    tuned = shutil.copytree(folder / "model", tmp_path / "tuned")
    weights = load_file(folder / "model" / "model.safetensors")
    weights["model.layers.3.self_attn.v_proj.weight"] *= 2
    save_file(weights, tuned / "model.safetensors")
    with pytest.raises(UserError, match="layers_fingerprint"):
        train(["train", str(tuned), *command(tmp_path / "out", "--steps", 1)[2:]])


def test_the_shape_follows_its_flags(command, trained, tmp_path):
    shape = ["--num-speculative-tokens", 6, "--num-layers", 3, "--draft-vocab-size", 50]
    train(command(tmp_path, "--algorithm", "dflash", *shape, "--minutes", 0.001))
    config = json.loads((tmp_path / "config.json").read_text())
    assert (config["block_size"], config["draft_vocab_size"]) == (7, 50)
    assert config["transformer_layer_config"]["num_hidden_layers"] == 3


def test_mistakes_are_refused_before_any_work(folder, command, trained, tmp_path):
    (tmp_path / "bad.csv").write_text("id,prompt\n1,Hello\n2,\n")
    for flags, named in [
        (["--prompts", tmp_path / "bad.csv"], "bad.csv, line 3"),
        (["--init", folder / "dflash", "--algorithm", "eagle3"], "whose algorithm is dflash"),
        (["--init", folder / "dflash", "--num-layers", 3], "--num-layers 3 cannot go with --init"),
        (["--draft-vocab-size", 300], "exceeds the model's 261"),
        (["--quantize-answers", "--engine", "vllm"], "--quantize-answers needs --engine native"),
    ]:
        with pytest.raises(UserError, match=named):
            train(command(tmp_path / "out", *flags, data=tmp_path / "data"))
    assert [path.name for path in tmp_path.iterdir()] == ["bad.csv"]


@pytest.mark.parametrize(("flags", "device"), [([], "cuda"), (["--kernels", "portable"], "cpu")])
def test_it_takes_a_gpu_when_there_is_one(monkeypatch, flags, device):
    jobs = []
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("paradraft.training.pipeline.train", jobs.append)
    train(["train", "--prompts", "p.txt", "--out", "out", *flags])
    assert jobs[0].device == device


def test_two_ranks_share_the_work_and_train_what_one_does(command, trained, tmp_path):
    # torchrun listens on every interface, so it gets a network of its own.
    isolated = shlex.split("""unshare --map-root-user --net sh -c 'ip link set lo up && "$@"' -""")
    if not shutil.which("unshare") or subprocess.run([*isolated, "true"], check=False).returncode:
        pytest.skip("needs `unshare` and `ip`, to keep torchrun off the network")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1"]
    flags = ["--algorithm", "eagle3", "--steps", 12]
    arguments = command(tmp_path / "two", *flags, data=tmp_path / "data")
    result = subprocess.run(
        [*isolated, *torchrun, "--nproc-per-node=2", "-m", "paradraft", *arguments],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.stdout.count("Serve it with") == 1, result.stderr
    shards = (tmp_path / "data").glob("answers-*")
    assert [len(load_file(path)["keys"]) for path in shards] == [190, 190]
    train(command(tmp_path / "one", *flags))
    assert_same_weights(tmp_path / "two", tmp_path / "one", tolerance=1e-4)
