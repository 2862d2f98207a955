"""How likely the verifier is to draw the token that the drafter has drawn."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from paradraft.core.sampling import Draw
from paradraft.kernels.reference.sampling import gumbel_noise

NUM_RIVALS = 8
# The closer two models are, the smaller the lead that holds in both.
SHARPNESS_OF_A_SIBLING, SHARPNESS_OF_A_COPY = 1.1, 2.2  # fitted to SmolLM2-1.7B's answers


def rate_draws(
    logits: Tensor, drawn: Tensor, draws: Sequence[Draw], sharpness: float
) -> list[float]:
    """By its lead once the noise is in the logits, since the verifier has the same noise."""
    columns = torch.cat([drawn[:, None].long(), logits.topk(NUM_RIVALS).indices], dim=1)
    rows = zip(columns.cpu(), logits.gather(1, columns).float().cpu(), draws, strict=True)
    return [_rate(*row, sharpness) for row in rows]


def _rate(tokens: Tensor, logits: Tensor, draw: Draw, sharpness: float) -> float:
    if draw.temperature and draw.top_k != 1:
        logits = logits + draw.temperature * gumbel_noise(tokens, draw)
    own, *scores = logits.tolist()
    # One that scores higher was cut off. The drawn token may be among them itself.
    return 1 / (1 + sum(math.exp(sharpness * (score - own)) for score in scores if score < own))
