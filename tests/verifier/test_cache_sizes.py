"""What a cache's bytes are spent on."""

import random

import pytest

from paradraft.core.errors import UserError
from paradraft.core.generation import Request
from paradraft.core.settings.engine import EngineSettings
from paradraft.kernels.backend import BLOCK_SIZE
from paradraft.models.families import describe_model
from paradraft.verifier.native.loading import load_engine, plan_cache, size_cache
from support.models import generate, make_backend, random_tokens, source_of

GIB = 2**30
SIZES = {
    "vocab_size": 1000,
    "hidden_size": 4096,
    "intermediate_size": 4096,
    "num_attention_heads": 32,
}
SIZES |= {"num_hidden_layers": 32, "max_position_embeddings": 262_144}


def test_the_context_never_exceeds_the_model_or_the_cache(tiny_model):
    model, backend = source_of(tiny_model), make_backend()

    def load(**settings):
        three = 3 * backend.unit_bytes(model.spec).blocks
        return load_engine(model, EngineSettings(kv_cache_memory_bytes=three, **settings), backend)

    assert load().max_model_len == 96
    with pytest.raises(UserError, match="limit of 512"):
        load(max_model_len=513)
    with pytest.raises(UserError, match="--kv-cache-memory-bytes"):
        load(max_model_len=97)


@pytest.mark.parametrize("name", ["mistral", "gemma3", "gemma4-e", "qwen3.5"])
def test_the_least_cache_that_is_accepted_serves_the_longest_sequence(family, name):
    model, backend, limits = source_of(family(name)), make_backend(), {"max_num_batched_tokens": 40}
    settings = EngineSettings(max_model_len=512, **limits)
    least = plan_cache(settings, model.served_spec(None), backend).min_bytes
    with pytest.raises(UserError, match=f"{least} bytes"):
        load_engine(
            model,
            EngineSettings(kv_cache_memory_bytes=least - 1, max_model_len=512, **limits),
            backend,
        )
    tight = load_engine(
        model, EngineSettings(kv_cache_memory_bytes=least, max_model_len=512, **limits), backend
    )
    assert tight.model.capacity.window_blocks <= 5  # of the 16 that the text has
    requests = [
        Request(prompt=random_tokens(random.Random(0), 400), max_tokens=112, ignore_eos=True)
    ] * 2
    assert generate(tight, requests) == generate(
        load_engine(model, EngineSettings(), backend), requests
    )


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma3", "qwen3_5"])
def test_no_division_exceeds_its_budget_or_fails_its_longest_sequence(family):
    rng, backend, whole = (
        random.Random(0),
        make_backend(),
        describe_model(SIZES | {"model_type": family}),
    )
    for _ in range(200):
        length, budget = rng.choice([None, 100, 5000, 100_000]), int(2 ** rng.uniform(24, 37))
        settings = EngineSettings(max_model_len=length, kv_cache_memory_bytes=budget)
        plan = plan_cache(settings, whole.for_length(length or whole.max_length), backend)
        try:
            capacity, longest = size_cache(settings, plan)
        except UserError:
            assert budget < plan.min_bytes
            continue
        assert capacity.count_bytes(plan.unit_bytes) <= budget
        assert (length or 1) <= longest <= capacity.blocks * BLOCK_SIZE


@pytest.mark.parametrize("length", [None, 8192])
def test_by_default_a_recurrent_model_has_states_for_several_users(length):
    spec, settings = (
        describe_model(SIZES | {"model_type": "qwen3_5"}),
        EngineSettings(max_model_len=length),
    )
    plan = plan_cache(settings, spec, make_backend())
    capacity, longest = size_cache(settings, plan)
    assert capacity.states >= 16
    assert longest >= 8192
    assert capacity.count_bytes(plan.unit_bytes) <= 4 * GIB
