"""Decoder layers for training, which run many chains of many answers in one pass."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from paradraft.kernels.rope import rotation
from paradraft.models.spec import LayerSpec, ModelSpec
from paradraft.training.data.batches import Rows

ROWS_AT_A_TIME = 32


class Memory(NamedTuple):
    """The keys and values of some rows of one answer."""

    keys: Tensor
    values: Tensor
    positions: Tensor
    anchors: Tensor


def project(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Keeps to few shapes on a CPU, where torch compiles a bf16 product anew for each."""
    num_missing = -len(rows) % ROWS_AT_A_TIME
    if not (num_missing and torch.is_autocast_enabled("cpu")):
        return functional.linear(rows, weight, bias)
    return functional.linear(functional.pad(rows, (0, 0, 0, num_missing)), weight, bias)[
        : len(rows)
    ]


class Linear(nn.Linear):
    def forward(self, rows: Tensor) -> Tensor:
        return project(rows, self.weight, self.bias)


class RMSNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        """In the input's precision, where torch's own would widen every activation."""
        scale = torch.linalg.vector_norm(x, dim=-1, keepdim=True).float().square() / x.shape[-1]
        return x * (scale + (self.eps or 0)).rsqrt().to(x.dtype) * self.weight.to(x.dtype)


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

    def remember(self, inputs: Tensor, rows: Rows) -> list[Memory]:
        """One memory an answer."""
        keys = self.k_norm(self._heads(self.k_proj(inputs)))
        keys, values = self._rotate(keys, rows), self.v_proj(inputs)
        fields = (_widen(keys), _widen(self._heads(values)), rows.positions, rows.anchors)
        return list(map(Memory, *(field.split(rows.sizes) for field in fields)))

    def forward(self, inputs: Tensor, rows: Rows, memories: Sequence[list[Memory]]) -> Tensor:
        """The first of `memories` is the context's, and the others are of chains."""
        queries = self.q_norm(self._heads(self.q_proj(inputs)))
        queries = _widen(self._rotate(queries, rows))
        by_answer = (field.split(rows.sizes) for field in (queries, rows.positions, rows.anchors))
        with torch.autocast("cpu", enabled=False):
            attended = list(map(self._attend, *by_answer, zip(*memories, strict=True)))
        return self.o_proj(torch.cat(attended))

    def _rotate(self, heads: Tensor, rows: Rows) -> Tensor:
        return rotation(self._config.rope, rows.positions, heads.dtype)(heads)

    def _heads(self, rows: Tensor) -> Tensor:
        return rows.unflatten(1, (-1, self._config.head_dim))

    def _attend(
        self, queries: Tensor, positions: Tensor, anchors: Tensor, memories: Sequence[Memory]
    ) -> Tensor:
        if not len(queries):
            return queries.flatten(1)
        joined = Memory(*map(torch.cat, zip(*memories, strict=True)))
        visible = self._visible(positions, anchors, joined, len(memories[0].keys))
        # Written out, because on the CPU the fused attention's backward pass is twice as slow.
        grouped = queries.transpose(0, 1).reshape(self._config.num_kv_heads, -1, queries.shape[-1])
        bias = torch.where(visible, 0, -torch.inf).to(queries.dtype)
        bias = bias.repeat(grouped.shape[1] // len(queries), 1)
        scores = torch.baddbmm(
            bias, grouped, joined.keys.permute(1, 2, 0), alpha=queries.shape[-1] ** -0.5
        )
        attended = scores.softmax(-1) @ joined.values.transpose(0, 1)
        return attended.view(-1, *queries.shape[::2]).transpose(0, 1).flatten(1)

    def _visible(
        self, positions: Tensor, anchors: Tensor, memory: Memory, num_context_rows: int
    ) -> Tensor:
        in_context = memory.positions[:num_context_rows] < anchors[:, None]
        in_chain = memory.anchors[num_context_rows:] == anchors[:, None]
        visible = torch.cat([in_context, in_chain], dim=1)
        distance = positions[:, None] - memory.positions
        if self._mask.window:
            visible &= distance < self._mask.window
        if self._mask.causal:
            visible &= distance >= 0
        return visible


def _widen(heads: Tensor) -> Tensor:
    """Attention's shapes never repeat, so on a CPU it is quicker in fp32. See `project`."""
    return heads.float() if heads.is_cpu else heads


class MLP(nn.Module):
    def __init__(self, config: ModelSpec) -> None:
        super().__init__()
        bias = "up_proj" in config.biased_projections
        self.gate_proj = Linear(config.hidden_size, config.intermediate_size, bias)
        self.up_proj = Linear(config.hidden_size, config.intermediate_size, bias)
        self.down_proj = Linear(config.intermediate_size, config.hidden_size, bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(functional.silu(self.gate_proj(x)) * self.up_proj(x))


class Layer(nn.Module):
    def __init__(
        self, config: ModelSpec, mask: LayerSpec, attention_width: int, branch_scale: float
    ) -> None:
        super().__init__()
        self._branch_scale = branch_scale
        self.input_layernorm = RMSNorm(config.hidden_size, config.norm_epsilon)
        self.self_attn = Attention(config, mask, attention_width)
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.norm_epsilon)
        self.mlp = MLP(config)

    def forward(
        self, hidden: Tensor, inputs: Tensor, rows: Rows, memories: Sequence[list[Memory]]
    ) -> Tensor:
        """`inputs` are the attention's, which the caller has normed and remembered."""
        hidden = hidden.add(self.self_attn(inputs, rows, memories), alpha=self._branch_scale)
        return hidden.add(self.mlp(self.post_attention_layernorm(hidden)), alpha=self._branch_scale)
