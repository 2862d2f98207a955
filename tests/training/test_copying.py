"""A new drafter soon copies text that repeats."""

from itertools import product
from statistics import fmean

import pytest
import torch

from paradraft.drafter.design import Shape, design_config
from paradraft.models.weights import ModelWeights
from paradraft.training import copying
from paradraft.training.data.batches import Batches, Example, pack
from paradraft.training.data.shard import Answer
from paradraft.training.design import build_network
from paradraft.training.head_start import give_head_start
from paradraft.training.loop import Loop
from paradraft.training.ranks import Ranks
from paradraft.training.saved_run import Progress
from support.drafters import random_network
from support.models import TINY, source_of

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("algorithm", "step", "source_by_layer"),
    [
        ("eagle3", 0, [2]),
        ("eagle3", 1, [3]),
        ("peagle", 0, [2, 3]),
        ("peagle", 1, [None, 4]),
        ("dflash", 0, [None, 3]),
        ("dspark", 0, [3, 3]),
        ("dspark", 1, [None, 4]),
    ],
)
def test_heads_that_can_search_are_sent_to_the_row_that_holds_the_next_token(
    tiny_model, algorithm, step, source_by_layer
):
    network = random_network(tiny_model, algorithm)
    tokens = torch.tensor([1, 4, 7, 10, 13, 16, 7, 19, 7, 10, 13, 22])
    example = Example(tokens, torch.zeros(11, 3, TINY["hidden_size"]), [6, 8])
    chains = network.read_context(pack([example] * 2, network.config, CPU))
    for rows in product(range(6), repeat=len(source_by_layer)):
        for memory, row in zip(chains.memories, rows, strict=True):
            weights = torch.full([network.config.decoder.num_heads, 2, 1, 11], 1e-3)
            weights[..., 6:], weights[..., row] = 0, 1
            memory.latest_weights = [weights] * 2
        is_wrong = any(a not in (None, b) for a, b in zip(source_by_layer, rows, strict=True))
        is_misdirected = copying.misdirection(chains, step, network.config) > 0
        assert is_misdirected.tolist() == [False, is_wrong] * 2  # "7 19" is new


@pytest.mark.parametrize(
    ("algorithm", "least"), [("eagle3", 0.5), ("peagle", 0.45), ("dspark", 0.14)]
)
def test_a_new_drafter_learns_to_copy_within_its_guided_steps(tiny_model, algorithm, least):
    """Unguided, they reach 0.38, 0.25 and 0.05. DFlash needs both layers, and many more steps."""
    torch.manual_seed(0)
    model = source_of(tiny_model)
    config, weights = (
        design_config(Shape(algorithm=algorithm), model.dimensions),
        ModelWeights(model),
    )
    texts = [torch.randperm(40)[: 8 + key % 9].repeat(2) for key in range(600)]
    answers = [Answer(key, len(text) // 2, text) for key, text in enumerate(texts)]

    def states(answer):
        """They know the token and the one before. Only the teacher's knows the next."""
        rows = weights.embedding()[answer.tokens].float()
        taps = [rows.roll(tap % 2, 0)[:-1] for tap in range(len(config.tap_layers))]
        return torch.stack([*taps, weights.output_head()[answer.tokens[1:]].float()], dim=1)

    network = build_network(config, model, answers, states, CPU)
    batches = Batches(answers, states, network.config, CPU).__getitem__
    give_head_start(network, batches)
    loop, progress = Loop(network, batches, Ranks(CPU), rate_share=6, is_new=True), Progress()
    accuracies = [loop.step(progress, 0)[1] for _ in range(20)]
    assert fmean(accuracies[-4:]) > least
