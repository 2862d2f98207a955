"""The parts of a Transformers config that all families spell alike."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from paradraft.core.errors import UserError
from paradraft.core.files import Json
from paradraft.models.spec import Dimensions, Experts

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"

# Their norms multiply by one plus the stored gain.
_CENTRED_GAINS = ("gemma", "gemma2", "gemma3", "qwen3_next", "qwen3_5", "qwen3_5_moe")


def name_family(config: Json) -> str:
    return str(config.get("model_type")).removesuffix("_text")


def read_dimensions(config: Json) -> Dimensions:
    family = name_family(config)
    with explaining_config():
        hidden_size = whole_number(config["hidden_size"])
        num_heads = whole_number(config["num_attention_heads"])
        if not (norm_epsilon := float(config.get("rms_norm_eps", 1e-6))) >= 0:
            raise ValueError(f"rms_norm_eps is {norm_epsilon}")
        if (cap := config.get("final_logit_softcapping") or None) and not cap > 0:
            raise ValueError(f"final_logit_softcapping is {cap}")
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
            logit_cap=cap,
        )


def read_layer_types(config: Json, usual: str, period: int) -> list[str]:
    """Unless they are listed, the last of each period has full attention."""
    depths = range(1, 1 + whole_number(config["num_hidden_layers"]))
    listed = config.get("layer_types") or [usual if n % period else FULL for n in depths]
    if unknown := {*listed} - {usual, FULL}:
        raise UserError(f"The layer type {min(unknown)!r} is not supported.")
    if len(listed) != len(depths):
        raise ValueError(f"it has {len(depths)} layers, but layer_types for {len(listed)}")
    return [*listed]


def read_windows(layer_types: list[str], window: int | None) -> list[int | None]:
    windows = {FULL: None, SLIDING: whole_number(window or 0) or None}
    if unknown := {*layer_types} - windows.keys():
        raise UserError(f"The layer type {min(unknown)!r} is not supported.")
    return [windows[layer_type] for layer_type in layer_types]


def read_experts(config: Json, num_chosen: Any, width: Any, **traits: bool) -> Experts:
    count = whole_number(config.get("num_local_experts") or config["num_experts"])
    if not 1 <= whole_number(num_chosen) <= count or not whole_number(width):
        raise ValueError(f"a token cannot choose {num_chosen} of {count} experts of width {width}")
    return Experts(count=count, num_chosen=num_chosen, width=width, **traits)


def require(config: Json, key: str, *supported: object) -> None:
    if config[key] not in supported:
        raise UserError(f"config.json sets {key} to {config[key]!r}, which is not supported.")


@contextmanager
def explaining_config() -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise UserError(f"config.json lacks {error}.") from error
    except (AttributeError, IndexError, TypeError, ValueError, ZeroDivisionError) as error:
        raise UserError(f"config.json holds a wrong value: {error}.") from error


def whole_number(value: Any) -> int:
    if type(value) is not int or value < 0:
        raise ValueError(f"{value!r} is not a whole number")
    return value
