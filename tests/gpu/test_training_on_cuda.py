"""Training on a GPU, against a CPU. `make test-gpu` runs it."""

import pytest
import torch

from paradraft.drafter.design import Shape, design_config
from paradraft.training.data.batches import Batches
from paradraft.training.data.shard import Answer
from paradraft.training.design import build_network
from paradraft.training.head_start import give_head_start
from paradraft.training.loop import Loop
from paradraft.training.ranks import Ranks
from paradraft.training.saved_run import Progress
from support.drafters import ALGORITHMS
from support.models import TINY, VOCAB_SIZE, save_tiny_model, source_of


def first_losses(model, algorithm, device):
    torch.manual_seed(0)
    config = design_config(Shape(algorithm=algorithm), model.dimensions)
    answers = [Answer(0, 9, torch.randint(VOCAB_SIZE, [60]))]
    states = torch.randn(59, len(config.tap_layers) + 1, TINY["hidden_size"]).bfloat16()
    network = build_network(config, model, answers, lambda _: states, device)
    batches = Batches(answers, lambda _: states, network.config, device).__getitem__
    give_head_start(network, batches)
    loop, progress = Loop(network, batches, Ranks(device), is_new=True), Progress()
    return [loop.step(progress, 0)[0] for _ in range(12)]


@pytest.mark.gpu
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_gpu_learns_as_a_cpu_does(tmp_path, algorithm):
    model = source_of(save_tiny_model(tmp_path, "qwen3"))
    on_cpu, on_gpu = (first_losses(model, algorithm, torch.device(d)) for d in ("cpu", "cuda:0"))
    assert on_gpu[0] == pytest.approx(on_cpu[0], rel=0.05)
    assert on_gpu[-1] < 0.9 * on_gpu[0]
