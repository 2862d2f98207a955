"""Starts a new drafter's attention where it would otherwise take long to arrive.

Some heads are to copy tokens, so their values and outputs start as a code and its reading. The
others look at the newest context: when a query and a key are alike on RoPE's fastest pairs, their
product falls with distance. No bias makes them alike, so we fit a direction in which inputs agree.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn import functional

from paradraft.drafter.config import DrafterConfig
from paradraft.training.algorithms.network import TrainableNetwork
from paradraft.training.copying import count_copying_heads, lag_of
from paradraft.training.data.batches import Batch

NUM_BATCHES, NUM_BATCHES_FOR_RECENCY = 16, 4
QUERY_STRENGTHS = (3.0, 1.5, 3.0, 1.5, 0.7, 3.0)  # by head, so that some look further back
KEY_STRENGTH = 2.0
NORM_GAIN = 1.5
CODE_STRENGTH = 0.8  # among the projected features
COPY_STRENGTH = 1.0
RECENCY_RIDGE, CODE_RIDGE = 0.3, 0.03


@torch.no_grad()
def give_head_start(network: TrainableNetwork, batch_at: Callable[[int], Batch]) -> None:
    batches = list(map(batch_at, range(NUM_BATCHES)))
    _copy_what_is_attended(network, batches)
    _attend_to_recent_context(network, batches[:NUM_BATCHES_FOR_RECENCY])


def _copy_what_is_attended(network: TrainableNetwork, batches: Sequence[Batch]) -> None:
    config = network.config
    decoder = config.decoder
    size = min(count_copying_heads(config) * decoder.head_dim, decoder.hidden_size // 3)
    codes, reading = _code_tokens(network.frozen.head, size)
    anchors = torch.cat([batch.next_tokens[batch.last_rows] for batch in batches])
    wanted = functional.pad(codes, (0, 0, 1, 0))[network.column_of_token[anchors] + 1]
    lags = [lag_of(config, depth) for depth in range(decoder.num_layers)]

    if any(lags):  # such a layer has only the features to read a token from
        features = [batch.features[batch.last_rows + 1] for batch in batches]
        scaled = torch.cat(features).float() * network.frozen.feature_scales
        network.fc.weight[:size] = CODE_STRENGTH * _fit(scaled, wanted, CODE_RIDGE).T
    for layer, lag in zip(network.layers, lags, strict=True):
        attention, inputs = layer.self_attn, []
        for batch in batches:
            with _recording(attention.v_proj) as seen, network.autocast():
                network.read_context(batch)
            inputs.append(seen[0][batch.last_rows + lag])  # the rows that hold the anchors
        attention.v_proj.weight[:size] = _fit(torch.cat(inputs), wanted, CODE_RIDGE).T
        attention.o_proj.weight[:, :size] = COPY_STRENGTH * reading


def _code_tokens(head: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """A short code for each row, and the matrix that turns one into a vote for its row."""
    centred = head.float() - head.float().mean(0)
    variances, axes = torch.linalg.eigh(centred.T @ centred)
    whitening = (axes * (variances + 1e-3 * variances.mean()).rsqrt()).nan_to_num(0, 0, 0)
    whitening = whitening.flip(1)[:, :size]
    codes = functional.normalize(centred @ whitening) * size**0.5
    return codes, whitening / whitening.norm(dim=0).mean().clamp(min=1e-12)


def _attend_to_recent_context(network: TrainableNetwork, batches: Sequence[Batch]) -> None:
    head_dim = network.config.decoder.head_dim
    num_fast_pairs, by_head = max(1, head_dim // 6), (-1, head_dim)
    for layer in network.layers:
        attention = layer.self_attn
        queries, keys, is_known = [], [], []
        for batch in batches:
            with (
                _recording(attention.q_proj) as query_inputs,
                _recording(attention.k_proj) as key_inputs,
                network.autocast(),
            ):
                list(network(batch))
            context, *slots = key_inputs
            queries += query_inputs
            keys += [context[batch.last_rows], *slots]
            is_known.append(context.new_ones(len(batch.last_rows)))
            is_known += [
                rows.new_full([len(rows)], _is_known(network.config, slot))
                for slot, rows in enumerate(slots)
            ]
        stacked = torch.cat(queries)
        is_query = _fit(stacked, stacked.new_ones(len(stacked)), RECENCY_RIDGE)
        is_key = _fit(torch.cat(keys), torch.cat(is_known), RECENCY_RIDGE)

        heads = attention.q_proj.weight.unflatten(0, by_head)
        for head, rows in enumerate(heads[count_copying_heads(network.config) :]):
            rows[:num_fast_pairs] += QUERY_STRENGTHS[head % len(QUERY_STRENGTHS)] * is_query
        attention.k_proj.weight.unflatten(0, by_head)[:, :num_fast_pairs] += KEY_STRENGTH * is_key
        for gain in [*attention.q_norm.parameters(), *attention.k_norm.parameters()]:
            gain.fill_(NORM_GAIN)


def _is_known(config: DrafterConfig, slot: int) -> bool:
    """Whether it holds a real token that is not already in the residual stream."""
    return config.algorithm == "eagle3" or (not config.is_eagle and slot < config.num_idle_slots)


@contextmanager
def _recording(module: nn.Module) -> Iterator[list[Tensor]]:
    """What it is given, call by call."""
    seen: list[Tensor] = []
    with module.register_forward_pre_hook(lambda _, args: seen.append(args[0].float())):
        yield seen


def _fit(inputs: Tensor, wanted: Tensor, ridge: float) -> Tensor:
    """The linear map from `inputs` that comes nearest to `wanted`."""
    moments = inputs.T @ inputs
    moments.diagonal().add_(ridge * len(inputs))
    return torch.linalg.solve(moments, inputs.T @ wanted)
