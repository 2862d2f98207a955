"""Decoder layers for training, which run many chains of many answers in one pass."""

from torch import Tensor, nn
from torch.nn import functional

from paradraft.models.spec import LayerSpec, ModelSpec, Recurrent
from paradraft.training.attention import Attention, Memory
from paradraft.training.data.batches import Rows
from paradraft.training.modules import Linear, RMSNorm


class MLP(nn.Module):
    def __init__(self, config: ModelSpec, width: int) -> None:
        super().__init__()
        bias = "up_proj" in config.biased_projections
        self.gate_proj = Linear(config.hidden_size, width, bias)
        self.up_proj = Linear(config.hidden_size, width, bias)
        self.down_proj = Linear(width, config.hidden_size, bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(functional.silu(self.gate_proj(x)) * self.up_proj(x))


class Layer(nn.Module):
    def __init__(
        self, config: ModelSpec, spec: LayerSpec, attention_width: int, branch_scale: float
    ) -> None:
        super().__init__()
        self._branch_scale = branch_scale
        self.input_layernorm = RMSNorm(config.hidden_size, config.norm_epsilon)
        assert not isinstance(spec.mixer, Recurrent)
        self.self_attn = Attention(config, spec.mixer, attention_width)
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.norm_epsilon)
        self.mlp = MLP(config, spec.mlp_width)

    def forward(self, hidden: Tensor, inputs: Tensor, rows: Rows, memory: Memory) -> Tensor:
        """`inputs` are the attention's, which the caller has normed and remembered."""
        hidden = hidden.add(self.self_attn(inputs, rows, memory), alpha=self._branch_scale)
        return hidden.add(self.mlp(self.post_attention_layernorm(hidden)), alpha=self._branch_scale)
