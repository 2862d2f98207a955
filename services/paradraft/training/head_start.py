"""Starts a new drafter's attention on the newest context, which saves it a slow discovery.

When a query and a key are alike on RoPE's fastest pairs, their product falls with distance. The
projections have no bias to make them alike, so we fit a direction along which inputs are constant.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from paradraft.drafter.config import DrafterConfig
from paradraft.training.algorithms.network import TrainableNetwork
from paradraft.training.data.batches import Batch

BATCHES_FOR_HEAD_START = 4
QUERY_STRENGTHS = (3.0, 1.5, 0.7)  # for each head in turn, so that some look further back
KEY_STRENGTH = 2.0
NORM_GAIN = 1.5
RIDGE = 0.3


@torch.no_grad()
def attend_to_recent_context(network: TrainableNetwork, batches: Sequence[Batch]) -> None:
    head_dim = network.config.decoder.head_dim
    num_fast_pairs, by_head = max(1, head_dim // 6), (-1, head_dim)
    for layer in network.layers:
        attention = layer.self_attn
        queries, keys, is_known = [], [], []
        for batch in batches:
            query_inputs, (context, *slots) = _inputs_of(
                [attention.q_proj, attention.k_proj], network, batch
            )
            queries += query_inputs
            keys += [context[batch.last_rows], *slots]
            is_known.append(context.new_ones(len(batch.last_rows)))
            is_known += [
                rows.new_full([len(rows)], _is_known(network.config, slot))
                for slot, rows in enumerate(slots)
            ]
        stacked = torch.cat(queries)
        is_query = _fit_direction(stacked, stacked.new_ones(len(stacked)))
        is_key = _fit_direction(torch.cat(keys), torch.cat(is_known))

        for head, rows in enumerate(attention.q_proj.weight.unflatten(0, by_head)):
            rows[:num_fast_pairs] += QUERY_STRENGTHS[head % len(QUERY_STRENGTHS)] * is_query
        attention.k_proj.weight.unflatten(0, by_head)[:, :num_fast_pairs] += KEY_STRENGTH * is_key
        for gain in [*attention.q_norm.parameters(), *attention.k_norm.parameters()]:
            gain.fill_(NORM_GAIN)


def _is_known(config: DrafterConfig, slot: int) -> bool:
    """Whether it holds a real token that is not already in the residual stream."""
    return config.algorithm == "eagle3" or (not config.is_eagle and slot < config.num_idle_slots)


def _inputs_of(
    modules: list[nn.Module], network: TrainableNetwork, batch: Batch
) -> list[list[Tensor]]:
    """What each module is given, call by call, in one pass."""
    seen: dict[nn.Module, list[Tensor]] = {module: [] for module in modules}
    hooks = [
        module.register_forward_pre_hook(lambda called, args: seen[called].append(args[0].float()))
        for module in modules
    ]
    with network.autocast():
        list(network(batch))
    for hook in hooks:
        hook.remove()
    return list(seen.values())


def _fit_direction(inputs: Tensor, wanted: Tensor) -> Tensor:
    ridge = RIDGE * len(inputs) * torch.eye(inputs.shape[1], device=inputs.device)
    return torch.linalg.solve(inputs.T @ inputs + ridge, inputs.T @ wanted)
