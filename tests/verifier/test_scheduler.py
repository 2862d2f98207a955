"""Scheduling and block accounting, without a tensor."""

import random
from itertools import accumulate

import pytest

from paradraft.core.generation import Request
from paradraft.inference.block_pool import BlockPool
from paradraft.inference.windows import count_window_blocks
from paradraft.kernels.backend import BLOCK_SIZE, Capacity, describe_state, slots_of
from paradraft.speculation.interface import Draft
from paradraft.verifier.native.scheduler import Scheduler
from paradraft.verifier.native.sequence import SequenceState
from paradraft.verifier.stats import EngineStats


class Model:
    """Each place in its cache holds the text that it stands for."""

    def __init__(self, capacity, window=0, max_rows=300, max_sequences=8):
        self.pool, self.stats = BlockPool(capacity, window=window, max_rows=max_rows), EngineStats()
        self.scheduler = Scheduler(
            self.pool, self.stats, max_sequences=max_sequences, max_rows=max_rows
        )
        self._capacity, self._window = capacity, window
        self._keys, self._window_keys, self._states = {}, {}, {}

    def run(self, chunks):
        for sequence, start, end, draft in chunks:
            text = [*sequence.tokens[:end], *draft.tokens]
            span = self.pool.begin_pass(sequence, start, len(text) - start, 0)
            self._attend(self._keys, span.blocks, 0, start, text)
            if self._window:
                first = max(0, start + 1 - self._window)
                self._attend(self._window_keys, span.window_blocks, first, start, text)
            if self._capacity.states:
                source, target, num_replayed, num_unsettled = describe_state(
                    span, self._capacity.states
                )
                settled, log = self._states.get(source, ([], []))
                assert settled + log[:num_replayed] == text[:start]
                cut = len(text) - num_unsettled
                self._states[target] = text[:cut], text[cut:]

    def commit(self, chunk, rng):
        sequence, _, end, draft = chunk
        if chunk.num_draws:
            accepted = [*draft.tokens[: rng.randint(0, len(draft.tokens))], rng.randrange(2)]
            for token in accepted[: sequence.num_remaining]:
                sequence.commit(token)
            end = len(sequence.tokens) - 1
            length = min(rng.choice([0, 1, 5, 32]), max(0, sequence.num_remaining - 1))
            sequence.draft = Draft([rng.randrange(2) for _ in range(length)], [1.0] * length)
        self.pool.advance(sequence, end)
        if sequence.finish_reason:
            self.scheduler.remove(sequence)

    def answer(self, prompt, max_tokens=1):
        self.scheduler.waiting.append(sequence := new_sequence(0, prompt, max_tokens))
        while chunks := self.scheduler.schedule():
            self.run(chunks)
            self.commit(chunks[0], random.Random(0))
        return sequence

    def _attend(self, cache, blocks, first, start, text):
        prefixes = [*accumulate(text, lambda before, token: hash((before, token)), initial=0)][1:]
        cache.update(zip(slots_of(blocks, start, len(text)), prefixes[start:], strict=True))
        assert [*map(cache.get, slots_of(blocks, first, len(text)))] == prefixes[first:]


def new_sequence(sequence_id, prompt, max_tokens):
    request = Request(prompt=prompt, max_tokens=max_tokens)
    return SequenceState(sequence_id, request, frozenset(), tokens=list(prompt))


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize(("window", "num_states"), [(0, 0), (45, 0), (0, 7), (1, 7)])
def test_every_sequence_reads_its_own_text_and_all_room_comes_back(seed, window, num_states):
    rng = random.Random(seed)
    max_rows, max_sequences = rng.choice([7, 40, 300]), rng.choice([3, 8])
    window_blocks = window and min(10, 1 + count_window_blocks(window, max_rows))
    model = Model(Capacity(10, window_blocks, num_states), window, max_rows, max_sequences)
    scheduler = model.scheduler
    for number in range(40):  # few different prefixes, so that many are shared
        prompt = [token for _ in range(4) for token in [rng.randrange(2)] * BLOCK_SIZE]
        scheduler.waiting.append(
            new_sequence(number, prompt[: rng.randint(1, 128)], rng.randint(1, 150))
        )
    while scheduler.waiting or scheduler.running:
        chunks = scheduler.schedule()
        assert 0 < len(chunks) <= max_sequences
        assert sum(chunk.num_rows for chunk in chunks) <= max_rows
        model.run(chunks)
        for chunk in chunks:
            model.commit(chunk, rng)
        if rng.random() < 0.01 and (everyone := [*scheduler.running, *scheduler.waiting]):
            scheduler.remove(rng.choice(everyone))
    assert model.pool.usage == 0
    assert model.stats.preemptions > 0
    assert model.stats.prefix_cache_hits > 0


SMALL_CACHES = [(Capacity(400, 40), 100), (Capacity(400, 0, 6), 0)]


@pytest.mark.parametrize(("capacity", "window"), SMALL_CACHES)
def test_a_chat_resumes_at_its_answers_end_or_else_at_its_prompts(capacity, window):
    model, prompt = Model(capacity, window), [*range(2, 2 + 32 * 10 + 3)]
    answered = model.answer(prompt, max_tokens=300).tokens
    model.answer([5] * 1500)  # whose middle must not drive those out
    assert model.answer([*answered, 7]).num_cached > len(answered) - BLOCK_SIZE
    # The template drops the reasoning, and the tokens that opened it.
    assert model.answer([*prompt[:-4], *[9] * 50]).num_cached == 32 * 9


@pytest.mark.parametrize(("capacity", "window"), SMALL_CACHES)
def test_a_shared_beginning_is_kept_once_it_is_seen_to_be_shared(capacity, window):
    model, shared = Model(capacity, window), [*range(2, 1000)]
    found = [model.answer([*shared, *[own] * 1300]).num_cached for own in range(4)]
    assert found[2:] == [992, 992]
