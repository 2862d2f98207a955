"""Attention for training: a row sees its answer's context, and the other slots of its own chain.

The two are scored apart, so no work goes to the slots of other chains.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from paradraft.kernels.rope import rotation
from paradraft.models.spec import LayerSpec, ModelSpec
from paradraft.training.data.batches import Rows
from paradraft.training.modules import Linear, RMSNorm

Distance = TypeVar("Distance", int, Tensor)


class Context(NamedTuple):
    """Of one answer."""

    keys: Tensor  # [kv heads, rows, head_dim]
    values: Tensor
    positions: Tensor


class Slot(NamedTuple):
    """A row of each chain, at one offset from its anchor."""

    keys: Tensor  # [kv heads, chains, 1, head_dim]
    values: Tensor
    offset: int


@dataclass
class Memory:
    """Of one layer."""

    contexts: list[Context]
    slots: list[Slot] = field(default_factory=list)
    # Of the last call, on each answer's context: [kv heads, rows, heads of each, context rows]
    latest_weights: Sequence[Tensor] = ()

    def keep(self, chains: Tensor) -> None:
        self.slots = [
            Slot(keys.index_select(1, chains), values.index_select(1, chains), offset)
            for keys, values, offset in self.slots
        ]


class Attention(nn.Module):
    def __init__(self, config: ModelSpec, mask: LayerSpec, width: int) -> None:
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

    def remember_slot(self, inputs: Tensor, rows: Rows, memory: Memory) -> None:
        keys, values = self._key_values(inputs, rows)
        memory.slots.append(Slot(keys[:, :, None], values[:, :, None], rows.offset))

    def forward(self, inputs: Tensor, rows: Rows, memory: Memory) -> Tensor:
        queries = self._rotate(self.q_norm(self._heads(self.q_proj(inputs))), rows)
        queries = _heads_first(queries.unflatten(1, (self._config.num_kv_heads, -1)))
        with torch.autocast("cpu", enabled=False):
            attended = self._attend(queries, rows, memory)
        return self.o_proj(attended.transpose(0, 1).to(inputs.dtype).flatten(1))

    def _attend(self, queries: Tensor, rows: Rows, memory: Memory) -> Tensor:
        """`queries` and the result are [kv heads, rows, heads of each, head_dim]."""
        slots = [slot for slot in memory.slots if self._reaches(rows.offset - slot.offset)]
        scores = [(queries * slot.keys).sum(-1, keepdim=True) for slot in slots]
        slot_scores = torch.cat([queries[..., :0].detach(), *scores], dim=-1) * self._scale
        by_answer = map(
            self._attend_in_answer,
            queries.split(rows.sizes, dim=1),
            slot_scores.split(rows.sizes, dim=1),
            rows.anchors.split(rows.sizes),
            rows.positions.split(rows.sizes),
            memory.contexts,
        )
        memory.latest_weights, *results = zip(*by_answer, strict=True)
        attended, slot_weights = (torch.cat(parts, 1) for parts in results)
        for slot, weights in zip(slots, slot_weights.unbind(-1), strict=True):
            attended = attended.addcmul(weights[..., None], slot.values)
        return attended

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

    def _reaches(self, distance: Distance) -> Distance | bool:
        is_near = distance < (self._mask.window or torch.inf)
        return is_near & (distance >= 0) if self._mask.causal else is_near

    @property
    def _scale(self) -> float:
        return self._config.head_dim**-0.5

    def _key_values(self, inputs: Tensor, rows: Rows) -> tuple[Tensor, Tensor]:
        keys = self._rotate(self.k_norm(self._heads(self.k_proj(inputs))), rows)
        return _heads_first(keys), _heads_first(self._heads(self.v_proj(inputs)))

    def _rotate(self, heads: Tensor, rows: Rows) -> Tensor:
        return rotation(self._config.rope, rows.positions, heads.dtype)(heads)

    def _heads(self, rows: Tensor) -> Tensor:
        return rows.unflatten(1, (-1, self._config.head_dim))


def _heads_first(rows: Tensor) -> Tensor:
    """Attention's shapes never repeat, so on a CPU it is quicker in fp32. See `project`."""
    dtype = torch.float32 if rows.is_cpu else rows.dtype
    return rows.transpose(0, 1).to(dtype, memory_format=torch.contiguous_format).contiguous()
