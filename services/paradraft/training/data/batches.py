"""Training batches: several answers packed end to end, each with a random choice of anchors.

An anchor is a generated token from which a round could start. It stands for a chain of drafts.
"""

import random
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from paradraft.drafter.config import DrafterConfig
from paradraft.training.data.shard import Answer

ANSWERS_PER_BATCH = 4

Chains = dict[int, int]  # for each anchor's position, how many of its drafts are trained
ChooseChains = Callable[[range, random.Random], Chains]


class Example(NamedTuple):
    tokens: Tensor
    states: Tensor  # [tokens - 1, taps, hidden_size]; the last tap is the verifier's last layer
    chains: Chains


class Rows(NamedTuple):
    """Where some rows of a pass stand."""

    positions: Tensor
    anchors: Tensor  # a row sees the context before its anchor, and the other rows of that anchor
    sizes: list[int]  # by answer


class Batch(NamedTuple):
    features: Tensor  # [context rows, taps * hidden_size]
    final_states: Tensor  # [context rows, hidden_size]
    next_tokens: Tensor  # [context rows]
    positions: Tensor  # [context rows]
    last_rows: Tensor  # [anchors]: the context row before each
    draft_rows: Tensor  # [anchors, drafts]: whose final state and next token a draft should match
    kept: Tensor  # [anchors, drafts]: false for drafts that are dropped or lie past the end
    rows_by_answer: list[int]
    anchors_by_answer: list[int]

    @property
    def context(self) -> Rows:
        return Rows(self.positions, self.positions + 1, self.rows_by_answer)

    @property
    def previous_tokens(self) -> Tensor:
        """[anchors, drafts]: the anchor, and then the true token before each further draft."""
        return self.next_tokens[self.draft_rows - 1]

    def chain_rows(self, offsets: Sequence[int], kept: Tensor | None = None) -> Rows:
        """Rows at `offsets` from each anchor in turn, or those of them that are `kept`."""
        anchors = (self.positions[self.last_rows, None] + 1).expand(-1, len(offsets))
        positions = anchors + anchors.new_tensor(offsets)
        if kept is None:
            sizes = [count * len(offsets) for count in self.anchors_by_answer]
            return Rows(positions.flatten(), anchors.flatten(), sizes)
        sizes = [int(part.sum()) for part in kept.split(self.anchors_by_answer)]
        return Rows(positions[kept], anchors[kept], sizes)


class Batches:
    """Endless, and always the same at each index, so that ranks share them and runs resume."""

    def __init__(
        self,
        answers: Sequence[Answer],
        read_states: Callable[[Answer], Tensor],
        choose_chains: ChooseChains,
        config: DrafterConfig,
        device: torch.device,
    ) -> None:
        self._answers = answers
        self._read_states = read_states
        self._choose_chains = choose_chains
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
        chains = self._choose_chains(possible_anchors(answer), random.Random(index))
        return Example(answer.tokens, self._read_states(answer), chains)


def possible_anchors(answer: Answer) -> range:
    """Generated tokens that another follows."""
    return range(answer.num_prompt_tokens, len(answer.tokens) - 1)


def pack(examples: Sequence[Example], config: DrafterConfig, device: torch.device) -> Batch:
    columns, rows_by_answer = [], list[int]()
    offsets = torch.arange(config.num_drafts)
    for tokens, states, chains in examples:
        start = max(0, min(chains) - config.max_context)  # no anchor sees further back
        end = min(len(states), max(chains) + config.num_drafts)
        anchors, lengths = torch.tensor([*chains.items()]).unbind(1)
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
                (positions < end) & (offsets < lengths[:, None]),
            )
        )
        rows_by_answer.append(end - start)
    tensors = [torch.cat(column).to(device) for column in zip(*columns, strict=True)]
    return Batch._make([*tensors, rows_by_answer, [len(example.chains) for example in examples]])
