"""Starts a new drafter's attention on the newest context, which saves it a slow discovery.

When a query and a key are alike on RoPE's fastest pairs, their product falls with distance. The
projections have no bias to make them alike, so we fit a direction along which inputs are constant.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from paradraft.training.backbone import Attention
from paradraft.training.batches import Batch
from paradraft.training.network import DSparkNetwork

QUERY_STRENGTHS = (3.0, 1.5, 0.7)  # for each head in turn, so that some look further back
KEY_STRENGTH = 2.0
NORM_GAIN = 1.5
RIDGE = 0.3


@torch.no_grad()
def attend_to_recent_context(network: DSparkNetwork, batches: Sequence[Batch]) -> None:
    decoder = network.config.decoder
    features = torch.cat([batch.features[batch.slot_rows[:, 0]] for batch in batches])
    context = network.encode_context(features.float())
    tokens = torch.cat([batch.previous_tokens[:, 0] for batch in batches])
    tokens[::4] = network.config.mask_token
    slots = functional.rms_norm(network.frozen.embedding[tokens].float(), [decoder.hidden_size])
    ones = slots.new_ones(len(slots))
    is_slot = _fit_direction(slots, ones)
    is_context = _fit_direction(torch.cat([context, slots]), torch.cat([ones, 0 * ones]))

    num_fast_pairs, by_head = max(1, decoder.head_dim // 6), (-1, decoder.head_dim)
    for attention in (module for module in network.modules() if isinstance(module, Attention)):
        for head, rows in enumerate(attention.q_proj.weight.unflatten(0, by_head)):
            rows[:num_fast_pairs] += QUERY_STRENGTHS[head % len(QUERY_STRENGTHS)] * is_slot
        attention.k_proj.weight.unflatten(0, by_head)[:, :num_fast_pairs] += (
            KEY_STRENGTH * is_context
        )
        attention.q_norm.weight.fill_(NORM_GAIN)
        attention.k_norm.weight.fill_(NORM_GAIN)


def _fit_direction(inputs: Tensor, wanted: Tensor) -> Tensor:
    ridge = RIDGE * len(inputs) * torch.eye(inputs.shape[1], device=inputs.device)
    return torch.linalg.solve(inputs.T @ inputs + ridge, inputs.T @ wanted)
