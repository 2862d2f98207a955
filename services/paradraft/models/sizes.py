"""A verifier's weights and KV cache, for dense and mixture-of-experts models with attention."""

from typing import Any, NamedTuple

from paradraft.core.errors import UserError
from paradraft.models.source import ModelSource
from paradraft.models.spec import Dimensions, ModelSpec, explaining_config
from paradraft.models.tensors import BLOCK_TYPES

VALUE_BYTES = 2  # bf16


def count_weights(spec: ModelSpec) -> int:
    """Those that a step of the native engine multiplies by."""
    attention = 2 * (spec.num_heads + spec.num_kv_heads) * spec.head_dim
    per_layer = attention + 3 * spec.intermediate_size
    return spec.hidden_size * (spec.num_layers * per_layer + spec.vocab_size)


def count_step_bytes(model: ModelSource, quantization: str | None = None) -> int:
    """About what such a step reads. Only a GGUF's weights need to have been downloaded."""
    if model.is_quantized:
        return sum(stored.data.nbytes for stored in model.tensors().values())
    if not quantization:
        return VALUE_BYTES * count_weights(model.spec)
    block = BLOCK_TYPES[quantization.upper()]
    return count_weights(model.spec) * block.num_bytes // block.num_weights


class _Attention(NamedTuple):
    num_kv_heads: int
    head_dim: int
    window: int | None
    has_values: bool  # otherwise its keys' projection serves for both


class ModelSize:
    def __init__(self, model: ModelSource) -> None:
        sizes, config, hidden = model.dimensions, model.config, model.dimensions.hidden_size
        with explaining_config():
            self._layers = _read_attention(config, sizes)
            table = sizes.vocab_size * hidden * (1 if sizes.tied_embeddings else 2)
            in_layers = sum(
                hidden
                * layer.head_dim
                * (2 * sizes.num_heads + (1 + layer.has_values) * layer.num_kv_heads)
                + _count_mlp_weights(config, depth)
                for depth, layer in enumerate(self._layers)
            )
            self.num_weights = table + in_layers
            self.bytes_on_vllm = VALUE_BYTES * table + in_layers * _read_bits(config) // 8

    def kv_bytes(self, num_tokens: int, num_gpus: int = 1) -> int:
        """Of one sequence, on each GPU. Heads that are too few to share out are repeated."""
        return sum(
            2
            * VALUE_BYTES
            * head_dim
            * max(1, heads // num_gpus)
            * min(num_tokens, window or num_tokens)
            for heads, head_dim, window, _ in self._layers
        )


def _read_attention(config: dict[str, Any], sizes: Dimensions) -> list[_Attention]:
    kinds = config.get("layer_types") or ["full_attention"] * sizes.num_layers
    if config.get("kv_lora_rank") or set(kinds) - {"full_attention", "sliding_attention"}:
        raise UserError("--dry-run cannot size latent or linear attention. vLLM checks at start.")
    usual = _Attention(sizes.num_kv_heads, sizes.head_dim, None, True)
    by_kind = {
        "sliding_attention": usual._replace(window=config.get("sliding_window")),
        "full_attention": _Attention(  # Gemma 4's have a shape of their own
            config.get("num_global_key_value_heads") or usual.num_kv_heads,
            config.get("global_head_dim") or usual.head_dim,
            None,
            not config.get("attention_k_eq_v"),
        ),
    }
    layers = [by_kind[kind] for kind in kinds]
    for depth, own in (config.get("per_layer_config") or {}).items():
        layer = layers[int(depth)]
        layers[int(depth)] = layer._replace(
            num_kv_heads=own.get("num_key_value_heads", layer.num_kv_heads),
            head_dim=own.get("head_dim", layer.head_dim),
        )
    return layers


def _count_mlp_weights(config: dict[str, Any], depth: int) -> int:
    names = ("num_experts", "num_local_experts", "n_routed_experts")
    num_experts = next((config[name] for name in names if config.get(name)), 0)
    width = config["intermediate_size"]
    if num_experts and depth not in (config.get("mlp_only_layers") or ()):
        shared = width if config.get("enable_moe_block") else 0
        shared += config.get("shared_expert_intermediate_size") or 0
        width = shared + num_experts * (config.get("moe_intermediate_size") or width)
    return 3 * config["hidden_size"] * width


def _read_bits(config: dict[str, Any]) -> int:
    match config.get("quantization_config"):
        case None:
            return 8 * VALUE_BYTES
        case {"bits": int(bits)} | {"config_groups": {"group_0": {"weights": {"num_bits": bits}}}}:
            return bits
        case {"quant_method": "fp8"}:
            return 8
        case _:
            raise UserError("--dry-run cannot size this quantisation. vLLM checks at start.")
