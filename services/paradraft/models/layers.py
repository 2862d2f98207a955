"""A layer's weights, in the roles that the kernels know."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple, cast

import torch
from torch import Tensor

from paradraft.models.blocks import Blocks
from paradraft.models.shapes import MLP_PARTS, layer_shapes
from paradraft.models.spec import Attention, Experts, LayerSpec, ModelSpec

Weight = Tensor | Blocks

DTYPES = {
    **{"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "F64": torch.float64},
    **{"I8": torch.int8, "I16": torch.int16, "I32": torch.int32, "I64": torch.int64},
    **{"U8": torch.uint8, "U32": torch.uint32, "BOOL": torch.bool},
    **{"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2},
}
_FORMATS = {dtype: name for name, dtype in DTYPES.items()}


@dataclass(frozen=True)
class Projection:
    weight: Weight  # [outputs, inputs]
    bias: Tensor | None = None
    cap: float = 0  # that the outputs approach smoothly, unless it is 0


class Mlp(NamedTuple):
    gate: Projection
    up: Projection
    down: Projection


class AttentionWeights(NamedTuple):
    query_norm: Tensor | None
    key_norm: Tensor | None


class RecurrentWeights(NamedTuple):
    kernel: Tensor  # [taps, channels], the oldest first
    decay_rates: Tensor  # of each value head; negative
    step_biases: Tensor
    norm: Tensor


class ExpertWeights(NamedTuple):
    router: Projection
    each: Iterable[Mlp]  # read as they are taken
    mlp_gate: Projection | None
    scales: Tensor | None
    router_norm: Tensor | None
    input_norm: Tensor | None
    output_norm: Tensor | None
    mlp_output_norm: Tensor | None


class LayerInputWeights(NamedTuple):
    """An MLP whose gate multiplies the layer's own embedding."""

    gate: Projection
    down: Projection
    norm: Tensor


@dataclass(frozen=True, kw_only=True)
class LayerWeights:
    mixer_norm: Tensor
    # Joined where their formats allow. Attention's are queries, keys, values and a gate, as far as
    # it has them. A recurrent layer's are its channels, its strengths, its steps and a gate.
    inputs: tuple[Projection, ...]
    mixer: AttentionWeights | RecurrentWeights
    output: Projection
    after_mixer_norm: Tensor | None
    mlp_norm: Tensor
    mlp: Mlp | None
    experts: ExpertWeights | None
    after_mlp_norm: Tensor | None
    own_input: LayerInputWeights | None
    scale: float


class _Reader:
    def __init__(self, names: Iterable[str], read: Callable[[str], Weight]) -> None:
        self.names, self._read = {*names}, read

    def vector(self, name: str) -> Tensor:
        """None, if the layer has no such tensor."""
        return cast(Tensor, self._read(name) if name in self.names else None)

    def gain(self, name: str) -> Tensor:
        return self.vector(f"{name}.weight")

    def projection(self, name: str) -> Projection:
        return Projection(self._read(f"{name}.weight"), self.vector(f"{name}.bias"))

    def mlp(self, name: str) -> Mlp:
        return Mlp(*(self.projection(f"{name}.{part}_proj") for part in MLP_PARTS))


def assemble_layer(
    spec: ModelSpec, layer: LayerSpec, read: Callable[[str], Weight]
) -> LayerWeights:
    """From the tensors that `layer_shapes` names."""
    reader, mixer = _Reader(layer_shapes(spec, layer), read), layer.mixer
    inputs, own, output = (
        _read_attention(reader, mixer) if isinstance(mixer, Attention) else _read_recurrent(reader)
    )
    after_mixer, own_input = reader.gain("post_attention_layernorm"), None
    if spec.layer_input_width:
        gate, down = map(reader.projection, ("per_layer_input_gate", "per_layer_projection"))
        own_input = LayerInputWeights(gate, down, reader.gain("post_per_layer_input_norm"))
    return LayerWeights(
        mixer_norm=reader.gain("input_layernorm"),
        inputs=tuple(join([*run]) for _, run in groupby(inputs, lambda one: format_of(one.weight))),
        mixer=own,
        output=output,
        # Without post-norms, that name means the MLP's own norm.
        after_mixer_norm=after_mixer if spec.has_post_norms else None,
        mlp_norm=reader.gain("pre_feedforward_layernorm") if spec.has_post_norms else after_mixer,
        mlp=reader.mlp("mlp") if layer.mlp_width else None,
        experts=_read_experts(reader, layer.experts) if layer.experts else None,
        after_mlp_norm=reader.gain("post_feedforward_layernorm"),
        own_input=own_input,
        scale=float(reader.vector("layer_scalar")) if spec.scales_layers else 1.0,
    )


def _read_attention(
    reader: _Reader, attention: Attention
) -> tuple[list[Projection], AttentionWeights, Projection]:
    names = (f"self_attn.{part}_proj" for part in "qkv")
    inputs = [reader.projection(name) for name in names if f"{name}.weight" in reader.names]
    if attention.has_gate:  # each query head is followed by its gate
        both, *others = inputs
        rows = torch.arange(both.weight.shape[0]).view(attention.num_heads, 2, -1)
        queries, gate = (_take_outputs(both, part.flatten()) for part in rows.unbind(1))
        inputs = [queries, *others, gate]
    norms = AttentionWeights(reader.gain("self_attn.q_norm"), reader.gain("self_attn.k_norm"))
    return inputs, norms, reader.projection("self_attn.o_proj")


def _read_recurrent(reader: _Reader) -> tuple[list[Projection], RecurrentWeights, Projection]:
    own = RecurrentWeights(
        kernel=reader.vector("linear_attn.conv1d.weight")[:, 0].T.contiguous(),
        decay_rates=-reader.vector("linear_attn.A_log").float().exp(),
        step_biases=reader.vector("linear_attn.dt_bias"),
        norm=reader.gain("linear_attn.norm"),
    )
    inputs = [reader.projection(f"linear_attn.in_proj_{part}") for part in ("qkv", "b", "a", "z")]
    return inputs, own, reader.projection("linear_attn.out_proj")


def _read_experts(reader: _Reader, experts: Experts) -> ExpertWeights:
    gains = reader.vector("router.scale")
    return ExpertWeights(
        router=reader.projection("mlp.gate"),
        each=(reader.mlp(f"mlp.experts.{number}") for number in range(experts.count)),
        mlp_gate=reader.projection("mlp.shared_expert_gate") if experts.gates_mlp else None,
        scales=reader.vector("router.per_expert_scale"),
        router_norm=gains.float() * len(gains) ** -0.5 if experts.has_own_norms else None,
        input_norm=reader.gain("pre_feedforward_layernorm_2"),
        output_norm=reader.gain("post_feedforward_layernorm_2"),
        mlp_output_norm=reader.gain("post_feedforward_layernorm_1"),
    )


def _take_outputs(projection: Projection, rows: Tensor) -> Projection:
    weight, bias = projection.weight, projection.bias
    own = rows.to(weight.device) if isinstance(weight, Tensor) else rows
    return Projection(weight.index_select(0, own), None if bias is None else bias[rows])


def format_of(weight: Weight) -> str:
    return weight.format if isinstance(weight, Blocks) else _FORMATS[weight.dtype]


def join(parts: Sequence[Projection]) -> Projection:
    """Their outputs end to end. Unless all are blocks of one format, the weights are widened."""
    weights = [part.weight for part in parts]
    biases = [part.bias for part in parts if part.bias is not None]
    bias, formats = torch.cat(biases) if biases else None, {*map(format_of, weights)}
    if len(formats) > 1:
        return Projection(torch.cat([weight.to(torch.float32) for weight in weights]), bias)
    rows = torch.cat([one.rows if isinstance(one, Blocks) else one for one in weights])
    return Projection(Blocks(formats.pop(), rows) if isinstance(weights[0], Blocks) else rows, bias)
