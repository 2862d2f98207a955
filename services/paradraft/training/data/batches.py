"""Training batches: several answers packed end to end, each with a random run of anchors.

An anchor is a generated token from which a round could start. It stands for a chain of drafts.
"""

import random
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from paradraft.drafter.config import DrafterConfig
from paradraft.training.data.shard import Answer

ANSWERS_PER_BATCH = 4
MAX_ANCHORS = 128  # of an answer. More would share the context's cost, fewer vary a batch more


class Example(NamedTuple):
    tokens: Tensor
    states: Tensor  # [tokens - 1, taps, hidden_size]; the last tap is the verifier's last layer
    anchors: list[int]


class Rows(NamedTuple):
    """Where some rows of a pass stand."""

    anchors: Tensor  # a row sees the context before its anchor, and the other rows of that anchor
    positions: Tensor
    offsets: range  # of each anchor's rows from it, which stand together
    sizes: list[int]  # by answer


class Batch(NamedTuple):
    features: Tensor  # [context rows, taps * hidden_size]
    final_states: Tensor  # [context rows, hidden_size]
    next_tokens: Tensor  # [context rows]
    positions: Tensor  # [context rows]
    last_rows: Tensor  # [anchors]: the context row before each
    draft_rows: Tensor  # [anchors, drafts]: whose final state and next token a draft should match
    has_draft: Tensor  # [anchors, drafts]: false for drafts that lie past the end
    answers: Tensor  # [anchors]: the place of each one's answer in the batch
    rows_by_answer: list[int]

    @property
    def context(self) -> Rows:
        return Rows(self.positions + 1, self.positions, range(-1, 0), self.rows_by_answer)

    def chain_rows(self, chains: Tensor, offset: int, count: int = 1) -> Rows:
        """`count` of each from `offset` on. `chains` are ascending indices of anchors."""
        sizes = count * self.answers[chains].bincount(minlength=len(self.rows_by_answer))
        anchors, offsets = self.positions[self.last_rows[chains]] + 1, range(offset, offset + count)
        positions = anchors[:, None] + torch.arange(offset, offsets.stop, device=chains.device)
        return Rows(anchors.repeat_interleave(count), positions.flatten(), offsets, sizes.tolist())

    def last_rows_by_answer(self, chains: Tensor) -> list[Tensor]:
        """Each counted from the first row of its own answer."""
        parts = self.last_rows[chains].split(self.chain_rows(chains, 0).sizes)
        return list(map(torch.sub, parts, accumulate(self.rows_by_answer, initial=0)))


class Batches:
    """Endless, and always the same at each index, so that ranks share them and runs resume."""

    def __init__(
        self,
        answers: Sequence[Answer],
        read_states: Callable[[Answer], Tensor],
        config: DrafterConfig,
        device: torch.device,
    ) -> None:
        self._answers = answers
        self._read_states = read_states
        self._config = config
        self._device = device
        self._epoch, self._order = -1, list[Answer]()

    def __getitem__(self, index: int) -> Batch:
        first = index * ANSWERS_PER_BATCH
        examples = list(map(self._example, range(first, first + ANSWERS_PER_BATCH)))
        return pack(examples, self._config, self._device)

    def _example(self, index: int) -> Example:
        epoch, place = divmod(index, len(self._answers))
        if epoch != self._epoch:
            self._epoch = epoch
            self._order = random.Random(epoch).sample(self._answers, len(self._answers))
        answer = self._order[place]
        anchors = choose_anchors(answer, self._config, random.Random(index))
        return Example(answer.tokens, self._read_states(answer), anchors)


def choose_anchors(answer: Answer, config: DrafterConfig, rng: random.Random) -> list[int]:
    """A run, since neighbours share their context. The last overlaps the one before, to be full."""
    most = MAX_ANCHORS if config.is_causal else MAX_ANCHORS // 2  # whole blocks take more memory
    possible = possible_anchors(answer)
    start = max(0, min(rng.randrange(0, len(possible), most), len(possible) - most))
    return [*possible[start : start + most]]


def possible_anchors(answer: Answer) -> range:
    """Generated tokens that another follows."""
    return range(answer.num_prompt_tokens, len(answer.tokens) - 1)


def pack(examples: Sequence[Example], config: DrafterConfig, device: torch.device) -> Batch:
    columns, rows_by_answer = [], list[int]()
    offsets = torch.arange(config.num_drafts)
    for number, (tokens, states, chosen) in enumerate(examples):
        start = max(0, min(chosen) - config.max_context)  # no anchor sees further back
        end = min(len(states), max(chosen) + config.num_drafts)
        anchors = torch.tensor(chosen)
        positions = anchors[:, None] + offsets
        row_of_position_zero = sum(rows_by_answer) - start
        columns.append(
            (
                states[start:end, : len(config.tap_layers)].flatten(1),
                states[start:end, -1],
                tokens[start + 1 : end + 1],
                torch.arange(start, end),
                row_of_position_zero + anchors - 1,
                row_of_position_zero + positions.clamp(max=end - 1),
                positions < end,
                torch.full_like(anchors, number),
            )
        )
        rows_by_answer.append(end - start)
    tensors = [torch.cat(column).to(device) for column in zip(*columns, strict=True)]
    return Batch._make([*tensors, rows_by_answer])
