"""A language model as the drafter, against Transformers."""

import json
import math
import random
from contextlib import closing, contextmanager

import pytest
import torch

from paradraft.core.errors import UserError
from paradraft.core.generation import Request
from paradraft.core.sampling import Sampling
from paradraft.drafter.checkpoint import read_checkpoint
from paradraft.drafter.language_model import confidence, speed
from paradraft.drafter.language_model import drafter as language_model
from paradraft.drafter.loading import load_drafter
from paradraft.drafter.worker import serving
from paradraft.kernels.backend import BLOCK_SIZE, Capacity
from paradraft.models import open_model
from paradraft.models.draft_models import is_draft_model
from paradraft.speculation.interface import Context, DraftRequest
from paradraft.speculation.remote.client import RemoteDrafter
from paradraft.speculation.states import NO_STATES
from support.gguf_files import WIDE, save_gguf
from support.models import (
    VOCAB_SIZE,
    generate,
    load_reference,
    make_backend,
    make_engine,
    random_tokens,
    save_byte_tokenizer,
    save_tiny_model,
)


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    """However busy the machine, a round reads and drafts all that it is asked to."""
    monkeypatch.setattr(speed, "MIN_TURN_SECONDS", 1000)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("small"), "llama", seed=3, num_hidden_layers=2)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("wide"), "llama", **WIDE)


def load(source, model, kernels="auto"):
    """It lists the tokens of each pass."""
    drafter = load_drafter(str(source), open_model(str(model)), make_backend(kernels))
    forward, drafter.passes = drafter._forward, []
    drafter._forward = lambda tokens, spans: drafter.passes.append(tokens) or forward(tokens, spans)
    return drafter


@contextmanager
def over_grpc(drafter, model):
    with serving(drafter, "127.0.0.1", 0) as address:
        fingerprint = open_model(str(model)).fingerprint
        remote = RemoteDrafter(
            address, model="", fingerprint=fingerprint, layers=[], round_seconds=20
        )
        with closing(remote):
            remote.connect()
            yield remote


def ask(text, start=0, sequence_id=0, salt="", num_tokens=5, **fields):
    context = Context(sequence_id, start, NO_STATES, text[start + 1 :], text[0], salt)
    return DraftRequest(context, num_tokens, Sampling(), **fields)


def assert_is_the_references(draft, text, reference):
    logits = reference(torch.tensor([[*text, *draft.tokens]])).logits[0, len(text) - 1 : -1]
    best = logits.topk(confidence.NUM_RIVALS).values
    drawn = logits.gather(1, torch.tensor(draft.tokens)[:, None])[:, 0]
    torch.testing.assert_close(drawn, best[:, 0], atol=0.02, rtol=0)  # its cache is in fp16
    chances = (confidence.SHARPNESS_OF_A_SIBLING * best).softmax(1)[:, 0]
    assert draft.confidences == pytest.approx(chances.tolist(), abs=0.01)


@pytest.mark.parametrize(
    ("kernels", "name", "capacity"),
    [
        *[
            ("auto", "llama", Capacity(64)),
            ("auto", "llama", Capacity(9)),
            ("torch", "llama", Capacity(64)),
        ],
        *[("auto", "qwen3.5", Capacity(64, 0, 12)), ("auto", "qwen3.5", Capacity(64, 0, 3))],
        ("auto", "ministral", Capacity(64)),
    ],
)
def test_its_drafts_are_the_models_whatever_was_accepted_or_evicted(
    tiny_model, small, family, monkeypatch, kernels, name, capacity
):
    monkeypatch.setattr(language_model, "size_cache", lambda *_: capacity)
    monkeypatch.setattr(language_model, "choose_rounding", lambda *_: None)
    small = small if name == "llama" else family(name)
    rng, drafter, reference = (
        random.Random(0),
        load(small, tiny_model, kernels),
        load_reference(small),
    )
    opening, num_checked = random_tokens(rng, 40), 0
    texts = [opening + random_tokens(rng, 10 * n) for n in range(4)]
    starts = [0] * len(texts)
    for _ in range(25):
        chosen = rng.sample(range(len(texts)), rng.randint(1, 3))
        drafts = drafter.draft([ask(texts[n], starts[n], n) for n in chosen])
        for n, draft in zip(chosen, drafts, strict=True):
            if draft.tokens:
                assert_is_the_references(draft, texts[n], reference)
                num_checked += 1
            starts[n] = len(texts[n]) - 1
            texts[n] += [
                *draft.tokens[: rng.randint(0, 5)],
                *random_tokens(rng, rng.choice([1, 1, 7])),
            ]
    assert num_checked > 30
    drafter.begin_epoch()
    assert drafter.readings.pool.usage == 0


def test_accepted_drafts_are_not_read_again(tiny_model, small):
    drafter, text = load(small, tiny_model), [*range(1, 21)]
    [draft] = drafter.draft([ask(text)])
    drafter.passes.clear()
    drafter.draft([ask([*text, *draft.tokens[:3], 200], start=19, num_tokens=1)])
    assert drafter.passes == [[200]]


def test_lookup_drafts_for_it_in_turn(smollm):
    model = open_model(str(smollm))
    text = model.tokenizer.encode("The quick brown fox jumps over the lazy dog. " * 3 + "The").ids
    drafter = load("self", smollm)
    drafter._speed.observe = lambda *_: None
    drafter._speed._row_seconds = 1e-6
    [draft] = drafter.draft([ask(text, num_tokens=8)])
    assert model.tokenizer.decode(draft.tokens) == " quick brown fox jumps over the lazy dog"
    assert len(drafter.passes) <= 3  # of which one read the text


def test_it_stops_when_unsure(tiny_model, small):
    drafter, text = load(small, tiny_model), [*range(1, 21)]
    [whole] = drafter.draft([ask(text, num_tokens=8)])
    [short] = drafter.draft([ask(text, num_tokens=8, give_up_below=1.01 * whole.survival[2])])
    assert short.tokens == whole.tokens[:3]


@pytest.mark.parametrize(("salt", "num_read"), [("mine", 70 - 2 * BLOCK_SIZE), ("yours", 70)])
def test_only_the_same_salt_finds_a_cached_prefix(tiny_model, small, salt, num_read):
    drafter, text = load(small, tiny_model), random_tokens(random.Random(0), 70)
    first = drafter.draft([ask(text, salt="mine", num_tokens=1)])
    drafter.begin_epoch()
    drafter.passes.clear()
    assert drafter.draft([ask(text, salt=salt, num_tokens=1)]) == first
    assert sum(map(len, drafter.passes)) == num_read


def test_a_long_prompt_is_read_over_several_rounds(tiny_model, small, monkeypatch):
    monkeypatch.setattr(speed.Speed, "rows_within", lambda _, seconds: 200 * seconds)
    drafter, text = load(small, tiny_model), random_tokens(random.Random(0), 130)
    drafter._speed.turn_seconds, hurried = 0.25, ask(text[:129], 127, turn_seconds=0.2)
    drafts = [drafter.draft([ask(text[:128])]), drafter.draft([hurried])]
    assert [draft.tokens for [draft] in drafts] == [(), ()]
    assert list(map(len, drafter.passes)) == [50, 40]
    assert_is_the_references(*drafter.draft([ask(text, 128)]), text, load_reference(small))


@pytest.mark.parametrize(("length", "worth", "num_last"), [(400, 170, 106), (700, math.inf, 124)])
def test_it_skips_the_middle_of_what_is_too_long_or_not_worth_reading(
    tiny_model, small, monkeypatch, length, worth, num_last
):
    monkeypatch.setattr(speed.Speed, "rows_within", lambda _, seconds: seconds)
    drafter, text = load(small, tiny_model), random_tokens(random.Random(0), length)
    [draft] = drafter.draft([ask(text[:-1], reading_allowance=20)])
    assert not draft.tokens
    assert not drafter.passes
    [draft] = drafter.draft([ask(text, length - 2, reading_allowance=worth)])
    assert_is_the_references(draft, text[:BLOCK_SIZE] + text[-num_last:], load_reference(small))


@pytest.mark.parametrize("temperature", [0, 1])
def test_the_4_bit_copy_is_mostly_right_and_changes_no_text(wide, temperature):
    requests = [
        Request(
            prompt=random_tokens(random.Random(seed), 20 + 30 * seed),
            max_tokens=50,
            sampling=Sampling(temperature, seed=seed),
            ignore_eos=True,
        )
        for seed in range(3)
    ]
    engine, drafter = make_engine(wide), load("self", wide)
    assert drafter._small.weight_bytes < 0.35 * engine.model.weight_bytes
    with over_grpc(drafter, wide) as remote:
        engine.driver.install(remote, use_lookup=False, fixed_length=4)
        assert generate(engine, requests) == generate(make_engine(wide), requests)
    assert engine.stats.accepted_by_position[0] > 0.4 * engine.stats.drafts
    assert engine.stats.drafts > 20


def test_it_is_told_how_long_even_a_lone_stream_can_wait(tiny_model, small):
    engine, drafter, told = make_engine(tiny_model), load(small, tiny_model), set()
    draft = drafter.draft
    drafter.draft = lambda asked: told.update(one.turn_seconds for one in asked) or draft(asked)
    request = Request(prompt=[5] * 20, max_tokens=10, ignore_eos=True)
    with over_grpc(drafter, tiny_model) as remote:
        engine.driver.install(remote, use_lookup=False, fixed_length=None)
        generate(engine, [request])
        assert told
        engine.driver.install(remote, use_lookup=False, fixed_length=None)
        generate(engine, [request, request], first_id=1)
    assert 0 < min(told) <= max(told) < math.inf


def test_its_drafts_can_be_rejection_sampled(wide):
    engine, drafter = make_engine(wide), load("self", wide)
    draft, offered = drafter.draft, []
    drafter.draft = lambda asked: offered.extend(made := draft(asked)) or made
    engine.driver.install(drafter, use_lookup=False, fixed_length=3, is_probabilistic=True)
    sampling = Sampling(1.0, top_k=40)
    request = Request(
        prompt=[1, 2], max_tokens=90, sampling=sampling, is_seeded=False, ignore_eos=True
    )
    generate(engine, [request])
    assert all(len(one.distributions) == len(one.tokens) > 0 for one in offered)
    assert engine.stats.accepted_by_source["model"] > 20


def test_the_first_token_leaves_before_it_reads_and_no_prefix_is_shared_on_request(
    tiny_model, small
):
    engine, drafter = make_engine(tiny_model, enable_prefix_caching=False), load(small, tiny_model)
    engine.driver.install(drafter, use_lookup=False, fixed_length=2)
    request = Request(prompt=[*range(1, 80)], max_tokens=5, ignore_eos=True)
    for number in range(2):
        drafter.passes.clear()
        engine.add(number, request)
        engine.step(lambda outputs: drafter.passes.append(len(outputs[0].tokens)))
        assert drafter.passes[:2] == [1, request.prompt]
        engine.remove(number)


def test_it_reads_nothing_while_another_prompt_is_being_read(tiny_model, small):
    engine, drafter = make_engine(tiny_model, max_num_batched_tokens=40), load(small, tiny_model)
    engine.driver.install(drafter, use_lookup=False, fixed_length=2)
    for number, length in enumerate([20, 150]):
        engine.add(number, Request(prompt=[number + 1] * length, max_tokens=50, ignore_eos=True))
    outputs = []
    while not any(output.sequence_id for output in outputs):
        assert not drafter.passes
        engine.step(outputs.extend)
    assert drafter.passes


def test_a_gguf_drafts_too(wide, tmp_path):
    engine, request = make_engine(wide), Request(prompt=[1, 2, 3], max_tokens=40, ignore_eos=True)
    file = save_gguf(tmp_path / "a.gguf", wide)
    model = save_gguf(tmp_path / "b.gguf", wide, "BF16")  # with the same tokenizer
    engine.driver.install(load(file, model), use_lookup=False, fixed_length=3)
    assert generate(engine, [request]) == generate(make_engine(wide), [request])
    assert engine.stats.accepted_by_source["model"] > 20
    with pytest.raises(UserError, match="already rounded"):
        load("self", file)


@pytest.mark.parametrize("vocab_size", [VOCAB_SIZE - 4, VOCAB_SIZE + 300])
def test_other_padding_and_special_tokens_fit(tiny_model, tmp_path, vocab_size):
    save_tiny_model(tmp_path, "llama", vocab_size=vocab_size)
    save_byte_tokenizer(tmp_path, special=["<only here>"] * (vocab_size > VOCAB_SIZE))
    [draft] = load(tmp_path, tiny_model).draft([ask([5, VOCAB_SIZE - 1, 6], num_tokens=16)])
    assert len(draft.tokens) == 16
    assert max(draft.tokens) < VOCAB_SIZE


def test_another_vocabulary_is_refused_without_its_weights(tiny_model, tmp_path):
    save_tiny_model(tmp_path, "llama")
    (tmp_path / "model.safetensors").unlink()
    codec = json.loads((tmp_path / "tokenizer.json").read_text())
    vocab = codec["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    (tmp_path / "tokenizer.json").write_text(json.dumps(codec))
    with pytest.raises(UserError, match=r"differ in 2 ordinary tokens: number \d+ is 'b' .* 'a'"):
        load(tmp_path, tiny_model)


def test_what_cannot_be_done_with_one_is_refused(tiny_model, tiny_drafter, small):
    assert not is_draft_model(str(tiny_drafter))
    with pytest.raises(UserError, match="cannot be trained or exported"):
        read_checkpoint(str(small), open_model(str(tiny_model)))
    with pytest.raises(UserError, match="C kernels"):
        load("self", tiny_model, "torch")
    with pytest.raises(UserError, match="must follow on"):
        load(small, tiny_model).draft([ask([1, 2, 3], start=1)])


def test_short_turns_correct_a_reading_speed_that_was_timed_too_slow():
    timed = speed.Speed(pass_seconds=0.005, row_seconds=0.004)
    timed.observe(20, 0.04)
    timed.observe(2, 0.006)
    assert timed.rows_within(1) == pytest.approx(500)
