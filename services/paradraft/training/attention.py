"""Attention for training: a row sees its answer's context, and the other slots of its own chain.

The two are scored apart, so no work goes to the slots of other chains.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from paradraft.kernels.rope import rotation
from paradraft.models import spec
from paradraft.models.spec import ModelSpec
from paradraft.training.data.batches import Rows
from paradraft.training.modules import Linear, RMSNorm


class Context(NamedTuple):
    """Of one answer."""

    keys: Tensor  # [kv heads, rows, head_dim]
    values: Tensor
    positions: Tensor


class Slots(NamedTuple):
    """The rows that each chain has run, at the same offsets from its anchor."""

    keys: Tensor  # [kv heads, chains, offsets, head_dim]
    values: Tensor
    offsets: range


@dataclass
class Memory:
    """Of one layer."""

    contexts: list[Context]
    slots: Slots | None = None
    # Of the last call, on each answer's context: [kv heads, rows, heads of each, context rows]
    latest_weights: Sequence[Tensor] = ()

    def keep(self, chains: Tensor) -> None:
        if self.slots:
            keys, values, offsets = self.slots
            self.slots = Slots(
                keys.index_select(1, chains), values.index_select(1, chains), offsets
            )

    def narrow_weights(self, rows_by_answer: Sequence[Tensor]) -> None:
        parts = zip(self.latest_weights, rows_by_answer, strict=True)
        self.latest_weights = [weights.index_select(1, rows) for weights, rows in parts]


class Attention(nn.Module):
    def __init__(self, config: ModelSpec, mask: spec.Attention, width: int) -> None:
        super().__init__()
        self._config = config
        self._mask = mask
        head_dim, bias = config.head_dim, "q_proj" in config.biased_projections
        self.q_proj = Linear(width, config.num_heads * head_dim, bias)
        self.k_proj = Linear(width, config.num_kv_heads * head_dim, bias)
        self.v_proj = Linear(width, config.num_kv_heads * head_dim, bias)
        self.o_proj = Linear(config.num_heads * head_dim, config.hidden_size, bias)
        self.q_norm, self.k_norm = (
            RMSNorm(head_dim, config.norm_epsilon) if config.has_qk_norms else nn.Identity()
            for _ in range(2)
        )

    def remember_context(self, inputs: Tensor, rows: Rows) -> Memory:
        keys, values = (part.split(rows.sizes, dim=1) for part in self._key_values(inputs, rows))
        return Memory(list(map(Context, keys, values, rows.positions.split(rows.sizes))))

    def remember_slots(self, inputs: Tensor, rows: Rows, memory: Memory) -> None:
        offsets = rows.offsets
        keys, values = (_by_chain(part, rows) for part in self._key_values(inputs, rows))
        if old := memory.slots:
            keys, values = torch.cat([old.keys, keys], 2), torch.cat([old.values, values], 2)
            offsets = range(old.offsets.start, offsets.stop)
        memory.slots = Slots(keys, values, offsets)

    def forward(self, inputs: Tensor, rows: Rows, memory: Memory) -> Tensor:
        queries = self._rotate(self.q_norm(self._heads(self.q_proj(inputs))), rows)
        queries = _heads_first(queries.unflatten(1, (self._config.num_kv_heads, -1)))
        with torch.autocast("cpu", enabled=False):
            attended = self._attend(queries, rows, memory)
        return self.o_proj(attended.transpose(0, 1).to(inputs.dtype).flatten(1))

    def _attend(self, queries: Tensor, rows: Rows, memory: Memory) -> Tensor:
        """`queries` and the result are [kv heads, rows, heads of each, head_dim]."""
        by_answer = map(
            self._attend_in_answer,
            queries.split(rows.sizes, dim=1),
            self._score_slots(queries, rows, memory.slots).split(rows.sizes, dim=1),
            rows.anchors.split(rows.sizes),
            rows.positions.split(rows.sizes),
            memory.contexts,
        )
        memory.latest_weights, *results = zip(*by_answer, strict=True)
        attended, slot_weights = (torch.cat(parts, 1) for parts in results)
        if memory.slots:
            from_slots = _by_chain(slot_weights, rows).flatten(2, 3) @ memory.slots.values
            attended = attended + from_slots.view_as(attended)
        return attended

    def _score_slots(self, queries: Tensor, rows: Rows, slots: Slots | None) -> Tensor:
        """[kv heads, rows, heads of each, slots]"""
        if slots is None:
            return queries[..., :0].detach()
        by_chain = _by_chain(queries, rows)
        scores = (by_chain.flatten(2, 3) @ slots.keys.mT).unflatten(2, by_chain.shape[2:4])
        own, others = (
            torch.arange(offsets.start, offsets.stop, device=queries.device)
            for offsets in (rows.offsets, slots.offsets)
        )
        visible = self._reaches(own[:, None, None] - others)
        return torch.where(visible, scores * self._scale, -torch.inf).flatten(1, 2)

    def _attend_in_answer(
        self,
        queries: Tensor,
        slot_scores: Tensor,
        anchors: Tensor,
        positions: Tensor,
        context: Context,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The context's weights, what it gives, and the weights that are left for the slots."""
        # Written out, because on the CPU the fused attention's backward pass is twice as slow.
        visible = context.positions < anchors[:, None]
        visible &= self._reaches(positions[:, None] - context.positions)
        bias = torch.where(visible, 0, -torch.inf).to(queries.dtype)
        bias = bias.repeat_interleave(queries.shape[2], dim=0)
        scores = torch.baddbmm(bias, queries.flatten(1, 2), context.keys.mT, alpha=self._scale)
        weights = torch.cat([scores, slot_scores.flatten(1, 2)], dim=-1).softmax(-1)
        weights, slot_weights = weights.split([scores.shape[-1], slot_scores.shape[-1]], dim=-1)
        slot_weights = slot_weights.view_as(slot_scores).to(queries.dtype)
        attended = (weights @ context.values).view_as(queries)
        return weights.unflatten(1, queries.shape[1:3]), attended, slot_weights

    def _reaches(self, distance: Tensor) -> Tensor:
        is_near = distance < (self._mask.window or torch.inf)
        return is_near & (distance >= 0) if self._mask.causal else is_near

    @property
    def _scale(self) -> float:
        return self._config.head_dim**-0.5

    def _key_values(self, inputs: Tensor, rows: Rows) -> tuple[Tensor, Tensor]:
        keys = self._rotate(self.k_norm(self._heads(self.k_proj(inputs))), rows)
        return _heads_first(keys), _heads_first(self._heads(self.v_proj(inputs)))

    def _rotate(self, heads: Tensor, rows: Rows) -> Tensor:
        return rotation(self._config.ropes[0], rows.positions, heads.dtype)(heads)

    def _heads(self, rows: Tensor) -> Tensor:
        return rows.unflatten(1, (-1, self._config.head_dim))


def _by_chain(heads: Tensor, rows: Rows) -> Tensor:
    """From [kv heads, rows, ...] to [kv heads, chains, offsets, ...]."""
    return heads.unflatten(1, (heads.shape[1] // len(rows.offsets), len(rows.offsets)))


def _heads_first(rows: Tensor) -> Tensor:
    """Attention's shapes never repeat, so on a CPU it is quicker in fp32. See `project`."""
    dtype = torch.float32 if rows.is_cpu else rows.dtype
    return rows.transpose(0, 1).to(dtype, memory_format=torch.contiguous_format).contiguous()
