"""A model as plain data, and the parts of a Transformers config that all families spell alike."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Self

from paradraft.core.errors import UserError
from paradraft.core.files import Json
from paradraft.models.rope import Rope
from paradraft.models.tensors import EMBEDDING, HEAD

Shapes = dict[str, tuple[int, ...]]

# Their norms multiply by one plus the stored gain.
_CENTRED_GAINS = ("gemma", "gemma2", "gemma3", "qwen3_next", "qwen3_5", "qwen3_5_moe")


@dataclass(frozen=True, kw_only=True)
class Dimensions:
    """What drafters and their training must know of a model, whatever its family."""

    vocab_size: int
    hidden_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    max_positions: int
    tied_embeddings: bool
    norm_epsilon: float
    gain_offset: float
    embedding_scale: float  # of the table's rows, on their way into the first layer
    logit_cap: float | None  # logits approach it smoothly


@dataclass(frozen=True)
class LayerSpec:
    window: int | None = None  # a row sees keys fewer than this many places back
    causal: bool = True  # otherwise a row also sees the rest of its span
    has_rope: bool = True


@dataclass(frozen=True, kw_only=True)
class ModelSpec(Dimensions):
    """All that the kernels need to run a stack of layers. No kernel knows a family."""

    intermediate_size: int
    rope: Rope
    layers: tuple[LayerSpec, ...]
    biased_projections: frozenset[str]
    has_qk_norms: bool = False
    may_round_cache: bool = False  # to 16 bits, which is nothing beside quantised weights

    def with_layers(self, **values: list[Any]) -> Self:
        """Fields of LayerSpec, each with a value for every layer."""
        for name, each in values.items():
            if len(each) != self.num_layers:
                raise ValueError(f"it has {self.num_layers} layers, but a {name} for {len(each)}")
        layers = (
            replace(layer, **{name: each[depth] for name, each in values.items()})
            for depth, layer in enumerate(self.layers)
        )
        return replace(self, layers=tuple(layers))


def layer_shapes(config: ModelSpec, attention_width: int) -> Shapes:
    """The tensors of one layer, whose attention reads rows of `attention_width`."""
    hidden, inner, head_dim = config.hidden_size, config.intermediate_size, config.head_dim
    projections = {
        "self_attn.q_proj": (config.num_heads * head_dim, attention_width),
        "self_attn.k_proj": (config.num_kv_heads * head_dim, attention_width),
        "self_attn.v_proj": (config.num_kv_heads * head_dim, attention_width),
        "self_attn.o_proj": (hidden, config.num_heads * head_dim),
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
    }
    gains = {"input_layernorm": hidden, "post_attention_layernorm": hidden}
    if config.has_qk_norms:
        gains |= {"self_attn.q_norm": head_dim, "self_attn.k_norm": head_dim}
    shapes: Shapes = {f"{name}.weight": (width,) for name, width in gains.items()}
    for name, shape in projections.items():
        shapes[f"{name}.weight"] = shape
        if name.partition(".")[2] in config.biased_projections:
            shapes[f"{name}.bias"] = shape[:1]
    return shapes


def model_shapes(spec: ModelSpec) -> Shapes:
    tables = [EMBEDDING] if spec.tied_embeddings else [EMBEDDING, HEAD]
    shapes: Shapes = dict.fromkeys(tables, (spec.vocab_size, spec.hidden_size))
    for name, shape in layer_shapes(spec, spec.hidden_size).items():
        shapes |= {f"model.layers.{layer}.{name}": shape for layer in range(spec.num_layers)}
    return shapes | {"model.norm.weight": (spec.hidden_size,)}


def read_dimensions(config: Json) -> Dimensions:
    family = str(config.get("model_type")).removesuffix("_text")
    with explaining_config():
        hidden_size = whole_number(config["hidden_size"])
        num_heads = whole_number(config["num_attention_heads"])
        if not (norm_epsilon := float(config.get("rms_norm_eps", 1e-6))) >= 0:
            raise ValueError(f"rms_norm_eps is {norm_epsilon}")
        return Dimensions(
            vocab_size=whole_number(config["vocab_size"]),
            hidden_size=hidden_size,
            num_layers=whole_number(config["num_hidden_layers"]),
            num_heads=num_heads,
            num_kv_heads=whole_number(config.get("num_key_value_heads") or num_heads),
            head_dim=whole_number(config.get("head_dim") or hidden_size // num_heads),
            max_positions=whole_number(config["max_position_embeddings"]),
            tied_embeddings=config.get("tie_word_embeddings", family.startswith("gemma")),
            norm_epsilon=norm_epsilon,
            gain_offset=float(family in _CENTRED_GAINS),
            embedding_scale=hidden_size**0.5 if family.startswith("gemma") else 1.0,
            logit_cap=config.get("final_logit_softcapping"),
        )


def read_windows(layer_types: list[str], window: int | None) -> list[int | None]:
    windows = {"full_attention": None, "sliding_attention": window and whole_number(window)}
    if unknown := {*layer_types} - windows.keys():
        raise UserError(f"The layer type {min(unknown)!r} is not supported.")
    return [windows[layer_type] for layer_type in layer_types]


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
