"""Earlier answers as drafts, and who may have them."""

import random

import pytest

from paradraft import LLM, SamplingParams
from paradraft.core.generation import Request
from paradraft.core.sampling import Sampling
from paradraft.speculation.sources.suffix import SuffixIndex
from support.models import generate, make_engine
from support.processes import TEXT, serving

RANDOM_TEXT = {"max_tokens": 40, "ignore_eos": True, "temperature": 2}


def index_of(*answers, capacity=256):
    index = SuffixIndex(capacity)
    for answer in answers:
        index.add("me", answer)
    return index


def test_the_longest_match_wins_and_then_the_majority_and_then_the_latest():
    index = index_of([7, 1, 2, 3, 4], [1, 2, 5, 6], [1, 2, 5, 8], [1, 2, 9])
    assert index.draft("me", [7, 1, 2], 4).tokens == [3, 4]
    draft = index.draft("me", [0, 1, 2], 4)
    assert draft.tokens == [5, 8]
    assert draft.confidences[0] < index.draft("me", [7, 1, 2], 4).confidences[0]


def test_a_long_match_is_found_behind_many_short_ones():
    answers = [*range(10, 20), 1, 2, 3], *[[1, 2, 4]] * 40, [*range(13, 20), 1, 2, 5]
    index = index_of(*answers, capacity=4096)
    assert index.draft("me", [*range(10, 20), 1, 2], 4).tokens == [3]


@pytest.mark.parametrize("seed", range(5))
def test_a_draft_is_only_ever_a_piece_of_that_partys_own_answer(seed):
    rng, index, answers, num_drafts = random.Random(seed), SuffixIndex(64), {"a": [], "b": []}, 0
    for _ in range(400):  # the ring goes round often, and the keys share buckets
        party, text = rng.choice("ab"), rng.choices(range(4), k=rng.choice([3, 12, 12, 90]))
        if drafted := index.draft(party, text, 6).tokens:
            assert any(bytes(text[-2:] + drafted) in bytes(one) for one in answers[party][-17:])
            num_drafts += 1
        index.add(party, text)
        answers[party].append(text)
    assert num_drafts > 50


def test_the_oldest_answers_are_forgotten():
    assert index_of([1, 2, 3], [9] * 50, capacity=64).draft("me", [1, 2], 1).tokens == [3]
    assert not index_of([1, 2, 3], [9] * 70, capacity=64).draft("me", [1, 2], 1).tokens


@pytest.mark.parametrize("caches", [True, False])
def test_without_prefix_caching_no_answer_is_kept(tiny_model, caches):
    engine = make_engine(tiny_model, enable_prefix_caching=caches)
    engine.driver.install(None, use_lookup=True, fixed_length=4)
    request = Request(
        prompt=[1], max_tokens=40, sampling=Sampling(2.0), ignore_eos=True, party="me"
    )
    assert generate(engine, [request]) == generate(engine, [request], first_id=1)
    assert (engine.stats.accepted_by_source["suffix"] > 20) == caches


@pytest.fixture(scope="module", params=[False, True], ids=["usual", "one party"])
def server(request, tiny_model):
    flags = ["--num-speculative-tokens=4", "--api-key=one", "--api-key=two"]
    with serving(tiny_model, *flags, *["--one-party"] * request.param) as running:
        running.has_one_party = request.param
        yield running


@pytest.mark.parametrize(
    ("first", "second", "usually", "with_one_party"),
    [
        ({"user": "alice"}, {"user": "alice"}, True, True),
        ({"cache_salt": "team", "user": "alice"}, {"cache_salt": "team"}, True, True),
        ({"user": "alice"}, {"user": "alice", "store": False}, True, True),
        ({}, {}, False, True),
        ({"user": "alice"}, {"user": "bob"}, False, True),
        ({"user": "alice"}, {}, False, True),
        ({"user": "alice"}, {"user": "alice", "key": "two"}, False, True),
        ({"cache_salt": "team"}, {}, False, False),
        ({"cache_salt": "team"}, {"cache_salt": "other"}, False, False),
        ({"user": "alice", "store": False}, {"user": "alice"}, False, False),
        ({"user": "alice", "learn": False}, {"user": "alice"}, False, False),
        ({"user": "alice", "speculation": False}, {"user": "alice"}, False, False),
    ],
    ids=str,
)
def test_who_gets_whose_answers(server, first, second, usually, with_one_party):
    def answer(key="one", **fields):
        seed = random.Random(f"{first} {second}").getrandbits(32)
        body = {"prompt": "a", "seed": seed, **RANDOM_TEXT, **fields}
        reply = server.http.post(TEXT, json=body, headers={"authorization": f"Bearer {key}"})
        return reply.json()["choices"][0]["text"]

    text, before = answer(**first), server.accepted("suffix")
    assert answer(**second) == text
    is_shared = server.accepted("suffix") - before > 20
    assert is_shared == (with_one_party if server.has_one_party else usually)


def test_an_llm_is_one_party(tiny_model):
    with LLM(str(tiny_model), num_speculative_tokens=4) as llm:
        params = SamplingParams(seed=1, **RANDOM_TEXT)
        [first], [second] = (llm.generate("a", params, use_tqdm=False) for _ in range(2))
    assert first.outputs[0].token_ids == second.outputs[0].token_ids
    counts = [one.speculation.num_accepted_draft_tokens for one in (first, second)]
    assert counts[0] < 5 < 20 < counts[1]
