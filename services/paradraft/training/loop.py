"""The optimiser's loop. Its schedule follows the budget, so even a short run ends annealed."""

import ctypes
import logging
import math
import time
from collections.abc import Callable
from functools import partial
from typing import Literal, NamedTuple, Never

import torch
from torch import Tensor
from tqdm import tqdm

from paradraft.training import copying
from paradraft.training.algorithms.network import TrainableNetwork
from paradraft.training.data.batches import Batch, Batches
from paradraft.training.objective import Score
from paradraft.training.optimizer import Optimizer
from paradraft.training.ranks import Ranks
from paradraft.training.saved_run import Progress, SavedRun

log = logging.getLogger(__name__)

LEARNING_RATE, TUNED_WIDTH = 4e-3, 576  # wider networks take a lower rate in proportion
FINE_TUNING_SHARE = 0.25  # of that rate, for a network that is already trained
WARM_UP_STEPS = 10
DECAY_SHARE = 0.85  # of the budget, at its end
STEPS_PER_ADDED_BATCH = 150
MAX_BATCHES_PER_STEP = 6

BatchSource = Callable[[int], Batch]  # by index


class Budget(NamedTuple):
    amount: float
    unit: Literal["minutes", "steps"]

    def share_spent(self, progress: Progress) -> float:
        spent = progress.steps if self.unit == "steps" else progress.seconds / 60
        return min(1, spent / self.amount)


class Loop:
    def __init__(
        self,
        network: TrainableNetwork,
        batches: BatchSource,
        ranks: Ranks,
        *,
        rate_share: float = 1,
        is_new: bool = False,
    ) -> None:
        _keep_freed_memory()
        self.optimizer = Optimizer(network)
        self._network, self._batches, self._ranks = network, batches, ranks
        self._num_guided_steps = copying.GUIDED_STEPS if is_new else 0
        width = network.config.decoder.hidden_size
        self._peak_rate = rate_share * LEARNING_RATE * min(1, TUNED_WIDTH / width)

    def step(self, progress: Progress, spent: float) -> list[float]:
        """Returns the mean of each figure in its batches' scores."""
        indices = _take_batches(progress, self._ranks)
        score = partial(self._network.score, guides_copying=progress.steps < self._num_guided_steps)
        figures = self._compute_gradients(score, indices)
        progress.steps += 1
        share = min(1, progress.steps / WARM_UP_STEPS, (1 - spent) / DECAY_SHARE)
        self.optimizer.step(self._peak_rate * share)
        return figures

    def _compute_gradients(self, score: Callable[[Batch], Score], indices: range) -> list[float]:
        trained = [value for value in self._network.parameters() if value.requires_grad]
        for value in trained:  # a batch may miss some weights, yet ranks must exchange the same
            value.grad = torch.zeros_like(value) if value.grad is None else value.grad.zero_()
        figures: list[Tensor] = []
        for batch in map(self._batches, indices):
            with self._network.autocast():
                scored = score(batch)
            (scored.loss / len(indices)).backward()
            figures.append(torch.stack(scored).detach())
        self._ranks.average([value.grad for value in trained if value.grad is not None])
        if not torch.nn.utils.clip_grad_norm_(trained, 1.0).isfinite():
            log.warning("Leaving out a step's gradients, which are not finite.")
            self._network.zero_grad(set_to_none=False)
        return torch.stack(figures).mean(0).tolist()


def optimize(
    network: TrainableNetwork,
    batches: Batches,
    budget: Budget,
    run: SavedRun,
    ranks: Ranks,
    *,
    is_new: bool,
) -> None:
    rate_share = 1 if is_new else FINE_TUNING_SHARE
    loop = Loop(network, batches.__getitem__, ranks, rate_share=rate_share, is_new=is_new)
    optimizer, progress = loop.optimizer, run.progress
    if progress.steps and ranks.is_first:
        log.info("Resuming after step %d.", progress.steps)
        run.restore(optimizer.live_tensors())
    ranks.copy_from_first(list(optimizer.live_tensors().values()))

    with _progress_bar(budget.share_spent(progress), ranks) as bar:
        while (spent := budget.share_spent(progress)) < 1:
            began = time.monotonic()
            loss, accuracy = loop.step(progress, spent)

            seconds = torch.tensor(time.monotonic() - began, device=ranks.device)
            ranks.copy_from_first([seconds])  # so that all stop at the same step
            progress.seconds += seconds.item()
            if ranks.is_first and (run.is_due or budget.share_spent(progress) == 1):
                run.save(optimizer.live_tensors())
            figures = f"step {progress.steps}, loss {loss:.3f}, first draft right {accuracy:.0%}"
            bar.set_postfix_str(figures, refresh=False)
            bar.update(budget.share_spent(progress) - spent)
    log.info("Trained for %d steps of %d batches in all.", progress.steps, progress.batches)


def _take_batches(progress: Progress, ranks: Ranks) -> range:
    """This rank's share of a step. Early on, more steps are worth more than exact gradients."""
    wanted = min(MAX_BATCHES_PER_STEP, 2 + progress.steps // STEPS_PER_ADDED_BATCH)
    first = progress.batches
    progress.batches += math.ceil(wanted / ranks.count) * ranks.count
    return range(first + ranks.index, progress.batches, ranks.count)


def _progress_bar(spent: float, ranks: Ranks) -> "tqdm[Never]":
    return tqdm(
        desc="Training",
        total=1.000001,  # the sum of its updates may round to more than one
        initial=spent,
        bar_format="{l_bar}{bar}| [{elapsed}<{remaining}{postfix}]",
        mininterval=1,
        disable=not ranks.is_first,
    )


def _keep_freed_memory() -> None:
    """glibc hands large blocks back to the system, and faulting them in again costs a fifth."""
    trim_threshold, mmap_threshold = -1, -3  # from malloc.h
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(trim_threshold, 2**30)
        mallopt(mmap_threshold, 32 * 2**20)
