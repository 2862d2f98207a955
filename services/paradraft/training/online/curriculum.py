"""Batches that mix recent requests with older ones and with the general answers."""

import random
from collections.abc import Sequence

import torch
from torch import Tensor

from paradraft.core.errors import UserError
from paradraft.learning.records import Record, read_record
from paradraft.learning.store import Entry, Store
from paradraft.training.algorithms.network import TrainableNetwork
from paradraft.training.data.batches import (
    ANSWERS_PER_BATCH,
    Batch,
    Example,
    choose_anchors,
    pack,
)
from paradraft.training.data.shard import Answer
from paradraft.training.online.selection import select

GENERAL_SHARE = 0.25  # of the examples, at most
OLDER_CHANCE = 0.5  # in each pass, of a request that the drafter has already learned from
MAX_MISSES = 20  # records in a row that cannot be read


class Curriculum:
    """A busy server may replace the whole store during one run, so it draws from what is there."""

    def __init__(self, store: Store, layers: Sequence[int], learned_until: int) -> None:
        """`layers` are the drafter's, and then the model's last."""
        self._store, self._layers, self._learned_until = store, layers, learned_until
        self._rng = random.Random(learned_until)
        self._unreadable: set[Entry] = set()
        self._pending: list[Entry] = []
        self.selection = select(store, layers)
        self._entries = [*self.selection.taught, *self.selection.general]
        self._rng.shuffle(self._entries)

    @property
    def tokens_per_pass(self) -> float:
        return sum(self._chance_of(entry) * entry.num_generated for entry in self.selection.taught)

    def read_answers(self) -> list[Answer]:
        paths = map(self._store.path_of, self._entries)
        records = (read_record(path, with_states=False) for path in paths)
        return [Answer(i, *record[:2]) for i, record in enumerate(records) if record]

    def read_states(self, answer: Answer) -> Tensor:
        """No rows, if it is gone."""
        record = self.read(self._entries[answer.key])
        return record.states if record else torch.empty(0, len(self._layers), 0)

    def read(self, entry: Entry) -> Record | None:
        if not (record := read_record(self._store.path_of(entry))):
            return None
        columns = [entry.layers.index(layer) for layer in self._layers]
        return record._replace(states=record.states[:, columns])

    def draw(self, network: TrainableNetwork) -> Batch:
        examples = []
        for record in (self._next_record() for _ in range(ANSWERS_PER_BATCH)):
            anchors = choose_anchors(Answer(0, *record[:2]), network.config, self._rng)
            examples.append(Example(record.tokens, record.states, anchors))
        return pack(examples, network.config, network.frozen.head.device)

    def _next_record(self) -> Record:
        for _ in range(MAX_MISSES):
            self._pending = self._pending or self._plan_epoch()
            if record := self.read(entry := self._pending.pop()):
                return record
            self._unreadable.add(entry)
            self._pending = []
        raise UserError("The recorded requests cannot be read.")

    def _plan_epoch(self) -> list[Entry]:
        taught, _, general = (
            [entry for entry in entries if entry not in self._unreadable]
            for entries in select(self._store, self._layers)
        )
        if not taught:
            raise UserError("The recorded requests are gone.")
        epoch = [entry for entry in taught if self._rng.random() < self._chance_of(entry)] or taught
        num_general = round(len(epoch) * GENERAL_SHARE / (1 - GENERAL_SHARE))
        epoch += self._rng.sample(general, min(num_general, len(general)))
        self._rng.shuffle(epoch)
        return epoch

    def _chance_of(self, entry: Entry) -> float:
        return 1 if entry.time > self._learned_until else OLDER_CHANCE
