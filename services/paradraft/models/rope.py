"""The settings of rotary position embeddings, as Transformers defines them."""

import math
from dataclasses import dataclass, replace
from typing import Literal

from paradraft.core.errors import UserError
from paradraft.core.files import Json


@dataclass(frozen=True)
class Rope:
    theta: float
    head_dim: int
    max_positions: int
    scaling: Literal["linear", "llama3", "yarn"] = "linear"
    factor: float = 1  # by which slow pairs are slowed
    ramp: tuple[float, float] = (0, 0)  # between slow and fast: turns for llama3, pairs for yarn
    trained_positions: int = 0
    magnitude: float = 1
    divisors: tuple[float, ...] = ()  # of each pair's speed, which is how a GGUF holds llama3


def read_rope(config: Json, head_dim: int, max_positions: int) -> Rope:
    """Reads either spelling: `rope_parameters`, or the older `rope_theta` and `rope_scaling`."""
    settings = {
        "rope_theta": config.get("rope_theta", 10_000.0),
        "partial_rotary_factor": config.get("partial_rotary_factor"),
        "original_max_position_embeddings": max_positions,
        **(config.get("rope_scaling") or config.get("rope_parameters") or {}),
    }
    if settings["partial_rotary_factor"] not in (None, 1):
        raise UserError("partial_rotary_factor is not supported.")
    if settings.get("rope_dim") not in (None, head_dim):
        raise UserError("A rope_dim other than head_dim is not supported.")
    divisors = tuple(settings.get("divisors", ()))
    plain = Rope(float(settings["rope_theta"]), head_dim, max_positions, divisors=divisors)
    if not 0 < plain.theta < math.inf:
        raise ValueError(f"rope_theta is {plain.theta}")
    match settings.get("rope_type", settings.get("type", "default")):
        case "default" | "dynamic":  # They differ only past max_positions, which we never serve.
            return plain
        case "linear":
            return replace(plain, factor=float(settings["factor"]))
        case "llama3":
            return replace(
                plain,
                scaling="llama3",
                factor=float(settings["factor"]),
                ramp=(float(settings["low_freq_factor"]), float(settings["high_freq_factor"])),
                trained_positions=int(settings["original_max_position_embeddings"]),
            )
        case "yarn":
            return _read_yarn(plain, settings)
        case unknown:
            raise UserError(
                f"RoPE scaling {unknown!r} is not supported; linear, dynamic, llama3 and yarn are."
            )


def _read_yarn(plain: Rope, settings: Json) -> Rope:
    trained_positions = settings["original_max_position_embeddings"]
    factor = settings.get("factor") or plain.max_positions / trained_positions

    def pair_that_makes(turns: float) -> float:
        wavelength = trained_positions / turns
        return plain.head_dim // 2 * math.log(wavelength / (2 * math.pi), plain.theta)

    def gain(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(factor, 1))

    low = pair_that_makes(settings.get("beta_fast") or 32)
    high = pair_that_makes(settings.get("beta_slow") or 1)
    if settings.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    magnitude = gain(1)
    if settings.get("attention_factor") is not None:
        magnitude = settings["attention_factor"]
    elif settings.get("mscale") and settings.get("mscale_all_dim"):
        magnitude = gain(settings["mscale"]) / gain(settings["mscale_all_dim"])
    return replace(
        plain,
        max_positions=max(plain.max_positions, int(trained_positions * factor)),
        scaling="yarn",
        factor=factor,
        ramp=(max(low, 0), min(high, plain.head_dim - 1)),
        magnitude=magnitude,
    )
