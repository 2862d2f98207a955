"""What each algorithm trains on, what it minimises, and the calibration of confidences."""

import random
from collections import Counter
from dataclasses import replace

import pytest
import torch
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from paradraft.drafter.design import Shape, design_config
from paradraft.training import design, objective
from paradraft.training.algorithms import dspark
from paradraft.training.algorithms.network import TrainableNetwork
from paradraft.training.calibration import fit_confidences
from paradraft.training.data.batches import Batches, Example, pack
from paradraft.training.data.questions import plan_questions
from paradraft.training.data.shard import Answer
from paradraft.training.evaluation import Round
from paradraft.training.head_start import attend_to_recent_context
from support.drafters import ALGORITHMS, random_network
from support.models import TINY, VOCAB_SIZE, source_of

CPU = torch.device("cpu")
TOKENS = torch.randint(VOCAB_SIZE // 3, [121], generator=torch.manual_seed(0)) * 3 + 1  # draftable
STATES = torch.randn(120, 3, TINY["hidden_size"], generator=torch.manual_seed(0))


def batch_of(network, *chains):
    return pack([Example(TOKENS, STATES, own) for own in chains], network.config, CPU)


def test_held_out_prompts_are_never_trained_on_and_repeats_are_sampled():
    questions, held_out = plan_questions([(n,) for n in range(100)] * 2, max_length=1)
    assert len(held_out) == 5
    assert not {question.prompt for question in questions} & set(held_out)
    assert len({question.key for question in questions}) == 190
    greedy = [question.prompt for question in questions if question.sampling.temperature == 0]
    assert 0 < len(greedy) == len(set(greedy))


def test_drop_token_sampling_thins_out_geometrically_down_to_a_floor(tiny_model):
    network = random_network(tiny_model, "peagle")
    network.config = replace(network.config, num_drafts=7)
    chains = network.choose_chains(range(10, 110), random.Random(0))
    lengths = Counter(chains.values())
    reaching = [sum(lengths[n] for n in range(depth, 8)) for depth in range(1, 8)]
    assert reaching == [100, 70, 49, 34, 24, 20, 20]
    assert chains != network.choose_chains(range(10, 110), random.Random(1))


@pytest.mark.parametrize(("algorithm", "most"), [("eagle3", 128), ("dflash", 64), ("dspark", 64)])
def test_a_long_answer_gets_no_more_anchors_than_a_short_one(tiny_model, algorithm, most):
    choose = random_network(tiny_model, algorithm).choose_chains
    assert [len(choose(range(n), random.Random(0))) for n in (9, 200, 9999)] == [9, most, most]


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@torch.no_grad()
def test_a_chain_is_the_same_whatever_is_packed_with_it_or_dropped_from_it(tiny_model, algorithm):
    network = random_network(tiny_model, algorithm)
    chains = [{100: 4, 3: 2, 101: 1}, {118: 4}, {50: 1}]
    alone = [
        network(batch_of(network, {anchor: 4}))[:length]
        for own in chains
        for anchor, length in own.items()
    ]
    assert [len(outputs) for outputs in alone] == [4, 2, 1, 2, 1]  # 118 is near the end
    torch.testing.assert_close(
        network(batch_of(network, *chains)), torch.cat(alone), atol=1e-3, rtol=0
    )


class NarrowProducts(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.shapes = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if "mm" in function.__name__ and args[0].dtype == torch.bfloat16:
            self.shapes.add((args[-2].shape, args[-1].shape))
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_like_batches_give_a_cpu_no_new_bf16_product_to_compile(tiny_model, algorithm):
    network, seen = random_network(tiny_model, algorithm), []
    for chains in ({40: 4, 50: 4}, {35: 4, 41: 4, 47: 4}):
        batch = batch_of(network, chains)
        with NarrowProducts() as products:
            with torch.autocast("cpu", torch.bfloat16):
                logits = network.logits(network(batch), batch)
            logits.sum().backward()
        seen.append(products.shapes)
        exact = network.logits(network(batch), batch)
        assert (logits - exact).norm() < 0.1 * exact.norm()
    assert seen[0] == seen[1] != set()


def test_training_time_test_sends_gradients_through_the_fed_back_state(tiny_model):
    network = random_network(tiny_model, "eagle3", window=1)  # so attention is no other way back
    batch = batch_of(network, {50: 4})
    network(batch._replace(features=batch.features.requires_grad_()))[3].sum().backward()
    assert batch.positions[batch.features.grad.any(1)].tolist() == [49]


@pytest.mark.parametrize("progress", [0, 1])
def test_dsparks_loss_has_its_three_parts(tiny_model, progress):
    network = random_network(tiny_model, "dspark")
    batch, (gain, epsilon, head, _) = batch_of(network, {50: 1}), network.frozen.teacher
    outputs = network(batch)
    teacher_logits = head @ functional.rms_norm(STATES[50, -1], gain.shape, gain, epsilon)
    target, draft = (
        (logits / objective.TEMPERATURE).softmax(0)
        for logits in (teacher_logits, network.logits(outputs, batch)[0])
    )
    distance = (target - draft).abs().sum()
    confidence = network.confidence_logits(outputs, batch)[0].sigmoid()
    weight = [dspark.FIRST_DISTANCE_WEIGHT, dspark.LAST_DISTANCE_WEIGHT][progress]
    expected = (1 - weight) * -(target * draft.log()).sum() + weight * distance
    expected += dspark.CONFIDENCE_WEIGHT * functional.binary_cross_entropy(
        confidence, 1 - distance / 2
    )
    torch.testing.assert_close(network.score(batch, progress).loss, expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_bf16_and_fp32_agree_and_reach_every_weight(tiny_model, monkeypatch, algorithm):
    config = design_config(Shape(algorithm=algorithm), source_of(tiny_model).dimensions)
    states, losses = STATES[:, [0, 1, 2, 2]].bfloat16(), []
    for dtype in (torch.float32, torch.bfloat16):
        monkeypatch.setattr(design, "fastest_dtype", lambda _, dtype=dtype: dtype)
        torch.manual_seed(0)
        answers = [Answer(0, 9, TOKENS)]
        network = design.build_network(
            config, source_of(tiny_model), answers, lambda _: states, CPU
        )
        batch = Batches(answers, lambda _: states, network.choose_chains, config, CPU)[0]
        attend_to_recent_context(network, [batch])
        with network.autocast():
            losses.append(network.score(batch, progress=0.5).loss)
        losses[-1].backward()
        assert all(value.grad.isfinite().all() for value in network.parameters())
    assert losses[1].item() == pytest.approx(losses[0].item(), rel=0.03)


def test_calibration_finds_what_distorted_the_confidences():
    torch.manual_seed(0)
    true_logits = 1 + 1.5 * torch.randn(8000, 3)
    num_accepted = (torch.rand(8000, 3) < true_logits.sigmoid()).cumprod(1).sum(1)
    truth = torch.tensor([[0.5, 1.0], [2.0, 0.0], [1.0, -1.0]])
    stated = ((true_logits - truth[:, 1]) / truth[:, 0]).sigmoid()
    rounds = list(map(Round, stated.tolist(), num_accepted.tolist()))
    fit = fit_confidences([rounds[:4000], rounds[4000:]], num_drafts=3)
    torch.testing.assert_close(torch.tensor(fit.by_position), truth, atol=0.2, rtol=0.2)
    assert fit.error_after < 0.02 < 0.08 < fit.error_before
    assert fit_confidences([rounds[:9], rounds[9:]], num_drafts=3) is None


def test_dropping_chains_after_a_miss_gives_the_weighed_loss_for_less_work(tiny_model):
    network = random_network(tiny_model, "eagle3")
    batch = batch_of(network, *[dict.fromkeys(range(5, 119), 4)] * 8)
    weighed, rows = TrainableNetwork.score(network, batch, 0), []
    network.norm.register_forward_hook(lambda _, inputs, outputs: rows.append(len(outputs)))
    dropped = network.score(batch, 0)
    assert dropped.loss.item() == pytest.approx(weighed.loss.item(), rel=0.02)
    assert dropped.first_draft_accuracy == weighed.first_draft_accuracy
    assert rows[1] / rows[0] == pytest.approx(objective.WEIGHT_AFTER_MISS, abs=0.06)
