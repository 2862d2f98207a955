"""Training batches: several answers packed end to end, each with a random choice of anchors."""

import random
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from paradraft.training.answer_store import Answer

ANCHORS_PER_ANSWER = 64  # more would share the context's cost, fewer would vary a batch more
ANCHORS_PER_BATCH = 256


class Batch(NamedTuple):
    features: Tensor  # [rows, taps * hidden_size]
    final_states: Tensor  # [rows, hidden_size]
    row_positions: Tensor  # [rows]
    slot_positions: Tensor  # [anchors, block_size], as are the next four
    slot_rows: Tensor  # whose final state says what the slot should predict
    previous_tokens: Tensor  # the first is the anchor
    target_tokens: Tensor
    in_answer: Tensor  # false for slots past the end
    rows_by_answer: list[int]
    anchors_by_answer: list[int]


def endless_batches(
    answers: Sequence[Answer], block_size: int, device: torch.device
) -> Iterator[Batch]:
    rng = random.Random(0)
    chosen: list[tuple[Answer, list[int]]] = []
    while True:
        for answer in rng.sample(answers, len(answers)):
            positions = possible_anchors(answer)
            chosen.append((answer, rng.sample(positions, min(len(positions), ANCHORS_PER_ANSWER))))
            if sum(len(anchors) for _, anchors in chosen) >= ANCHORS_PER_BATCH:
                yield pack(chosen, block_size, device)
                chosen = []


def possible_anchors(answer: Answer) -> range:
    """Generated tokens that another follows."""
    return range(answer.num_prompt_tokens, len(answer.tokens) - 1)


def pack(
    chosen: Sequence[tuple[Answer, list[int]]], block_size: int, device: torch.device
) -> Batch:
    columns = []
    first_row = 0
    for answer, anchors in chosen:
        num_rows = len(answer.states)
        positions = torch.tensor(anchors)[:, None] + torch.arange(block_size)
        rows = positions.clamp(max=num_rows - 1)
        columns.append(
            (
                answer.states[:, :-1].flatten(1),
                answer.states[:, -1],
                torch.arange(num_rows),
                positions,
                first_row + rows,
                answer.tokens[rows],
                answer.tokens[rows + 1],
                positions < num_rows,
            )
        )
        first_row += num_rows
    tensors = [torch.cat(column).to(device) for column in zip(*columns, strict=True)]
    rows_by_answer = [len(answer.states) for answer, _ in chosen]
    return Batch._make([*tensors, rows_by_answer, [len(anchors) for _, anchors in chosen]])
