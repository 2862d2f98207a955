"""A model's layers as the C kernels read them, and their shares of the cache."""

import math
from dataclasses import asdict
from typing import NamedTuple

from torch import Tensor

from paradraft.kernels.backend import BLOCK_SIZE, Capacity, log_shape
from paradraft.kernels.cpu import library
from paradraft.kernels.cpu.packing import Arena
from paradraft.kernels.rope import inverse_frequencies
from paradraft.models.layers import ExpertWeights, LayerWeights, Mlp, Projection
from paradraft.models.spec import Attention, Experts, LayerSpec, ModelSpec, Recurrent

_WIDEST_PANEL = 32
_FLOAT_BYTES = 4


class _Cache(NamedTuple):
    format: int
    bytes_per_number: int
    bytes_per_head: int = 0  # of a token's key or value, for its step


_CACHES = {
    "auto": _Cache(library.FP32, _FLOAT_BYTES),
    "float16": _Cache(library.FP16, 2),
    "int8_per_token_head": _Cache(library.INT8, 1, _FLOAT_BYTES),
}


def unit_bytes(config: ModelSpec) -> Capacity:
    full, sliding = (config.list_caches(sliding=kind) for kind in (False, True))
    kinds = full, sliding, config.recurrents
    return Capacity(*(sum(_count_bytes(config, mixer) for mixer in kind) for kind in kinds))


class Describer:
    def __init__(self, arena: Arena, config: ModelSpec, *, quantize: bool) -> None:
        self._arena, self._config, self._quantize = arena, config, quantize
        self.caches: list[Tensor] = []  # bytes, in the order of Capacity

    def decoder(self, layers: list[library.Layer], capacity: Capacity) -> library.Decoder:
        config = self._config
        experts = [layer.experts for layer in config.layers if layer.experts]
        self._share_out_cache(layers, capacity)  # last, so that the weights lie in one run
        ropes = (
            library.Rope(
                self._arena.floats(inverse_frequencies(rope, self._arena.device)),
                *(rope.width, rope.trained_positions, rope.magnitude, rope.query_growth),
            )
            for rope in config.ropes
        )
        return library.Decoder(
            layers=(library.Layer * len(layers))(*layers),
            ropes=tuple(ropes),
            num_layers=len(layers),
            hidden_size=config.hidden_size,
            has_gelu=config.activation == "gelu",
            last_writer=max(n for n, one in enumerate(config.layers) if _source_of(one) is None),
            max_width=max(map(_find_max_width, layers, config.layers)),
            max_heads=max(layer.attention.num_heads for layer in layers),
            max_head_dim=max(layer.attention.padded_head_dim for layer in layers),
            max_chosen=max((one.num_chosen for one in experts), default=0),
            max_expert_width=max((one.width for one in experts), default=0),
            cache_format=_CACHES[config.cache_dtype].format,
            norm_epsilon=config.norm_epsilon,
        )

    def layer(self, spec: LayerSpec, weights: LayerWeights) -> library.Layer:
        floats, pack = self._arena.floats, self._pack
        layer = library.Layer(
            inputs=tuple(map(pack, weights.inputs)),
            output=pack(weights.output),
            mixer_norm=floats(weights.mixer_norm),
            after_mixer_norm=floats(weights.after_mixer_norm),
            mlp_norm=floats(weights.mlp_norm),
            after_mlp_norm=floats(weights.after_mlp_norm),
            scale=weights.scale,
        )
        vectors = [*map(floats, weights.mixer)]
        if isinstance(spec.mixer, Attention):
            layer.attention = self._attention(spec.mixer, vectors)
        else:
            layer.recurrent = library.Recurrent(*vectors, **asdict(spec.mixer))
        if weights.mlp:
            layer.mlp = self._mlp(weights.mlp)
        if spec.experts and weights.experts:
            layer.experts = self._experts(spec.experts, weights.experts)
        if own := weights.own_input:
            layer.own_gate, layer.own_down = pack(own.gate), pack(own.down)
            layer.after_own_norm = floats(own.norm)
        return layer

    def _attention(self, spec: Attention, norms: list[int | None]) -> library.Attention:
        as_they_are = (
            "num_heads num_kv_heads head_dim causal has_values norms_values has_gate scale"
        )
        return library.Attention(
            *norms,
            **{name: getattr(spec, name) for name in as_they_are.split()},
            padded_head_dim=_pad(spec.head_dim),
            window=spec.window or 0,
            rope=self._config.ropes.index(spec.rope) if spec.rope else -1,
            slides=self._config.slides(spec),
            owns_cache=spec.source is None,
        )

    def _mlp(self, mlp: Mlp) -> library.Mlp:
        return library.Mlp(*map(self._pack, mlp))

    def _experts(self, spec: Experts, weights: ExpertWeights) -> library.Experts:
        router, each, mlp_gate, *vectors = weights
        return library.Experts(
            self._arena.keep_bytes(b"".join(bytes(self._mlp(mlp)) for mlp in each)),
            self._arena.matrix(router),
            self._arena.matrix(mlp_gate) if mlp_gate else library.Matrix(),
            *map(self._arena.floats, vectors),
            *(spec.num_chosen, spec.renormalises),
        )

    def _pack(self, projection: Projection) -> library.Matrix:
        return self._arena.matrix(projection, quantize=self._quantize)

    def _share_out_cache(self, layers: list[library.Layer], capacity: Capacity) -> None:
        config, units = self._config, unit_bytes(self._config)
        self.caches = [*map(self._arena.allocate, map(int.__mul__, capacity, units))]
        *blocks, states = (cache.data_ptr() for cache in self.caches)
        for layer, spec in zip(layers, config.layers, strict=True):
            attention, size = layer.attention, _count_bytes(config, spec.mixer)
            attention.block_bytes = units[attention.slides]
            if isinstance(spec.mixer, Recurrent):
                layer.recurrent.memory, states = states, states + size
                layer.recurrent.state_floats = units.states // _FLOAT_BYTES
            elif (source := spec.mixer.source) is not None:
                attention.cache = layers[source].attention.cache
            else:
                attention.cache = blocks[attention.slides]
                blocks[attention.slides] += size


def _source_of(layer: LayerSpec) -> int | None:
    return layer.mixer.source if isinstance(layer.mixer, Attention) else None


def _find_max_width(layer: library.Layer, spec: LayerSpec) -> int:
    projected = sum(part.num_outputs for part in layer.inputs)
    return max(
        projected, spec.mlp_width, layer.own_gate.num_outputs, layer.experts.router.num_outputs
    )


def _count_bytes(config: ModelSpec, mixer: Attention | Recurrent) -> int:
    """Of its part of a block, or of a state. Each part begins at a whole vector."""
    if isinstance(mixer, Attention):
        _, per_number, per_head = _CACHES[config.cache_dtype]
        return BLOCK_SIZE * 2 * mixer.num_kv_heads * (_pad(mixer.head_dim) * per_number + per_head)
    matrices = mixer.num_value_heads * mixer.key_dim * _pad(mixer.value_dim)
    return _FLOAT_BYTES * (matrices + _pad(math.prod(log_shape(mixer))))


def _pad(width: int) -> int:
    return width + -width % _WIDEST_PANEL
