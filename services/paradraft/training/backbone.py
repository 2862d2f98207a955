"""DFlash layers for training, which run many blocks of many answers in one pass."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional

from paradraft.nn.config import AttentionMask, DecoderConfig
from paradraft.training.batches import Batch


class RMSNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        """In the input's precision, where torch's own would widen every activation."""
        scale = torch.linalg.vector_norm(x, dim=-1, keepdim=True).float().square() / x.shape[-1]
        return x * (scale + (self.eps or 0)).rsqrt().to(x.dtype) * self.weight.to(x.dtype)


class Attention(nn.Module):
    def __init__(self, config: DecoderConfig, mask: AttentionMask) -> None:
        super().__init__()
        self._config = config
        self._mask = mask
        hidden, head_dim = config.hidden_size, config.head_dim
        self.q_proj = nn.Linear(hidden, config.num_heads * head_dim, bias=False)
        self.k_proj = nn.Linear(hidden, config.num_kv_heads * head_dim, bias=False)
        self.v_proj = nn.Linear(hidden, config.num_kv_heads * head_dim, bias=False)
        self.o_proj = nn.Linear(config.num_heads * head_dim, hidden, bias=False)
        self.q_norm = RMSNorm(head_dim, config.norm_epsilon)
        self.k_norm = RMSNorm(head_dim, config.norm_epsilon)

    def forward(self, slots: Tensor, context: Tensor, batch: Batch) -> Tensor:
        positions = batch.slot_positions.flatten()
        queries = self._config.rope.rotate(self.q_norm(self._heads(self.q_proj(slots))), positions)
        block_size = batch.slot_positions.shape[1]
        slots_by_answer = [count * block_size for count in batch.anchors_by_answer]
        attended = map(
            self._attend,
            queries.split(slots_by_answer),
            self._keys_and_values(context, batch.row_positions, batch.rows_by_answer),
            self._keys_and_values(slots, positions, slots_by_answer),
            batch.slot_positions.split(batch.anchors_by_answer),
        )
        return self.o_proj(torch.cat(list(attended)))

    def _heads(self, rows: Tensor) -> Tensor:
        return rows.unflatten(1, (-1, self._config.head_dim))

    def _keys_and_values(
        self, rows: Tensor, positions: Tensor, sizes: list[int]
    ) -> Iterator[tuple[Tensor, Tensor]]:
        keys = self._config.rope.rotate(self.k_norm(self._heads(self.k_proj(rows))), positions)
        return zip(keys.split(sizes), self._heads(self.v_proj(rows)).split(sizes), strict=True)

    def _attend(
        self,
        queries: Tensor,
        context: tuple[Tensor, Tensor],
        blocks: tuple[Tensor, Tensor],
        slot_positions: Tensor,
    ) -> Tensor:
        keys, values = map(torch.cat, zip(context, blocks, strict=True))
        visible = self._visible(slot_positions, num_rows=len(context[0]))
        # Written out, because on the CPU the fused attention's backward pass is twice as slow.
        grouped = queries.transpose(0, 1).reshape(self._config.num_kv_heads, -1, queries.shape[-1])
        bias = torch.where(visible, 0, -torch.inf).to(queries.dtype)
        bias = bias.repeat(grouped.shape[1] // len(queries), 1)
        scores = torch.baddbmm(
            bias, grouped, keys.permute(1, 2, 0), alpha=queries.shape[-1] ** -0.5
        )
        attended = scores.softmax(-1) @ values.transpose(0, 1)
        return attended.view(-1, *queries.shape[::2]).transpose(0, 1).flatten(1)

    def _visible(self, slot_positions: Tensor, num_rows: int) -> Tensor:
        """A slot sees the rows before its anchor, and its own block."""
        anchors = slot_positions[:, :1].expand_as(slot_positions).reshape(-1, 1)
        rows, slots = torch.arange(num_rows, device=anchors.device), slot_positions.flatten()
        visible = torch.cat([rows < anchors, anchors == anchors.T], dim=1)
        distance = slots[:, None] - torch.cat([rows, slots])
        if self._mask.window:
            visible &= distance < self._mask.window
        if self._mask.causal:
            visible &= distance >= 0
        return visible


class MLP(nn.Module):
    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.up_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.down_proj = nn.Linear(config.intermediate_size, config.hidden_size, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(functional.silu(self.gate_proj(x)) * self.up_proj(x))


class Layer(nn.Module):
    def __init__(self, config: DecoderConfig, mask: AttentionMask, branch_scale: float) -> None:
        super().__init__()
        self._branch_scale = branch_scale
        self.input_layernorm = RMSNorm(config.hidden_size, config.norm_epsilon)
        self.self_attn = Attention(config, mask)
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.norm_epsilon)
        self.mlp = MLP(config)

    def forward(self, slots: Tensor, context: Tensor, batch: Batch) -> Tensor:
        attended = self.self_attn(self.input_layernorm(slots), context, batch)
        slots = slots.add(attended, alpha=self._branch_scale)
        return slots.add(self.mlp(self.post_attention_layernorm(slots)), alpha=self._branch_scale)
