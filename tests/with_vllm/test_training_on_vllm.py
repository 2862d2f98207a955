"""`paradraft train --engine vllm`, for a model that the native engine cannot run."""

import re

import torch

from paradraft.training.data.shard import Shard
from support.models import ALIGNED, load_reference, save_tiny_model
from support.processes import run_here


def test_a_drafter_learns_from_vllms_answers_and_states(tmp_path, capsys):
    shape = ALIGNED["qwen3_moe"] | {"initializer_range": 0.02}
    model = load_reference(folder := save_tiny_model(tmp_path / "model", "qwen3_moe", **shape))
    model.model.norm.weight *= 40  # or its choices would be nearly even, and teach little
    model.save_pretrained(folder)
    (tmp_path / "prompts.txt").write_text("\n".join(f"Count to {n**3}" for n in range(24)))
    command = ["train", folder, "--engine=vllm", "--prompts", tmp_path / "prompts.txt"]
    command += ["--out", tmp_path / "out", "--algorithm=dflash", "--steps=60", "--max-tokens=16"]
    run_here(*command, "--no-timing")

    printed = capsys.readouterr().out
    assert float(re.search(r"held-out prompts: (\S+)", printed)[1]) > 1.5
    assert re.search(r"Serve it with: .* --engine=vllm", printed)
    (shard,) = (Shard(path, ()) for path in (tmp_path / "out.data").glob("answers-*"))
    assert len(shard.answers) == 23
    for key, _, tokens in shard.answers:
        *inner, normed = model(tokens[None, :-1], output_hidden_states=True).hidden_states
        first, last = shard.read_states(key, [1, 4]).float().unbind(1)
        torch.testing.assert_close(first, inner[1][0], rtol=0.01, atol=1e-4)
        torch.testing.assert_close(model.model.norm(last), normed[0], rtol=0.02, atol=0.05)
