"""The shape of a stack of decoder layers, read from a Transformers config."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from paradraft.core.errors import UserError
from paradraft.models.hub import read_json
from paradraft.models.rope import Rope, read_rope

ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
}


@dataclass(frozen=True)
class LayerSpec:
    window: int | None = None  # a row sees keys fewer than this many places back
    causal: bool = True  # otherwise a row also sees the rest of its span


@dataclass(frozen=True)
class ModelSpec:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    norm_epsilon: float
    rope: Rope
    masks: tuple[LayerSpec, ...]  # one a layer
    has_qk_norms: bool
    biased_projections: frozenset[str]
    tied_embeddings: bool

    @property
    def num_layers(self) -> int:
        return len(self.masks)


def read_model_config(folder: Path) -> ModelSpec:
    """The config of a verifier, or a refusal that names what is not supported."""
    config = read_json(folder / "config.json")
    model_type = config.get("model_type")
    expected = ARCHITECTURES.get(str(model_type))
    architectures = config.get("architectures") or [expected]
    if expected is None or expected not in architectures:
        raise UserError(
            f"The architecture {architectures[0] or 'of this model'} (model_type {model_type!r}) "
            f"is not supported. Supported: {', '.join(ARCHITECTURES.values())}. Try --engine vllm."
        )
    if quantization := config.get("quantization_config"):
        method = quantization.get("quant_method", "quantization_config")
        raise UserError(f"Quantised models ({method}) are not supported. Try --engine vllm.")
    return parse_decoder_config(config)


def parse_decoder_config(config: dict[str, Any]) -> ModelSpec:
    if config.get("hidden_act", "silu") != "silu":
        raise UserError(f"The activation {config['hidden_act']!r} is not supported; silu is.")
    with explaining_config():
        num_heads = whole_number(config["num_attention_heads"])
        hidden_size = whole_number(config["hidden_size"])
        head_dim = whole_number(config.get("head_dim") or hidden_size // num_heads)
        parsed = ModelSpec(
            vocab_size=whole_number(config["vocab_size"]),
            hidden_size=hidden_size,
            intermediate_size=whole_number(config["intermediate_size"]),
            num_heads=num_heads,
            num_kv_heads=whole_number(config.get("num_key_value_heads") or num_heads),
            head_dim=head_dim,
            norm_epsilon=float(config.get("rms_norm_eps", 1e-6)),
            rope=read_rope(config, head_dim, whole_number(config["max_position_embeddings"])),
            masks=_read_masks(config),
            has_qk_norms=config["model_type"] == "qwen3",
            biased_projections=_read_biases(config),
            tied_embeddings=config.get("tie_word_embeddings", False),
        )
        if not parsed.masks or num_heads % parsed.num_kv_heads or head_dim % 2:
            raise ValueError("it needs a layer, whole groups of heads and an even head_dim")
    return parsed


@contextmanager
def explaining_config() -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise UserError(f"config.json lacks {error}.") from error
    except (TypeError, ValueError, ZeroDivisionError) as error:
        raise UserError(f"config.json holds a wrong value: {error}.") from error


def whole_number(value: Any) -> int:
    if type(value) is not int or value < 0:
        raise ValueError(f"{value!r} is not a whole number")
    return value


def _read_masks(config: dict[str, Any]) -> tuple[LayerSpec, ...]:
    window = config.get("sliding_window") if config.get("use_sliding_window") else None
    num_full_layers = config.get("max_window_layers", 28)
    layer_types = config.get("layer_types") or [
        "full_attention" if layer < num_full_layers else "sliding_attention"
        for layer in range(config["num_hidden_layers"])
    ]
    sliding = LayerSpec(window and whole_number(window))
    masks = {"full_attention": LayerSpec(), "sliding_attention": sliding}
    if unknown := set(layer_types) - set(masks):
        raise UserError(f"The layer type {min(unknown)!r} is not supported.")
    return tuple(masks[layer_type] for layer_type in layer_types)


def _read_biases(config: dict[str, Any]) -> frozenset[str]:
    if config["model_type"] == "qwen2":
        return frozenset({"q_proj", "k_proj", "v_proj"})
    attention = ["q_proj", "k_proj", "v_proj", "o_proj"] if config.get("attention_bias") else []
    mlp = ["gate_proj", "up_proj", "down_proj"] if config.get("mlp_bias") else []
    return frozenset(attention + mlp)
