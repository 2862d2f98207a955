"""Makes a confidence head's chances true of real rounds.

Positions are fitted in order, each so that the product of the chances up to it foretells whether a
draft survives that far.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from paradraft.training.evaluation import Round

MIN_ROUNDS = 50
NUM_BINS = 10
_GRID = torch.cartesian_prod(2 ** torch.linspace(-2, 2, 17), torch.linspace(-3, 3, 49))


class Fit(NamedTuple):
    by_position: list[tuple[float, float]]  # a slope and an offset for the logit
    error_before: float  # the expected calibration error, on prompts that the fit never saw
    error_after: float


def fit_confidences(rounds_by_prompt: Sequence[Sequence[Round]], num_drafts: int) -> Fit | None:
    """Fits on every second prompt, and checks on the others. None when there are too few rounds."""
    fitted, checked = (
        [one for rounds in half for one in rounds if len(one.confidences) == num_drafts]
        for half in (rounds_by_prompt[::2], rounds_by_prompt[1::2])
    )
    if min(len(fitted), len(checked)) < MIN_ROUNDS:
        return None
    slopes, offsets = _search(*_as_tensors(fitted)).unbind(1)
    logits, survived = _as_tensors(checked)
    return Fit(
        list(zip(slopes.tolist(), offsets.tolist(), strict=True)),
        _calibration_error(logits, survived),
        _calibration_error(logits * slopes + offsets, survived),
    )


def _as_tensors(rounds: Sequence[Round]) -> tuple[Tensor, Tensor]:
    """Each draft's logit, and whether it was accepted."""
    logits = torch.tensor([one.confidences for one in rounds]).logit(eps=1e-6)
    num_accepted = torch.tensor([one.num_accepted for one in rounds])
    return logits, (torch.arange(logits.shape[1]) < num_accepted[:, None]).float()


def _search(logits: Tensor, survived: Tensor) -> Tensor:
    """By squared error, because a constant guess would minimise the calibration error."""
    slopes, offsets = _GRID[:, :1], _GRID[:, 1:]
    survival, best = torch.ones(len(logits)), []
    for position_logits, outcomes in zip(logits.T, survived.T, strict=True):
        candidates = survival * (position_logits * slopes + offsets).sigmoid()
        best.append((candidates - outcomes).square().mean(1).argmin())
        survival = candidates[best[-1]]
    return _GRID[torch.stack(best)]


def _calibration_error(logits: Tensor, survived: Tensor) -> float:
    survival = logits.sigmoid().cumprod(1).flatten()
    bins = (survival * NUM_BINS).long().clamp(max=NUM_BINS - 1)
    return bins.bincount(survival - survived.flatten()).abs().sum().item() / len(survival)
