"""What lies between a layer's products, in plain torch."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from paradraft.kernels.backend import BLOCK_SIZE, Span, blocks_for
from paradraft.kernels.layers import ACTIVATIONS, Memory, Operations
from paradraft.kernels.rope import Rotation
from paradraft.kernels.uploads import upload
from paradraft.models.spec import Attention

UNIT_EPSILON = 1e-6  # under the root of a recurrent query's or key's length


def add_and_norm(
    hidden: Tensor, change: Tensor | None, gain: Tensor, epsilon: float
) -> tuple[Tensor, Tensor]:
    """The sum of the two, and its RMS norm."""
    summed = hidden if change is None else hidden + change
    return summed, functional.rms_norm(summed, [len(gain)], gain, epsilon)


def place_heads(
    projected: Tensor,
    spec: Attention,
    caches: Sequence[Tensor],
    slots: Tensor,
    rotation: Rotation | None,
    gains: Tensor | None,
    epsilon: float,
) -> Tensor:
    """Norms and rotates queries and keys, caches keys and values, and returns the queries.

    `gains` has a row for the queries, and then one for any keys.
    """

    def position(heads: Tensor, part: int) -> Tensor:
        if gains is not None:
            heads = functional.rms_norm(heads, [spec.head_dim], gains[part], epsilon)
        return rotation(heads) if rotation else heads

    heads = projected.unflatten(1, (-1, spec.head_dim))
    if spec.source is None:
        own = heads[:, spec.num_heads :].split(spec.num_kv_heads, dim=1)
        keys, values = own[0], own[spec.has_values]
        if spec.norms_values:
            values = functional.rms_norm(values, [spec.head_dim], None, epsilon)
        for cache, rows in zip(caches, (position(keys, 1), values), strict=True):
            cache.flatten(0, 1).index_copy_(0, slots, rows)
    return position(heads[:, : spec.num_heads], 0)


def activate(gate_and_up: Tensor, activation: str) -> Tensor:
    """Of each row's first half, times its second half."""
    gate, up = gate_and_up.chunk(2, dim=1)
    return ACTIVATIONS[activation](gate) * up


def multiply_experts(inputs: Tensor, weights: Tensor, chosen: Tensor) -> Tensor:
    """A row for each choice of `chosen` [rows, choices], from `weights` [experts, outputs, inputs].

    `inputs` has a row for each row, or for each choice.
    """
    choices, outputs = chosen.flatten(), inputs.new_empty(chosen.numel(), weights.shape[1])
    for expert in choices.unique().tolist():
        (own,) = torch.where(choices == expert)
        outputs[own] = functional.linear(
            inputs[own // (len(choices) // len(inputs))], weights[expert]
        )
    return outputs


def attend(
    spans: Sequence[Span], queries: Tensor, keys: Tensor, values: Tensor, spec: Attention
) -> Tensor:
    attended, by_span = [], queries.split([span.num_rows for span in spans])
    for span, own_queries in zip(spans, by_span, strict=True):
        end = span.start + span.num_rows
        first_block = max(0, span.start + 1 - (spec.window or end)) // BLOCK_SIZE
        blocks = upload(span.blocks[first_block : blocks_for(end)], queries.device)
        places = torch.arange(first_block * BLOCK_SIZE, end, device=queries.device)
        distance = places[-span.num_rows :, None] - places
        visible = distance < (spec.window or end)
        if spec.causal:
            visible &= distance >= 0
        own = own_queries, *(cache[blocks].flatten(0, 1)[: len(places)] for cache in (keys, values))
        q, k, v = (heads.transpose(0, 1)[None] for heads in own)
        by_head = functional.scaled_dot_product_attention(
            q, k, v, visible, scale=spec.scale, enable_gqa=True
        )
        attended.append(by_head[0].transpose(0, 1).flatten(1))
    return torch.cat(attended)


def recur(spans: Sequence[Span], projected: Tensor, memory: Memory) -> Tensor:
    inputs = projected[:, : memory.logs.shape[2]].float().split([span.num_rows for span in spans])
    return torch.cat([_recur_span(*pair, memory) for pair in zip(spans, inputs, strict=True)])


def _recur_span(span: Span, inputs: Tensor, memory: Memory) -> Tensor:
    source, target, num_replayed, num_unsettled = span.state
    num_earlier = memory.spec.kernel_size - 1
    matrix, log = (
        torch.zeros_like(part[0]) if source is None else part[source]
        for part in (memory.matrices, memory.logs)
    )
    rows = torch.cat([log[: num_earlier + num_replayed], inputs])
    num_settled = num_replayed + len(inputs) - num_unsettled
    memory.logs[target, : len(rows) - num_settled] = rows[num_settled:]

    settled, recalled = matrix, list[Tensor]()
    for query, key, value, strength, decay in zip(*_convolve(rows, memory), strict=True):
        matrix = matrix * decay[:, None, None]
        surprise = (value - torch.einsum("hk,hkv->hv", key, matrix)) * strength[:, None]
        matrix = matrix + key[:, :, None] * surprise[:, None]
        recalled.append(torch.einsum("hk,hkv->hv", query, matrix))
        settled = matrix if len(recalled) == num_settled else settled
    memory.matrices[target] = settled
    return torch.stack(recalled[num_replayed:])


def _convolve(rows: Tensor, memory: Memory) -> tuple[Tensor, ...]:
    """For each row and value head: a query, a key, a value, a strength and a decay."""
    spec, (kernel, decay_rates, step_biases, _), _, _ = memory
    channels, strengths, steps = rows.split([spec.num_channels, *2 * [spec.num_value_heads]], 1)
    mixed = functional.silu((channels.unfold(0, spec.kernel_size, 1) * kernel.T).sum(2))
    heads = mixed[:, : -spec.value_width].unflatten(1, (2, -1, spec.key_dim))
    heads = heads * (heads.square().sum(3, keepdim=True) + UNIT_EPSILON).rsqrt()
    numbers = torch.arange(spec.num_value_heads, device=rows.device)
    group_size = spec.num_value_heads // spec.num_key_heads
    owners = numbers % spec.num_key_heads if spec.cycles_key_heads else numbers // group_size
    queries, keys = heads[:, :, owners].unbind(1)
    values = mixed[:, -spec.value_width :].unflatten(1, (-1, spec.value_dim))
    decays = (decay_rates * functional.softplus(steps[-len(mixed) :] + step_biases)).exp()
    return queries * spec.key_dim**-0.5, keys, values, strengths[-len(mixed) :].sigmoid(), decays


OPERATIONS = Operations(add_and_norm, place_heads, activate, multiply_experts)
