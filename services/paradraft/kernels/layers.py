"""A layer on torch's tensors. Plain torch and Triton differ only in its operations."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Protocol, cast

import torch
from torch import Tensor
from torch.nn import functional

from paradraft.kernels.backend import BLOCK_SIZE, Capacity, RowFunction, log_shape
from paradraft.kernels.rope import Rotation
from paradraft.models.layers import (
    AttentionWeights,
    ExpertWeights,
    LayerWeights,
    Projection,
    RecurrentWeights,
    Weight,
    join,
)
from paradraft.models.rope import Rope
from paradraft.models.spec import Attention, Experts, LayerSpec, ModelSpec, Recurrent

ACTIVATIONS: dict[str, RowFunction] = {
    "silu": functional.silu,
    "gelu": partial(functional.gelu, approximate="tanh"),
}


class Operations(NamedTuple):
    """reference/operations.py says what each does."""

    add_and_norm: Callable[[Tensor, Tensor | None, Tensor, float], tuple[Tensor, Tensor]]
    place_heads: Callable[..., Tensor]
    activate: Callable[[Tensor, str], Tensor]
    multiply_experts: Callable[[Tensor, Tensor, Tensor], Tensor]


class Placer(Protocol):
    device: torch.device
    dtype: torch.dtype
    operations: Operations

    def place(self, weight: Weight) -> Tensor: ...

    def linear(self, projection: Projection) -> RowFunction: ...


class Paging(NamedTuple):
    """Where a pass's rows lie in one kind of block."""

    slots: Tensor
    attend: Callable[[Tensor, Tensor, Tensor, Attention], Tensor]  # queries, keys, values


class Memory(NamedTuple):
    """Of a recurrent layer, in fp32."""

    spec: Recurrent
    weights: RecurrentWeights
    matrices: Tensor  # [states, value heads, key_dim, value_dim]
    logs: Tensor  # [states, *log_shape]


class Batch(NamedTuple):
    positions: Tensor
    rotations: dict[Rope, Rotation]
    pagings: dict[bool, Paging]  # by whether a layer slides
    recur: Callable[[Tensor, Memory], Tensor]  # to [rows, value heads, value_dim]


class Layer:
    def __init__(
        self,
        backend: Placer,
        config: ModelSpec,
        spec: LayerSpec,
        weights: LayerWeights,
        capacity: Capacity,
        earlier: list["Layer"],
    ) -> None:
        self._ops, self._config, self._scale = backend.operations, config, weights.scale
        self.mixer: AttentionMixer | RecurrentMixer = (
            AttentionMixer(backend, config, spec.mixer, weights, capacity, earlier)
            if isinstance(spec.mixer, Attention)
            else RecurrentMixer(backend, config, spec.mixer, weights, capacity)
        )
        self.mixer_gain, self._mlp_gain = map(backend.place, (weights.mixer_norm, weights.mlp_norm))
        self._output = backend.linear(weights.output)
        self._after_mixer = _make_norm(backend, config, weights.after_mixer_norm)
        self._after_mlp = _make_norm(backend, config, weights.after_mlp_norm)
        self._mlp = self._experts = self._own_input = None
        if mlp := weights.mlp:
            self._mlp = backend.linear(join([mlp.gate, mlp.up])), backend.linear(mlp.down)
        if spec.experts and weights.experts:
            self._experts = _Experts(backend, config, spec.experts, weights.experts)
        if own := weights.own_input:
            norm = _make_norm(backend, config, own.norm)
            self._own_input = backend.linear(own.gate), backend.linear(own.down), norm

    def forward(
        self, hidden: Tensor, source: Tensor, batch: Batch, own_input: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """The stream, and what the next norm has yet to add to it."""
        config, mixed = self._config, self._after_mixer(self._output(self.mixer(source, batch)))
        hidden, normed = self._ops.add_and_norm(hidden, mixed, self._mlp_gain, config.norm_epsilon)
        change = None
        if self._mlp:
            gate_and_up, down = self._mlp
            change = down(self._ops.activate(gate_and_up(normed), config.activation))
        if self._experts:
            change = self._experts(hidden, normed, change)
        assert change is not None
        change = self._after_mlp(change)
        if self._own_input and own_input is not None:
            (gate, down, norm), hidden = self._own_input, hidden + change
            change = norm(down(ACTIVATIONS[config.activation](gate(hidden)) * own_input))
        return (hidden, change) if self._scale == 1 else ((hidden + change) * self._scale, None)


class AttentionMixer:
    caches: tuple[Tensor, ...]

    def __init__(
        self,
        backend: Placer,
        config: ModelSpec,
        spec: Attention,
        weights: LayerWeights,
        capacity: Capacity,
        earlier: list[Layer],
    ) -> None:
        assert isinstance(weights.mixer, AttentionWeights)
        self._spec, self._slides, self._epsilon = spec, config.slides(spec), config.norm_epsilon
        self._project = backend.linear(join(weights.inputs))
        self._place_heads = backend.operations.place_heads
        gains = [gain for gain in weights.mixer if gain is not None]
        self._gains = backend.place(torch.stack(gains)) if gains else None
        if spec.source is None:
            num_blocks = capacity.window_blocks if self._slides else capacity.blocks
            shape = 2, num_blocks, BLOCK_SIZE, spec.num_kv_heads, spec.head_dim
            self.caches = torch.empty(shape, device=backend.device, dtype=backend.dtype).unbind()
        else:
            self.caches = cast(AttentionMixer, earlier[spec.source].mixer).caches

    def __call__(self, rows: Tensor, batch: Batch) -> Tensor:
        spec, (projected, queries) = self._spec, self.project_and_cache(rows, batch)
        if (rope := spec.rope) and rope.query_growth:
            growth = 1 + rope.query_growth * (batch.positions // rope.trained_positions).log1p()
            queries = queries * growth.to(queries.dtype)[:, None, None]
        keys, values = self.caches
        attended = batch.pagings[self._slides].attend(queries, keys, values, spec)
        return (
            attended * projected[:, -attended.shape[1] :].sigmoid() if spec.has_gate else attended
        )

    def owns(self, slides: bool) -> bool:
        """A cache in that kind of block."""
        return self._spec.source is None and self._slides == slides

    def project_and_cache(self, rows: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        spec, projected = self._spec, self._project(rows)
        places = batch.pagings[self._slides].slots, spec.rope and batch.rotations[spec.rope]
        queries = self._place_heads(
            projected, spec, self.caches, *places, self._gains, self._epsilon
        )
        return projected, queries


class RecurrentMixer:
    def __init__(
        self,
        backend: Placer,
        config: ModelSpec,
        spec: Recurrent,
        weights: LayerWeights,
        capacity: Capacity,
    ) -> None:
        assert isinstance(weights.mixer, RecurrentWeights)
        self._project, self._epsilon = backend.linear(join(weights.inputs)), config.norm_epsilon
        shapes = (spec.num_value_heads, spec.key_dim, spec.value_dim), log_shape(spec)
        self._memory = Memory(
            spec,
            RecurrentWeights(*(one.to(backend.device, torch.float32) for one in weights.mixer)),
            *(torch.empty(capacity.states, *shape, device=backend.device) for shape in shapes),
        )

    def __call__(self, rows: Tensor, batch: Batch) -> Tensor:
        projected, gain = self._project(rows), self._memory.weights.norm
        recalled = batch.recur(projected, self._memory)
        normed = functional.rms_norm(recalled, [len(gain)], gain, self._epsilon).flatten(1)
        return (normed * functional.silu(projected[:, -normed.shape[1] :].float())).to(rows.dtype)


class _Experts:
    def __init__(
        self, backend: Placer, config: ModelSpec, spec: Experts, weights: ExpertWeights
    ) -> None:
        self._spec, self._ops, self._activation = spec, backend.operations, config.activation
        self._router = backend.linear(weights.router)
        self._mlp_gate = weights.mlp_gate and backend.linear(weights.mlp_gate)
        self._scales = None if weights.scales is None else backend.place(weights.scales)
        norm = partial(_make_norm, backend, config)
        self._before_router, self._before = norm(weights.router_norm), norm(weights.input_norm)
        self._after, self._after_mlp = norm(weights.output_norm), norm(weights.mlp_output_norm)
        empty = partial(torch.empty, spec.count, device=backend.device, dtype=backend.dtype)
        self._gate_and_up = empty(2 * spec.width, config.hidden_size)
        self._down = empty(config.hidden_size, spec.width)
        for number, (gate, up, down) in enumerate(weights.each):
            self._gate_and_up[number] = backend.place(join([gate, up]).weight)
            self._down[number] = backend.place(down.weight)

    def __call__(self, hidden: Tensor, normed: Tensor, of_mlp: Tensor | None) -> Tensor:
        spec, source = self._spec, hidden if self._spec.has_own_norms else normed
        chances = self._router(self._before_router(source)).softmax(1, dtype=torch.float32)
        shares, chosen = chances.topk(spec.num_chosen)
        if spec.renormalises:
            shares = shares / shares.sum(1, keepdim=True)
        if self._scales is not None:
            shares = shares * self._scales[chosen]
        both = self._ops.multiply_experts(self._before(source), self._gate_and_up, chosen)
        each = self._ops.multiply_experts(
            self._ops.activate(both, self._activation), self._down, chosen
        )
        mixed = (each.unflatten(0, chosen.shape) * shares[..., None]).sum(1).to(hidden.dtype)
        if of_mlp is None:
            return mixed
        if self._mlp_gate:
            of_mlp = of_mlp * self._mlp_gate(normed).sigmoid()
        return self._after(mixed) + self._after_mlp(of_mlp)


def _make_norm(backend: Placer, config: ModelSpec, gain: Tensor | None) -> RowFunction:
    """Without a gain there is no norm."""
    if gain is None:
        return lambda rows: rows
    placed, add_and_norm = backend.place(gain), backend.operations.add_and_norm
    return lambda rows: add_and_norm(rows, None, placed, config.norm_epsilon)[1]
