"""The optimiser's loop. Its schedule follows the budget, so even a short run ends annealed."""

import ctypes
import logging
import time
from collections.abc import Iterator
from itertools import islice
from typing import Literal, NamedTuple

import torch
from tqdm import tqdm

from paradraft.training.batches import Batch
from paradraft.training.muon import Muon
from paradraft.training.network import DSparkNetwork
from paradraft.training.objective import score

log = logging.getLogger(__name__)

LEARNING_RATE = 4e-3
WARM_UP_STEPS = 10
DECAY_SHARE = 0.85  # of the budget, at its end
STEPS_PER_ADDED_BATCH = 150
MAX_BATCHES_PER_STEP = 6


class Budget(NamedTuple):
    amount: float
    unit: Literal["minutes", "steps"]


def fastest_dtype(device: torch.device) -> torch.dtype:
    """bf16 is several times faster than fp32 where the hardware has it, and slower where not."""
    capabilities = torch.cpu.get_capabilities()
    has_bf16 = any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
    return torch.bfloat16 if device.type == "cuda" or has_bf16 else torch.float32


def optimize(network: DSparkNetwork, batches: Iterator[Batch], budget: Budget) -> None:
    _keep_freed_memory()
    matrices = [network.fc.weight, *(p for p in network.layers.parameters() if p.ndim == 2)]
    others = [p for p in network.parameters() if not any(p is matrix for matrix in matrices)]
    muon = Muon(matrices, network.frozen.head.dtype)
    adam = torch.optim.AdamW(others, betas=(0.9, 0.98), weight_decay=0.0, fused=True)

    began, progress, num_steps, num_anchors = time.monotonic(), 0.0, 0, 0
    bar_format = "{l_bar}{bar}| [{elapsed}<{remaining}{postfix}]"
    with tqdm(desc="Training", total=1, bar_format=bar_format, mininterval=1) as bar:
        while progress < 1:
            # Early on, more steps are worth more than exact gradients.
            num_batches = min(MAX_BATCHES_PER_STEP, 2 + num_steps // STEPS_PER_ADDED_BATCH)
            step_batches = list(islice(batches, num_batches))
            loss, accepted_length = _compute_gradients(network, step_batches)

            num_steps += 1
            num_anchors += sum(len(batch.slot_positions) for batch in step_batches)
            share = min(1, num_steps / WARM_UP_STEPS, (1 - progress) / DECAY_SHARE)
            adam.param_groups[0]["lr"] = LEARNING_RATE * share
            adam.step()
            muon.step(LEARNING_RATE * share)

            figures = f"step {num_steps}, loss {loss:.3f}, accepted length {accepted_length:.2f}"
            bar.set_postfix_str(figures, refresh=False)
            spent = num_steps if budget.unit == "steps" else (time.monotonic() - began) / 60
            progress = min(1, spent / budget.amount)
            bar.update(progress - bar.n)
    log.info("Trained for %d steps, on %d anchors.", num_steps, num_anchors)


def _compute_gradients(network: DSparkNetwork, batches: list[Batch]) -> list[float]:
    """Returns the mean of each figure in the batches' scores."""
    device, dtype = network.frozen.head.device, network.frozen.head.dtype
    network.zero_grad()
    scores = []
    for batch in batches:
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            batch_score = score(network, batch)
        (batch_score.loss / len(batches)).backward()
        scores.append([figure.item() for figure in batch_score])
    if not torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0).isfinite():
        log.warning("Leaving out a step's gradients, which are not finite.")
        network.zero_grad(set_to_none=False)
    return torch.tensor(scores).mean(0).tolist()


def _keep_freed_memory() -> None:
    """glibc hands large blocks back to the system, and faulting them in again costs a fifth."""
    trim_threshold, mmap_threshold = -1, -3  # from malloc.h
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(trim_threshold, 2**30)
        mallopt(mmap_threshold, 32 * 2**20)
