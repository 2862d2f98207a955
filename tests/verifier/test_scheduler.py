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


class Rows:
    def __init__(self, count):
        self._count = count

    def count_rows(self, start):
        return self._count

    def spend(self, chunk):
        self._count -= chunk.num_rows


class Model:
    """Each place in its cache holds the text that it stands for."""

    def __init__(self, capacity, window=0, max_rows=300, max_sequences=8, is_shared=True):
        self.pool = BlockPool(capacity, window=window, max_rows=max_rows, is_shared=is_shared)
        self.stats = EngineStats()
        self.scheduler = Scheduler(
            self.pool, self.stats, max_sequences=max_sequences, max_rows=max_rows
        )
        self._capacity, self._window = capacity, window
        self._keys, self._window_keys, self._states = {}, {}, {}

    def schedule(self, prompt_rows=10**6):
        return self.scheduler.schedule(lambda _: Rows(prompt_rows))

    def step(self, prompt_rows=10**6):
        """The sequences whose prompts it read."""
        self.run(chunks := self.schedule(prompt_rows))
        read = [chunk.sequence.id for chunk in chunks if not chunk.is_decoding]
        for chunk in chunks:
            self.commit(chunk, random.Random(0))
        return read

    def run(self, chunks):
        for source, target, slides in self.pool.take_copies():
            cache = self._window_keys if slides else self._keys
            held = [*map(cache.get, slots_of([source], 0, BLOCK_SIZE))]
            cache.update(zip(slots_of([target], 0, BLOCK_SIZE), held, strict=True))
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

    def answer(self, prompt, max_tokens=1, **fields):
        self.scheduler.add(sequence := new_sequence(0, prompt, max_tokens, **fields))
        while not sequence.finish_reason:
            self.step()
        return sequence

    def _attend(self, cache, blocks, first, start, text):
        prefixes = [*accumulate(text, lambda before, token: hash((before, token)), initial=0)][1:]
        cache.update(zip(slots_of(blocks, start, len(text)), prefixes[start:], strict=True))
        assert [*map(cache.get, slots_of(blocks, first, len(text)))] == prefixes[first:]


def new_sequence(sequence_id, prompt, max_tokens, priority=0, group=""):
    request = Request(prompt=prompt, max_tokens=max_tokens, priority=priority)
    sharing = {"group": group, "num_shared": len(prompt) - 1} if group else {}
    return SequenceState(sequence_id, request, frozenset(), tokens=list(prompt), **sharing)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize(("window", "num_states"), [(0, 0), (45, 0), (0, 7), (1, 7)])
def test_every_sequence_reads_its_own_text_and_all_room_comes_back(seed, window, num_states):
    rng = random.Random(seed)
    max_rows, max_sequences = rng.choice([7, 40, 300]), rng.choice([3, 8])
    window_blocks = window and min(10, 1 + count_window_blocks(window, max_rows))
    model = Model(Capacity(10, window_blocks, num_states), window, max_rows, max_sequences)
    scheduler = model.scheduler
    for number in range(25):  # few different prefixes, so that many are shared
        prompt = [token for _ in range(4) for token in [rng.randrange(2)] * BLOCK_SIZE]
        prompt, num_choices = prompt[: rng.randint(1, 128)], rng.choice([1, 1, 3])
        for _ in range(num_choices):
            priority, group = rng.choice([0, 0, -1, 5]), str(number) * (num_choices > 1)
            scheduler.add(new_sequence(number, prompt, rng.randint(1, 150), priority, group))
    sequences, cancelled = [*scheduler.waiting], []
    while scheduler.waiting or scheduler.running:
        chunks = model.schedule(rng.choice([4, 50, 1000]))
        assert 0 < len(chunks) <= max_sequences
        assert sum(chunk.num_rows for chunk in chunks) <= max_rows
        model.run(chunks)
        for chunk in chunks:
            model.commit(chunk, rng)
        if rng.random() < 0.01 and (everyone := [*scheduler.running, *scheduler.waiting]):
            cancelled.append(rng.choice(everyone))
            scheduler.remove(cancelled[-1])
    assert all(one.finish_reason or one in cancelled for one in sequences)
    assert all((one.num_cached or 0) < len(one.request.prompt) for one in sequences)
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


@pytest.mark.parametrize(("capacity", "window"), [*SMALL_CACHES, (Capacity(400), 0)])
@pytest.mark.parametrize("length", [2, 30, 32, 33, 34, 41, 64, 300])
def test_later_choices_run_only_the_prompts_last_token(capacity, window, length):
    model, prompt = Model(capacity, window), [*range(2, 2 + length)]
    found = [model.answer(prompt, 70, group=group).num_cached for group in "aaab"]
    assert found[:3] == [0, length - 1, length - 1]
    assert found[3] % BLOCK_SIZE == 0  # or one client could guess another's prompt


def test_short_prompts_pass_a_long_one_which_does_not_starve():
    model, reads = Model(Capacity(400)), []
    model.scheduler.add(long := new_sequence("long", [2] * 1000, 1))
    while not long.finish_reason:
        model.scheduler.add(new_sequence(len(reads), [3 + len(reads)] * 50, 1))
        reads += model.step(prompt_rows=50)
    assert [one == "long" for one in reads[:8]] == [False, False, False, True] * 2
    assert len(reads) <= 4 * 1000 / 50


def test_a_long_prompt_that_is_mostly_cached_counts_as_short():
    model = Model(Capacity(400))
    model.answer([2] * 2000)
    model.scheduler.add(new_sequence("new", [3] * 200, 1))
    model.scheduler.add(new_sequence("cached", [2] * 2010, 1))
    assert model.step(prompt_rows=20) == ["cached"]


def test_a_lower_priority_number_goes_first_and_is_preempted_last():
    model = Model(Capacity(6), max_sequences=3)
    for name, length, priority in [("late", 10, 7), ("usual", 20, 0), ("urgent", 30, -1)]:
        model.scheduler.add(new_sequence(name, [length] * length, 150, priority))
    assert model.step() == ["urgent", "usual", "late"]
    while not model.stats.preemptions:
        model.step()
    assert [one.id for one in model.scheduler.waiting] == ["late"]


def test_a_prompt_that_needs_most_blocks_gets_them_although_short_ones_keep_coming():
    model = Model(Capacity(10))
    model.scheduler.add(long := new_sequence("long", [2] * 300, 1, priority=9))
    for number in range(200):
        model.scheduler.add(new_sequence(number, [3 + number] * 5, 20))
        model.step()
    assert long.finish_reason


def test_nor_does_one_lose_its_blocks_for_ever_to_answers_that_grow():
    model = Model(Capacity(12), is_shared=False)
    model.scheduler.add(long := new_sequence("long", [2] * 300, 1, priority=9))
    for number in range(400):
        model.scheduler.add(new_sequence(number, [3 + number] * 30, 12))
        model.step(prompt_rows=31)
    assert long.was_preempted
    assert long.finish_reason


def test_nor_does_one_wait_for_ever_for_a_place_among_the_sequences():
    model = Model(Capacity(400), max_sequences=2)
    for number in range(60):
        model.scheduler.add(new_sequence(number, [3 + number] * 25, 3))
        if number == 2:
            model.scheduler.add(long := new_sequence("long", [2] * 100, 1, priority=9))
    while not long.finish_reason:
        model.step(prompt_rows=10)
    assert len(model.scheduler.waiting) > 30


@pytest.mark.parametrize(("capacity", "window"), [*SMALL_CACHES, (Capacity(400), 0)])
@pytest.mark.parametrize("later_length", [5, 90])
def test_prompts_that_come_together_read_what_they_share_about_once(capacity, window, later_length):
    model, shared, num_steps = Model(capacity, window), [*range(2, 2002)], 1
    model.scheduler.add(first := new_sequence(0, [*shared, *[1] * 50], 1))
    model.step(prompt_rows=100)
    model.scheduler.add(later := new_sequence(1, [*shared, *[0] * later_length], 1))
    while model.step(prompt_rows=100):
        num_steps += 1
    assert num_steps <= 26
    assert first.finish_reason == later.finish_reason == "length"
    assert 1500 < first.num_cached + later.num_cached == model.stats.prefix_cache_hits <= 2000
    assert model.stats.prefix_cache_queries == 4050 + later_length
