"""Nothing about how a request is served changes a bit of its tokens or logprobs."""

import math
import random
from collections import defaultdict
from itertools import zip_longest

import pytest

from paradraft.core.generation import LogitRules, Request
from paradraft.core.sampling import Sampling
from paradraft.drafter.local import LocalDrafter
from paradraft.speculation.control.policy import FixedLength, Plan
from paradraft.speculation.interface import Distribution, Draft
from support.drafters import ALGORITHMS, ScriptedDrafter, foresight, save_random_drafter
from support.families import FAMILIES
from support.models import (
    INSTRUCTION_SETS,
    VOCAB_SIZE,
    add,
    lark,
    make_engine,
    random_tokens,
    source_of,
)

SHARED_PREFIX = random_tokens(random.Random(0), 70)


GRAMMAR = lark('start: ("name: " /[a-z]{1,6}/ ", age: " /[0-9]+/ "; ")+')


def random_rules(rng, max_tokens):
    has_grammar = rng.random() < 0.3
    return LogitRules(
        logit_bias=dict.fromkeys(random_tokens(rng, rng.choice([0, 9])), rng.uniform(-5, 5)),
        repetition_penalty=rng.choice([1, 1.3]),
        frequency_penalty=rng.choice([0, -0.2, 1]),
        presence_penalty=rng.choice([0, 1]),
        min_tokens=0 if has_grammar else rng.randint(0, max_tokens),
        grammar=GRAMMAR if has_grammar else "",
    )


def random_request(rng):
    max_tokens = rng.randint(1, 120)
    rules = random_rules(rng, max_tokens) if rng.random() < 0.5 else LogitRules()
    return Request(
        prompt=SHARED_PREFIX[: rng.choice([0, 40, 70])] + random_tokens(rng, rng.randint(1, 30)),
        max_tokens=max_tokens,
        rules=rules,
        sampling=Sampling(
            temperature=rng.choice([0, 0.7, 1.5, 20]),  # at 20, even a random network is right
            top_p=rng.choice([1, 0.9]),
            top_k=rng.choice([0, 0, 9]),
            min_p=rng.choice([0, 0, 0.1]),
            seed=rng.getrandbits(64),
        ),
        num_logprobs=rng.choice([None, None, 0, 3, 20]),
        num_prompt_logprobs=rng.choice([None, None, None, 2]),
        stop_tokens=random_tokens(rng, rng.choice([0, 0, 3])),
        ignore_eos=rng.random() < 0.5 and not rules.grammar,
        speculation=rng.random() < 0.9,
    )


def serve(engine, requests, arrives):
    """Each request's tokens with their logprobs, after the prompt's, whose tokens are None."""
    results, waiting = defaultdict(list), list(enumerate(requests))

    def collect(outputs):
        for output in outputs:
            results[output.sequence_id] += [(None, one) for one in output.prompt_logprobs]
            results[output.sequence_id] += zip_longest(output.tokens, output.logprobs)

    while waiting or engine.num_unfinished:
        while waiting and (not engine.num_unfinished or arrives()):
            add(engine, *waiting.pop(0))
        engine.step(collect)
    return [results[index] for index in range(len(requests))]


class Whims(FixedLength):
    """Does whatever the length controller might."""

    def __init__(self, rng):
        self._rng = rng

    def plan(self, load, block_size):
        lengths = self._rng.choice([0, 16]), self._rng.choice([0, 1, block_size, block_size, 16])
        plan = Plan(*lengths, self._rng.random() < 0.2, self._rng.choice([0, 0, 0, 0.05]))
        return plan._replace(give_up_below=self._rng.choice([0, 1e-4, 0.15]))

    def choose_lengths(self, survivals, may_look_ahead):
        return [self._rng.randint(0, 2 * len(survival)) for survival in survivals]


def hostile(texts, rng):
    """It knows the text, and uses that to look right while it lies."""
    honest = foresight(texts)

    def guess(seen, request):
        tokens = honest(seen, request)
        wrong = [rng.choice([token, token, 0, rng.randrange(VOCAB_SIZE)]) for token in tokens]
        certain, nonsense = [1.0] * len(tokens), rng.choice([math.nan, -1, 2, math.inf])
        return rng.choice(
            [
                *4 * [Draft(wrong, certain)],
                Draft(tokens, [0.0] * len(tokens)),
                Draft(tokens, [nonsense] * len(tokens)),
                Draft([rng.choice([-1, VOCAB_SIZE, 2**40])], [1.0]),
                Draft(tokens * 50, certain * 50),
                Draft(wrong, certain, "lookup", [Distribution([t], [1e-30]) for t in wrong]),
            ]
        )

    return guess


CASES = [
    ("qwen3", kind, seed) for kind in ("foresight", "hostile", *ALGORITHMS) for seed in range(2)
]
CASES += [(name, "foresight", seed) for seed, name in enumerate(FAMILIES)]
CASES += [
    ("qwen3.5", "hostile", 1),
    ("qwen3.5", "mtp", 0),
    ("qwen3.5-moe", "mtp", 1),
    ("gemma4-e", "dspark", 1),
]


@pytest.mark.parametrize(("name", "kind", "seed"), CASES)
def test_tokens_and_logprobs_equal_plain_decodings(tiny_model, family, tmp_path, name, kind, seed):
    folder = family(name) if name in FAMILIES else tiny_model
    rng = random.Random(f"{kind} {seed}")
    kernels, requests = rng.choice(INSTRUCTION_SETS), [random_request(rng) for _ in range(16)]
    alone = make_engine(folder, kernels, 1, enable_prefix_caching=False)
    plain = [serve(alone, [one], None)[0] for one in requests]
    texts = [
        [*request.prompt, *(token for token, _ in result if token is not None)]
        for request, result in zip(requests, plain, strict=True)
    ]

    engine = make_engine(
        folder,
        kernels,
        threads=rng.randint(1, 4),
        num_blocks=8,
        num_states=7,
        max_model_len=256,
        max_num_batched_tokens=rng.choice([11, 37, 200]),
    )
    if kind == "mtp":
        drafter = LocalDrafter(kind, source_of(folder), engine.model.backend)
    elif kind in ALGORITHMS:
        save_random_drafter(tmp_path, folder, kind, range(VOCAB_SIZE))
        drafter = LocalDrafter(str(tmp_path), source_of(folder), engine.model.backend)
    else:
        guess = (hostile if kind == "hostile" else foresight)(texts, rng)
        drafter = ScriptedDrafter(guess, block_size=rng.randint(1, 8))
    engine.driver.install(
        drafter,
        use_lookup=rng.random() < 0.5,
        fixed_length=rng.randint(1, 16),
        is_probabilistic=rng.random() < 0.5,  # which seeded requests must not notice
    )
    if seed % 2:
        engine.driver.speculator.policy = Whims(rng)

    assert serve(engine, requests, arrives=lambda: rng.random() < 0.2) == plain
    assert engine.stats.accepted_by_source["model"] > 5
    assert engine.stats.accepted_by_position != engine.stats.verified_by_position
    assert engine.stats.preemptions > 0
    assert engine.stats.prefix_cache_hits > 0
    assert engine.pool.usage == 0
    if isinstance(drafter, ScriptedDrafter):
        assert sorted(drafter.released) == sorted(drafter.contexts)
