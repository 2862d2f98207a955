"""What each algorithm trains on, what it minimises, and the calibration of confidences."""

import random
from collections import Counter
from dataclasses import replace
from statistics import median

import pytest
import torch
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from paradraft.drafter.checkpoint import read_checkpoint
from paradraft.drafter.design import Shape, design_config
from paradraft.training import design, objective, optimizer
from paradraft.training.algorithms import dspark
from paradraft.training.calibration import fit_confidences
from paradraft.training.chains import SHARE_AFTER_MISS, SHARE_IF_FORESEEN
from paradraft.training.data.batches import Batches, Example, choose_anchors, pack
from paradraft.training.data.questions import plan_questions
from paradraft.training.data.shard import Answer
from paradraft.training.evaluation import Round
from paradraft.training.head_start import give_head_start
from paradraft.training.loop import Loop
from paradraft.training.ranks import Ranks
from paradraft.training.saved_run import Progress
from support.drafters import ALGORITHMS, random_network, save_network, training_outputs
from support.models import TINY, VOCAB_SIZE, source_of

CPU = torch.device("cpu")
TOKENS = torch.randint(VOCAB_SIZE // 3, [121], generator=torch.manual_seed(0)) * 3 + 1  # draftable
STATES = torch.randn(120, 3, TINY["hidden_size"], generator=torch.manual_seed(0))


def batch_of(network, *anchors):
    return pack([Example(TOKENS, STATES, own) for own in anchors], network.config, CPU)


def test_held_out_prompts_are_never_trained_on_and_repeats_are_sampled():
    questions, held_out = plan_questions([(n,) for n in range(100)] * 2, max_length=1)
    assert len(held_out) == 5
    assert not {question.prompt for question in questions} & set(held_out)
    assert len({question.key for question in questions}) == 190
    greedy = [question.prompt for question in questions if question.sampling.temperature == 0]
    assert 0 < len(greedy) == len(set(greedy))


@pytest.mark.parametrize(("causal", "most"), [(None, 128), (False, 64)])
def test_a_long_answer_gets_no_more_anchors_than_a_short_one(tiny_model, causal, most):
    config = replace(
        design_config(Shape(algorithm="dspark"), source_of(tiny_model).dimensions), causal=causal
    )
    answers = [Answer(0, 5, torch.arange(length)) for length in (15, 200, 9999)]
    chosen = [choose_anchors(one, config, random.Random(0)) for one in answers]
    assert [*map(len, chosen)] == [9, most, most]


def test_runs_of_anchors_often_reach_an_answers_ends_and_never_its_prompt(tiny_model):
    config, rng = design_config(Shape(), source_of(tiny_model).dimensions), random.Random(0)
    runs = [choose_anchors(Answer(0, 5, torch.arange(380)), config, rng) for _ in range(300)]
    assert all(run == [*range(run[0], run[0] + 128)] for run in runs)
    counts = Counter(anchor for run in runs for anchor in run)
    assert set(counts) == {*range(5, 379)}
    assert min(counts.values()) > 0.75 * median(counts.values())


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@torch.no_grad()
def test_a_chain_is_the_same_whatever_is_packed_with_it_or_dropped(tiny_model, algorithm):
    network = random_network(tiny_model, algorithm)
    anchors = [[3, 100, 119], [118], [50, 117, 60]]
    alone = [training_outputs(network, batch_of(network, [a]))[0] for own in anchors for a in own]
    assert [len(outputs) for outputs in alone] == [4, 4, 1, 2, 4, 3, 4]  # some are near the end
    together, _ = training_outputs(network, batch_of(network, *anchors))
    torch.testing.assert_close(together, torch.cat(alone), atol=1e-3, rtol=0)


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
    for anchors in ([40, 50], [35, 41, 47]):
        batch = batch_of(network, anchors)
        with NarrowProducts() as products:
            with torch.autocast("cpu", torch.bfloat16):
                logits = network.logits(*training_outputs(network, batch))
            logits.sum().backward()
        seen.append(products.shapes)
        exact = network.logits(*training_outputs(network, batch))
        assert (logits - exact).norm() < 0.1 * exact.norm()
    assert seen[0] == seen[1] != set()


def test_training_time_test_sends_gradients_through_the_fed_back_state(tiny_model):
    network = random_network(tiny_model, "eagle3", window=1)  # so attention is no other way back
    batch = batch_of(network, [50])
    batch.features.requires_grad_()
    training_outputs(network, batch)[0][3].sum().backward()
    assert batch.positions[batch.features.grad.any(1)].tolist() == [49]


def test_dsparks_loss_has_its_three_parts(tiny_model):
    network = random_network(tiny_model, "dspark")
    batch, (gain, epsilon, head, _) = batch_of(network, [119]), network.frozen.teacher
    outputs = training_outputs(network, batch)
    taught = head @ functional.rms_norm(STATES[119, -1], gain.shape, gain, epsilon)
    taught[taught < taught.sort().values[-objective.NUM_TAUGHT]] = -torch.inf
    target, draft = (
        (logits / objective.TEMPERATURE).softmax(0)
        for logits in (taught, network.logits(*outputs)[0])
    )
    distance = (target - draft).abs().sum()
    confidence = network.confidence_logits(*outputs)[0].sigmoid()
    weight = 1 - (-objective.FADE * (1 - distance / 2)).exp()
    expected = (1 - weight) * -(target * draft.log()).sum() + weight * distance
    expected += dspark.CONFIDENCE_WEIGHT * functional.binary_cross_entropy(
        confidence, 1 - distance / 2
    )
    torch.testing.assert_close(network.score(batch).loss, expected, atol=1e-3, rtol=1e-3)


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
        batch = Batches(answers, lambda _: states, config, CPU)[0]
        give_head_start(network, lambda _, batch=batch: batch)
        with network.autocast():
            losses.append(network.score(batch, guides_copying=True).loss)
        losses[-1].backward()
        trained = [value for value in network.parameters() if value.requires_grad]
        assert all(value.grad.isfinite().all() for value in trained)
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


def test_right_chains_go_on_with_a_share_of_the_others(tiny_model):
    network = random_network(tiny_model, "dflash")
    chains = network.read_context(batch_of(network, *[[*range(19, 119)]] * 20))
    hits = torch.arange(2000) % 2 == 1
    chains.thin_out(2, hits, torch.manual_seed(0))
    assert 118 not in chains.rows(0).anchors  # which has no third draft
    assert hits[chains.going].sum() == 1000 - 20
    assert (~hits[chains.going]).sum() / 1000 == pytest.approx(SHARE_AFTER_MISS, abs=0.05)


def test_few_chains_go_on_from_an_anchor_that_the_one_before_foresaw(tiny_model):
    network = random_network(tiny_model, "dflash")
    chains = network.read_context(batch_of(network, *[[20, 21, 22, 24]] * 500))
    chains.thin_out(1, torch.tensor([False, True, True, True] * 500), torch.manual_seed(0))
    shares = (chains.going % 4).bincount() / 500
    assert shares.tolist() == pytest.approx([SHARE_AFTER_MISS, 1, SHARE_IF_FORESEEN, 1], abs=0.05)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_no_work_goes_to_a_dropped_chain(tiny_model, algorithm):
    network, rows = random_network(tiny_model, algorithm), []
    network.layers[-1].mlp.register_forward_hook(lambda *call: rows.append(len(call[2])))
    network.score(batch_of(network, *[[*range(5, 117)]] * 8))
    assert rows[0] == 8 * 112
    assert rows[1] / rows[0] == pytest.approx(SHARE_AFTER_MISS, abs=0.07)


@pytest.mark.parametrize("shape", [(64, 200), (200, 64)])
def test_muon_evens_out_an_updates_singular_values(shape):
    torch.manual_seed(0)
    left, _, right = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    update = optimizer.orthogonalize(left * torch.logspace(0, -1.3, 64) @ right)
    along = (left.T @ update @ right.T).diagonal()
    assert 0.4 < along.min() <= torch.linalg.matrix_norm(update, 2) < 1.3


def test_ranks_exchange_the_gradient_of_a_weight_that_their_batch_missed(tiny_model):
    network = random_network(tiny_model, "peagle")
    loop = Loop(network, lambda _: batch_of(network, [119]), Ranks(CPU))
    loop.step(Progress(), 0)
    assert network.mask_hidden.grad.count_nonzero() == 0 < network.fc.weight.grad.count_nonzero()


@pytest.mark.parametrize("loudness", [1, 8, 32])
def test_a_trained_block_drafter_goes_on_as_loud_as_it_is(tiny_model, tmp_path, loudness):
    drawn = random_network(tiny_model, "dflash")
    network = type(drawn)(drawn.config, drawn.frozen._replace(loudness=loudness))
    network.load_state_dict(drawn.state_dict())
    start = read_checkpoint(str(save_network(tmp_path, network)), model := source_of(tiny_model))
    rebuilt = design.build_network(start, model, [Answer(0, 9, TOKENS)], lambda _: STATES, CPU)
    assert rebuilt.frozen.loudness == pytest.approx(loudness, rel=0.2)
