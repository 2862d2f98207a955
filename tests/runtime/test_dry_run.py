"""`serve --dry-run` and the A100 configurations, from the published models' shapes alone."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

from paradraft.cluster.layout import Layout
from paradraft.core.deployment import DrafterChoice
from paradraft.core.errors import UserError
from paradraft.core.gpus import list_gpus, share_for_vllm
from paradraft.core.settings.engine import ALGORITHMS, Hardware
from paradraft.drafter.design import Shape, design_config
from paradraft.kernels.cpu.packing import Arena
from paradraft.kernels.reference.backend import TorchBackend
from paradraft.models import open_model
from paradraft.models.sizes import ModelSize
from paradraft.runtime.dry_run import A100_BYTES
from paradraft.runtime.engine import fit_to_device, reserve_for_drafter
from paradraft.runtime.memory_plan import (
    count_weight_bytes,
    expect_drafter,
    room_for_drafter,
    size_network,
)
from paradraft.verifier.vllm.loading import choose_share
from support.gguf_files import BLOCK_TYPES, WIDE, save_gguf
from support.models import make_engine, save_tiny_model, source_of
from support.processes import parse, run_here

DEPLOY = Path(__file__).parents[2] / "deploy" / "a100"
GIB = 2**30


def shape(vocab, hidden, inner, layers, heads, kv_heads, head_dim, **more):
    names = ["vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"]
    names += ["num_attention_heads", "num_key_value_heads", "head_dim"]
    sizes = dict(zip(names, (vocab, hidden, inner, layers, heads, kv_heads, head_dim), strict=True))
    return {
        "model_type": "qwen3",
        "max_position_embeddings": 40_960,
        "dtype": "bfloat16",
        **sizes,
        **more,
    }


def drafter(algorithm, layers, taps, **more):
    tap_key = f"{'eagle_' if 'eagle' in algorithm else ''}aux_hidden_state_layer_ids"
    return {
        "speculators_model_type": algorithm,
        "speculators_config": {"verifier": {"name_or_path": None}},
        "transformer_layer_config": layers,
        **{"draft_vocab_size": 32_000, "mask_token_id": 4, "block_size": 8, tap_key: taps, **more},
    }


EXPERTS = {"model_type": "qwen3_moe", "num_experts": 128, "moe_intermediate_size": 768}
GEMMA = {
    **{"model_type": "gemma4_text", "sliding_window": 1024, "hidden_size_per_layer_input": 0},
    **{"global_head_dim": 512, "num_global_key_value_heads": 4, "attention_k_eq_v": True},
    "layer_types": (5 * ["sliding_attention"] + ["full_attention"]) * 10,
}
WINDOWED = {
    "layer_types": 5 * ["sliding_attention"],
    "sliding_window": 2048,
    "use_sliding_window": True,
}
MODELS = {
    "Qwen/Qwen3-8B": shape(151_936, 4096, 12_288, 36, 32, 8, 128),
    "Qwen/Qwen3-30B-A3B": shape(151_936, 2048, 6144, 48, 32, 4, 128, **EXPERTS),
    "google/gemma-4-31B-it": shape(262_144, 5376, 21_504, 60, 32, 16, 256, **GEMMA),
}
DRAFTERS = {
    "RedHatAI/Qwen3-8B-speculator.peagle": drafter(
        "peagle", shape(151_936, 4096, 12_288, 4, 32, 8, 128), [2, 18, 33]
    ),
    "RedHatAI/Qwen3-30B-A3B-speculator.dflash": drafter(
        "dflash", shape(151_936, 2048, 6144, 5, 32, 4, 128), [1, 12, 23, 34, 45]
    ),
    "RedHatAI/gemma-4-31B-it-speculator.dspark": drafter(
        "dspark",
        shape(262_144, 5376, 21_504, 5, 32, 16, 256, **WINDOWED),
        [1, 17, 29, 47, 58],
        markov_rank=256,
    ),
}


@pytest.fixture(autouse=True)
def _configs_under_their_hub_ids(tmp_path, monkeypatch):
    for name, config in (MODELS | DRAFTERS).items():
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "config.json").write_text(json.dumps(config))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


def install(monkeypatch, name, script):
    Path(name).write_text(f"#!/bin/sh\n{script}\n")
    Path(name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path.cwd()}:{os.environ['PATH']}")


def dry_run(command):
    run_here("serve", "--dry-run", *command.split())


@pytest.mark.parametrize("name", MODELS)
def test_the_weights_are_as_many_as_transformers_makes(name, tmp_path):
    config = transformers.AutoConfig.for_model(**MODELS[name])
    with torch.device("meta"):
        expected = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    config.save_pretrained(tmp_path / "respelled")
    for folder in (tmp_path / name, tmp_path / "respelled"):
        assert ModelSize(source_of(folder)).num_weights == pytest.approx(expected, rel=1e-3)


def test_sliding_layers_hold_only_their_window():
    size = ModelSize(source_of("google/gemma-4-31B-it"))
    assert size.kv_bytes(5000, num_gpus=2) == 2 * 2 * (50 * 8 * 256 * 1024 + 10 * 2 * 512 * 5000)


@pytest.mark.parametrize("script", ["qwen3-8b.sh", "qwen3-30b-a3b.sh", "gemma-4-31b.sh"])
def test_each_configuration_fits_as_its_readme_says(script):
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    printed = subprocess.check_output([DEPLOY / script, "plan"], env=env, text=True)
    assert printed.endswith("It fits.\n")
    last_gpu = printed.split("\ncuda:")[-1]
    sizes = dict(re.findall(r"  The (\S.*?) +([\d.]+)\n", last_gpu))
    row = [
        sizes[f"{whose}'s {what}"]
        for whose in ("model", "drafter")
        for what in ("weights", "KV cache")
    ]
    assert re.search(rf"`{script}` .* \| {' . '.join(row)} \|", (DEPLOY / "README.md").read_text())


def test_the_benchmark_runs_six_servers_with_commands_that_parse(monkeypatch):
    for name in ("paradraft", "vllm", "old-vllm"):
        install(monkeypatch, name, f'printf "%s\\t" {name} "$@" "END" >> calls')
    install(monkeypatch, "curl", 'sleep 0.1; [ "$2" = --fail ]')
    monkeypatch.setenv("VLLM_033", "old-vllm")
    subprocess.run([DEPLOY / "qwen3-8b.sh", "bench", "gsm8k.jsonl"], check=True)
    calls = [call.split("\t") for call in Path("calls").read_text().split("\tEND\t")[:-1]]
    servers, benches = calls[::2], [parse(*call[1:]) for call in calls[1::2]]
    assert [call[0] for call in servers] == [*3 * ["paradraft"], "vllm", "vllm", "old-vllm"]
    assert len({bench.name[0] for bench in benches}) == 6
    assert len({(bench.plot, bench.results) for bench in benches}) == 1
    drafters = [parse(*call[1:]).drafter for call in servers[:3]]
    stock = [json.loads(call[-1])["model"] for call in servers[4:]]
    assert drafters == ["none", *stock], shlex.join(drafters)


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("Qwen/Qwen3-30B-A3B --engine vllm --gpu-memory 40GiB", "Raise --tensor-parallel-size"),
        ("Qwen/Qwen3-8B --engine vllm --tensor-parallel-size 3", "cannot share the model's 32"),
        ("Qwen/Qwen3-8B --device cuda --gpu-memory 16GiB", "cuda:0 lacks"),
        ("Qwen/Qwen3-8B --replicas 200", "cpu lacks"),
        ("Qwen/Qwen3-30B-A3B --device cuda --gpu-memory 48GiB", "cuda:0 lacks"),
        (
            "Qwen/Qwen3-8B --engine vllm --gpu-memory-utilization 0.95 "
            "--drafter RedHatAI/Qwen3-8B-speculator.peagle",
            "cuda:0 lacks",
        ),
    ],
)
def test_what_will_not_fit_is_refused(command, cause):
    with pytest.raises(UserError, match=cause):
        dry_run(command)


def test_a_cache_of_8_bits_holds_twice_as_much(capsys):
    for dtype in ("auto", "fp8"):
        dry_run(f"Qwen/Qwen3-8B --engine vllm --kv-cache-dtype {dtype}")
    wide, narrow = map(float, re.findall(r"holds ([\d.]+) sequences", capsys.readouterr().out))
    assert narrow == pytest.approx(2 * wide, rel=0.02)


def test_states_that_would_go_through_the_host_are_named(capsys):
    command = f"Qwen/Qwen3-8B --engine vllm --transport nccl --drafter {next(iter(DRAFTERS))}"
    dry_run(command)
    assert "through the host" not in capsys.readouterr().out
    dry_run(f"{command} --drafter-device cpu")
    assert "through the host: only one of the workers is on a GPU" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "least", "most"),
    [
        ("", 180_000, 230_000),
        ("--admin-key=a", 140_000, 180_000),
        ("--learn=b", 80_000, 110_000),
        ("--gpu-memory=40GiB", 40_960, 60_000),
        ("--max-num-seqs=4 --max-model-len=8192", 32_768, 32_768),
        ("--kv-cache-memory-bytes=9GiB", 65_536, 65_536),
    ],
)
def test_a_gpus_cache_takes_what_is_spare_as_a_dry_run_shows(
    monkeypatch, capsys, flags, least, most
):
    dry_run(command := f"Qwen/Qwen3-8B --device cuda --drafter {next(iter(DRAFTERS))} {flags}")
    printed = capsys.readouterr().out
    num_tokens = int(re.search(r"cache holds ([\d,]+)", printed)[1].replace(",", ""))
    assert least <= num_tokens <= most

    args = parse("serve", "--dry-run", *command.split())
    verifier = Layout.for_this_machine(args).for_verifier(DrafterChoice(args.drafter, 0, "host:1"))
    held = sum(map(float, re.findall(r"The drafter's .* (\S+)", printed))) * 2**30
    model, total = open_model(verifier.model), args.gpu_memory or A100_BYTES
    backend = TorchBackend(torch.device("cuda:0"), torch.bfloat16)
    assert Layout.for_this_machine(args).starts_drafter_first
    for free in (total - held, total):  # the drafter may be restarting
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _, free=free: (free, total))
        num_blocks = (
            fit_to_device(verifier, model, backend).kv_cache_memory_bytes
            / backend.unit_bytes(model.spec).blocks
        )
        assert 32 * num_blocks == pytest.approx(num_tokens, rel=0.01)


def test_the_visible_gpus_are_found_and_vllm_leaves_what_others_hold(monkeypatch):
    install(monkeypatch, "nvidia-smi", r"printf '0, GPU-a, 81920, 81000\n1, GPU-b, 81920, 61440\n'")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-b,0")
    gpus = list_gpus()
    assert [gpu.free_bytes for gpu in gpus] == [60 * GIB, 81000 * 2**20]
    assert (share_for_vllm(gpus), share_for_vllm(gpus[1:])) == (0.72, 0.92)
    with pytest.raises(UserError, match="more than 2 GPUs"):
        dry_run("Qwen/Qwen3-8B --engine vllm --tensor-parallel-size 4")
    with pytest.raises(UserError, match="3 replicas need 3 GPUs, and there are 2"):
        dry_run("Qwen/Qwen3-8B --engine vllm --replicas 3")


def test_replicas_on_the_cpu_share_its_memory(tiny_model, capsys):
    dry_run(f"{tiny_model} --replicas 3 --kv-cache-memory-bytes 512MiB")
    printed = capsys.readouterr().out
    assert re.search(r"2 more replicas +2\.0", printed)
    assert "GPU" not in printed


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("is_tied", [False, True])
def test_the_weights_take_what_the_kernels_hold(tmp_path, monkeypatch, dtype, is_tied):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 32, "vocab_size": 4096}
    save_tiny_model(tmp_path / "model", "qwen3", dtype, tie_word_embeddings=is_tied, **sizes)
    held, keep = [4096 * 128 * dtype.itemsize], Arena._keep  # the embedding stays as it is
    monkeypatch.setattr(
        Arena, "_keep", lambda self, one: held.append(one.nbytes) or keep(self, one)
    )
    backend = make_engine(tmp_path / "model").model.backend
    assert count_weight_bytes(source_of(tmp_path / "model"), backend) == pytest.approx(
        sum(held), rel=0.03
    )
    (tmp_path / "model/model.safetensors").unlink()
    assert count_weight_bytes(source_of(tmp_path / "model"), backend) == pytest.approx(
        sum(held), rel=0.03
    )


@pytest.mark.parametrize("kind", BLOCK_TYPES)
def test_blocks_stay_about_as_small_as_in_their_file(tmp_path, monkeypatch, kind):
    folder = save_tiny_model(tmp_path / "model", "llama", **WIDE | {"vocab_size": 512})
    model = open_model(str(path := save_gguf(tmp_path / "model.gguf", folder, kind)))
    held, allocate = [model.tensors()["model.embed_tokens.weight"].data.nbytes], Arena.allocate
    monkeypatch.setattr(Arena, "allocate", lambda self, n: held.append(n) or allocate(self, n))
    backend = make_engine(path, num_blocks=1).model.backend
    total = sum(held) - backend.unit_bytes(model.served_spec(None)).blocks
    assert count_weight_bytes(model, backend) == pytest.approx(total, rel=0.06)
    assert total == pytest.approx(path.stat().st_size, rel=0.08)


@pytest.mark.parametrize(
    ("flags", "free_gib", "is_reserved"),
    [("", 67, False), ("--admin-key=a", 67, True), ("--learn=b --drafter=lookup", 80, True)],
)
def test_vllm_leaves_the_room_for_a_swap_that_a_dry_run_shows(
    monkeypatch, capsys, flags, free_gib, is_reserved
):
    install(monkeypatch, "nvidia-smi", f"echo '0, GPU-a, 81920, {free_gib * 1024}'")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    dry_run(command := f"Qwen/Qwen3-8B --engine vllm --drafter {next(iter(DRAFTERS))} {flags}")
    printed = capsys.readouterr().out
    assert ("Room to swap the drafter" in printed) == is_reserved

    args = parse("serve", *command.split())
    verifier = Layout.for_this_machine(args).for_verifier(DrafterChoice(args.drafter, 0, "host:1"))
    share = choose_share(verifier, reserve_for_drafter(verifier, open_model(verifier.model)))
    assert f"vLLM takes {share:.0%}" in printed


def test_the_room_for_learning_holds_a_drafter_of_any_algorithm(tiny_model):
    model, card = source_of(tiny_model), Hardware(device="cuda:0")
    expected = expect_drafter(model, "lookup", card, may_be_swapped=True)
    shapes = [design_config(Shape(algorithm=one), model.dimensions) for one in ALGORITHMS]
    sized = [size_network(one, model, card)._replace(may_be_swapped=True) for one in shapes]
    rooms = [room_for_drafter(one, is_running=True) for one in sized]
    assert room_for_drafter(expected, is_running=True) == max(rooms) > min(rooms)


MIG_LISTING = """GPU 0: NVIDIA A100-SXM4-80GB (UUID: GPU-a)
  MIG 3g.40gb     Device  0: (UUID: MIG-b)
  MIG 1g.10gb     Device  1: (UUID: MIG-c)"""
MIG_REPORT = "".join(
    f"<mig_device><fb_memory_usage><total>{size} MiB</total><free>{size - 1024} MiB</free>"
    "</fb_memory_usage></mig_device>"
    for size in (40 * 1024, 10 * 1024)
).join(["<nvidia_smi_log><gpu><mig_devices>", "</mig_devices></gpu></nvidia_smi_log>"])


@pytest.mark.parametrize(("visible", "gib"), [("MIG-c", 10), ("0", 40), ("MIG-b,MIG-c", 40)])
def test_a_mig_instance_is_a_gpu(monkeypatch, visible, gib):
    answers = (
        f"-L) echo '{MIG_LISTING}';; -q) echo '{MIG_REPORT}';; *) echo '0, GPU-a, [N/A], [N/A]'"
    )
    install(monkeypatch, "nvidia-smi", f"case $1 in {answers};; esac")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert list_gpus() == [(gib * GIB, (gib - 1) * GIB)]


@pytest.mark.parametrize(("flags", "is_warned"), [([], True), (["--drafter-device=cpu"], False)])
def test_a_drafter_that_finds_no_gpu_beside_vllm_says_so(caplog, flags, is_warned):
    args = parse("replica", "--engine=vllm", *flags)
    assert Layout.for_this_machine(args).for_drafter(DrafterChoice("bundled")).device == "cpu"
    assert ("No GPU was found" in caplog.text) == is_warned
