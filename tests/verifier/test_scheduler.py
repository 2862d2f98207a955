"""Scheduling and block accounting, without a tensor."""

import random

import pytest

from paradraft.core.generation import Request
from paradraft.inference.block_pool import BlockPool
from paradraft.kernels.backend import BLOCK_SIZE, slots_of
from paradraft.speculation.interface import Draft
from paradraft.verifier.native.scheduler import Scheduler
from paradraft.verifier.native.sequence import SequenceState
from paradraft.verifier.stats import EngineStats

NUM_BLOCKS = 10


def new_sequence(rng, sequence_id):
    # Few different prefixes, so that many are shared.
    prompt = [token for _ in range(4) for token in [rng.randrange(2)] * BLOCK_SIZE]
    request = Request(prompt=prompt[: rng.randint(1, len(prompt))], max_tokens=rng.randint(1, 150))
    return SequenceState(sequence_id, request, frozenset(), tokens=list(request.prompt))


def run_chunk(chunk, cache, pool, rng):
    """Does what the engine would. `cache` holds in each slot the text that its KV stands for."""
    sequence, start, end, draft = chunk
    text = [*sequence.tokens[:end], *draft.tokens]
    for place, slot in enumerate(slots_of(sequence.blocks, 0, len(text))):
        if place >= start:
            cache[slot] = text[: place + 1]
        assert cache[slot] == text[: place + 1]
    if chunk.num_draws:
        accepted = [*draft.tokens[: rng.randint(0, len(draft.tokens))], rng.randrange(2)]
        for token in accepted[: sequence.num_remaining]:
            sequence.commit(token)
        end = len(sequence.tokens) - 1
        length = min(rng.randint(0, 5), max(0, sequence.num_remaining - 1))
        sequence.draft = Draft([rng.randrange(2) for _ in range(length)], [1.0] * length)
    sequence.num_computed = end
    pool.publish(sequence, start)


@pytest.mark.parametrize("seed", range(8))
def test_every_sequence_reads_its_own_text_and_every_block_comes_back(seed):
    rng, pool, stats, cache = random.Random(seed), BlockPool(NUM_BLOCKS), EngineStats(), {}
    max_rows, max_sequences = rng.choice([7, 40, 300]), rng.choice([3, 8])
    scheduler = Scheduler(pool, stats, max_sequences=max_sequences, max_rows=max_rows)
    scheduler.waiting.extend(new_sequence(rng, i) for i in range(30))
    while scheduler.waiting or scheduler.running:
        chunks = scheduler.schedule()
        assert 0 < len(chunks) <= max_sequences
        assert sum(chunk.num_rows for chunk in chunks) <= max_rows
        held = {block for sequence in scheduler.running for block in sequence.blocks}
        assert len(held) + pool.num_free == NUM_BLOCKS
        for chunk in chunks:
            run_chunk(chunk, cache, pool, rng)
            if chunk.sequence.finish_reason:
                scheduler.remove(chunk.sequence)
        if rng.random() < 0.01 and (everyone := [*scheduler.running, *scheduler.waiting]):
            scheduler.remove(rng.choice(everyone))
    assert pool.num_free == NUM_BLOCKS
    assert stats.preemptions > 0
    assert stats.prefix_cache_hits > 0
