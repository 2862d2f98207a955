"""Changes many rows of logits at once, as their requests' rules demand. It awaits no result."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from paradraft.kernels.uploads import upload

_BITS = [128 >> place for place in range(8)]


class Edit(NamedTuple):
    tokens: list[int] | NDArray[np.int64]
    amounts: ArrayLike  # one for each, or one for all


NO_EDIT = Edit([], 0)


class Steering(NamedTuple):
    """What happens to one row, in this order."""

    bias: Edit  # is added
    repetition: Edit  # divides a positive logit, and multiplies a negative one
    penalty: Edit  # is subtracted
    ban: Edit  # is added
    forbidden: NDArray[np.bool_] | None


def steer(logits: Tensor, steerings: Mapping[int, Steering]) -> Tensor:
    """A copy in fp32, with those rows changed."""
    scores = logits.to(torch.float32, copy=True)
    flat, rows = scores.view(-1), list(steerings)
    *edits, masks = zip(*steerings.values(), strict=True)
    bias, repetition, penalty, ban = (_place(scores, rows, own) for own in edits)
    if bias:
        flat.index_add_(0, *bias)
    if repetition:
        places, factors = repetition
        values = flat.index_select(0, places)
        flat.index_copy_(0, places, torch.where(values > 0, values / factors, values * factors))
    if penalty:
        flat.index_add_(0, *penalty, alpha=-1)
    if ban:
        flat.index_add_(0, *ban)
    if masked := {row: mask for row, mask in zip(rows, masks, strict=True) if mask is not None}:
        scores.masked_fill_(_place_masks(scores, masked), -torch.inf)
    return scores


def _place(
    scores: Tensor, rows: list[int], edits: tuple[Edit, ...]
) -> tuple[Tensor, Tensor] | None:
    """Places in the flattened scores, and their amounts."""
    if not any(len(edit.tokens) for edit in edits):
        return None
    width, device = scores.shape[1], scores.device
    places = [
        row * width + np.array(e.tokens, np.int64) for row, e in zip(rows, edits, strict=True)
    ]
    amounts = [np.broadcast_to(edit.amounts, len(edit.tokens)) for edit in edits]
    return upload(np.concatenate(places), device), upload(
        np.concatenate(amounts), device, scores.dtype
    )


def _place_masks(scores: Tensor, masks: Mapping[int, NDArray[np.bool_]]) -> Tensor:
    """They travel as bits, since a step's masks may cover tens of millions of logits."""
    (num_rows, width), device = scores.shape, scores.device
    packed = np.zeros((num_rows, -(-width // 8), 1), np.uint8)
    for row, mask in masks.items():
        packed[row, :, 0] = np.packbits(mask)
    bits = upload(packed, device, torch.uint8) & upload(_BITS, device, torch.uint8)
    return bits.flatten(1)[:, :width].bool()
