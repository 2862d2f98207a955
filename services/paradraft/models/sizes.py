"""How many weights a model has and reads, and what vLLM would hold for it."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from paradraft.core.errors import UserError
from paradraft.core.files import Json
from paradraft.models.configs import FULL, SLIDING, explaining_config, read_windows
from paradraft.models.families import find_family
from paradraft.models.shapes import LAYER_PROJECTION, layer_shapes, model_shapes
from paradraft.models.source import ModelSource
from paradraft.models.spec import Attention, Experts, LayerSpec, ModelSpec
from paradraft.models.tensors import BLOCK_TYPES, EMBEDDING, HEAD

VALUE_BYTES = 2  # bf16


def share_in_use(name: str, layer: LayerSpec) -> float:
    """The chance that a row reads that tensor."""
    experts = layer.experts
    return experts.num_chosen / experts.count if experts and "mlp.experts." in name else 1


def count_weights(spec: ModelSpec) -> int:
    """Those that a row is multiplied by."""
    return round(sum(share * count for _, count, share in _list_matrices(spec)))


def count_all_weights(spec: ModelSpec) -> int:
    return sum(map(math.prod, model_shapes(spec).values()))


def count_products_per_key(spec: ModelSpec) -> int:
    """What each token of context adds to a row's arithmetic, in the layers that see them all."""
    return sum(2 * one.num_heads * one.head_dim for one in spec.attentions if not spec.slides(one))


def count_step_bytes(model: ModelSource, quantization: str | None = None) -> int:
    """About what a step of one row reads. Only a GGUF's weights need to have been downloaded."""
    if not model.is_quantized:
        return int(count_weights(model.spec) * _bytes_per_weight(quantization))
    tensors, matrices = model.usual_tensors(), _list_matrices(model.spec)
    return int(sum(share * tensors[name].data.nbytes for name, _, share in matrices))


def count_held_bytes(model: ModelSource, quantization: str | None = None) -> int:
    """The same for all the weights."""
    if model.is_quantized:
        return sum(stored.data.nbytes for stored in model.tensors().values())
    return int(count_all_weights(model.spec) * _bytes_per_weight(quantization))


def _bytes_per_weight(quantization: str | None) -> float:
    block = BLOCK_TYPES.get((quantization or "").upper())
    return block.num_bytes / block.num_weights if block else VALUE_BYTES


def _list_matrices(spec: ModelSpec) -> Iterator[tuple[str, int, float]]:
    """With their weights, and their shares in use."""
    yield EMBEDDING if spec.tied_embeddings else HEAD, spec.vocab_size * spec.hidden_size, 1
    if spec.layer_input_width:
        yield LAYER_PROJECTION, spec.num_layers * spec.layer_input_width * spec.hidden_size, 1
    for depth, layer in enumerate(spec.layers):
        for name, shape in layer_shapes(spec, layer).items():
            if len(shape) == 2:
                yield f"model.layers.{depth}.{name}", math.prod(shape), share_in_use(name, layer)


class ModelSize:
    """Also of a model that only vLLM runs."""

    def __init__(self, model: ModelSource) -> None:
        self._config = model.config
        with explaining_config():
            self._spec = spec = _sketch(model)
        self.num_weights = count_all_weights(spec)

    @property
    def bytes_on_vllm(self) -> int:
        spec = self._spec
        tables = spec.vocab_size * spec.hidden_size * (1 if spec.tied_embeddings else 2)
        with explaining_config():
            return (
                VALUE_BYTES * tables + (self.num_weights - tables) * _read_bits(self._config) // 8
            )

    def kv_bytes(self, num_tokens: int, num_gpus: int = 1, value_bytes: int = VALUE_BYTES) -> int:
        """Of one sequence, on each GPU. Heads that are too few to share out are repeated."""
        of_keys = sum(
            one.head_dim
            * max(1, one.num_kv_heads // num_gpus)
            * min(num_tokens, one.window or num_tokens)
            for one in self._spec.list_caches()
        )
        of_states = sum(one.key_dim * one.value_width for one in self._spec.recurrents)
        return 2 * value_bytes * of_keys + 4 * of_states // num_gpus


def _sketch(model: ModelSource) -> ModelSpec:
    """A family that is unknown here is taken to have Llama's layers, perhaps with experts."""
    config, sizes = model.config, model.dimensions
    with suppress(UserError):
        if family := find_family(config):
            return family.describe(family.defaults | config)
    kinds = config.get("layer_types") or [FULL] * sizes.num_layers
    if config.get("kv_lora_rank") or {*kinds} - {FULL, SLIDING}:
        raise UserError("--dry-run cannot size this model's attention. vLLM checks at start.")
    heads = {name: getattr(sizes, name) for name in ("num_heads", "num_kv_heads", "head_dim")}
    layer = LayerSpec(Attention(**heads, rope=None, scale=1), config["intermediate_size"])
    names = ("num_experts", "num_local_experts", "n_routed_experts")
    if count := next((config[name] for name in names if config.get(name)), 0):
        width = config.get("moe_intermediate_size") or layer.mlp_width
        experts = Experts(count=count, num_chosen=1, width=width)
        shared = config.get("shared_expert_intermediate_size") or 0
        layer = replace(layer, mlp_width=shared, experts=experts)
    spec = ModelSpec(**vars(sizes), layers=(layer,) * len(kinds), biased_projections=frozenset())
    return spec.with_attentions(window=read_windows(kinds, config.get("sliding_window")))


def _read_bits(config: Json) -> int:
    match config.get("quantization_config"):
        case None:
            return 8 * VALUE_BYTES
        case {"bits": int(bits)} | {"config_groups": {"group_0": {"weights": {"num_bits": bits}}}}:
            return bits
        case {"quant_method": "fp8"}:
            return 8
        case _:
            raise UserError("--dry-run cannot size this quantisation. vLLM checks at start.")
