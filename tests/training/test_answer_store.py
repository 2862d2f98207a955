"""Answers and hidden states on disk."""

import shutil
from pathlib import Path

import psutil
import pytest
import torch

from paradraft.core.errors import UserError
from paradraft.training.data.answer_store import AnswerStore, Manifest
from paradraft.training.data.shard import Answer

MANIFEST = Manifest("0123456789abcdef", max_tokens=8, layers_fingerprint="base")
ANSWER_BYTES = 4 * 2 * 500 * 2


def states_of(key):
    return torch.randn(4, 2, 500, generator=torch.manual_seed(key)).bfloat16()


def fill(store, keys):
    for key in keys:
        store.add(Answer(key, 2, torch.arange(5) + key), states_of(key))
    store.flush()
    return store


def keys_with_states(store):
    found = {key: store.read_states(answer) for key, answer in store.answers.items()}
    assert all(states.equal(states_of(key)) for key, states in found.items() if states is not None)
    return {key for key in found if found[key] is not None}


def test_a_store_of_version_1_opens_whole_and_grows(tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "data" / "answers-v1", tmp_path, dirs_exist_ok=True)
    fill(AnswerStore(tmp_path, MANIFEST, [2, 4], None), [20])
    store = AnswerStore(tmp_path, MANIFEST, [1, 4], None)
    assert store.answers.keys() == {11, 12, 13, 20}
    for key in (11, 12, 13):
        answer, num_rows = store.answers[key], key - 7
        assert (answer.num_prompt_tokens, answer.tokens.tolist()) == (2, [*range(key, 2 * key - 6)])
        expected = (torch.arange(num_rows * 6).view(num_rows, 3, 2) + key)[:, [0, 2]]
        assert store.read_states(answer).tolist() == expected.tolist()
    assert not store.has_states(store.answers[20])


def test_two_runs_share_answers_and_one_limit(tmp_path):
    first, second = (AnswerStore(tmp_path, MANIFEST, [1, 4], 5 * ANSWER_BYTES) for _ in range(2))
    fill(first, range(3))
    fill(second, range(3, 9))
    first.refresh()
    assert (len(first.answers), keys_with_states(first)) == (9, set(range(5)))
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) < 5.5 * ANSWER_BYTES


def test_a_lower_limit_deletes_other_layers_states_first_and_no_answer(tmp_path):
    other = fill(AnswerStore(tmp_path, MANIFEST, [2, 4], None), range(3))
    fill(AnswerStore(tmp_path, MANIFEST, [1, 4], None), range(3, 6))
    store = AnswerStore(tmp_path, MANIFEST, [1, 4], 4 * ANSWER_BYTES)
    assert (len(store.answers), keys_with_states(store)) == (6, {3, 4, 5})
    assert keys_with_states(other) == set()
    store = AnswerStore(tmp_path, MANIFEST, [1, 4], 0)
    assert (len(store.answers), keys_with_states(store)) == (6, set())
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) < ANSWER_BYTES


def test_what_another_run_stored_meanwhile_is_not_stored_again(tmp_path):
    first, second = (AnswerStore(tmp_path, MANIFEST, [1, 4], None) for _ in range(2))
    fill(first, range(3))
    second.add(Answer(0, 2, torch.arange(5) + 99), states_of(99))
    fill(second, range(1, 4))
    assert keys_with_states(second) == set(range(4))
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) < 4.5 * ANSWER_BYTES


def test_other_layers_states_make_room_for_those_that_are_needed(tmp_path):
    fill(AnswerStore(tmp_path, MANIFEST, [2, 4], None), range(3))
    store = fill(AnswerStore(tmp_path, MANIFEST, [1, 4], 4 * ANSWER_BYTES), [3])
    store.make_room(9 * ANSWER_BYTES)
    assert keys_with_states(fill(store, range(3))) == set(range(4))


def test_reading_leaves_no_shard_in_memory(tmp_path):
    store = fill(AnswerStore(tmp_path, MANIFEST, [1, 4], None), range(3))
    states = [store.read_states(answer) for answer in store.answers.values()]
    assert states[2].equal(states_of(2))
    assert not [region for region in psutil.Process().memory_maps() if str(tmp_path) in region.path]


@pytest.mark.parametrize(
    "changes",
    [{"model_fingerprint": "another"}, {"max_tokens": 9}, {"layers_fingerprint": "tuned"}],
)
def test_answers_made_in_another_way_are_refused(tmp_path, changes):
    AnswerStore(tmp_path, MANIFEST, [1, 4], None)
    with pytest.raises(UserError, match=min(changes)):
        AnswerStore(tmp_path, MANIFEST._replace(**changes), [1, 4], None)


def test_a_damaged_shard_is_named(tmp_path):
    fill(AnswerStore(tmp_path, MANIFEST, [1, 4], None), range(3))
    (shard,) = tmp_path.glob("answers-*")
    shard.write_bytes(shard.read_bytes()[:-9])
    with pytest.raises(UserError, match=shard.name):
        AnswerStore(tmp_path, MANIFEST, [1, 4], None)
