"""The settings of rotary position embeddings, as Transformers defines them."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Literal, Self

from paradraft.core.errors import UserError
from paradraft.core.files import Json

PARTIAL, QUERY_GROWTH = "partial_rotary_factor", "llama_4_scaling_beta"
_UNDERSTOOD = {
    *("rope_type", "type", "rope_theta", "factor", "original_max_position_embeddings"),
    *("low_freq_factor", "high_freq_factor", "short_factor", "long_factor"),
    *("beta_fast", "beta_slow", "truncate", "attention_factor", "mscale", "mscale_all_dim"),
    *("rope_dim", "divisors"),  # from a GGUF
    *("finetuned", "max_position_embeddings"),  # labels
    "attn_factor",  # which Transformers passes over too
    *("mrope_section", "mrope_interleaved"),  # text has the same position in every section
}


@dataclass(frozen=True)
class Rope:
    theta: float
    width: int  # of the part of a head that turns
    max_positions: int
    scaling: Literal["linear", "llama3", "yarn"] = "linear"
    factor: float = 1  # by which slow pairs are slowed
    ramp: tuple[float, float] = (0, 0)  # between slow and fast: turns for llama3, pairs for yarn
    trained_positions: int = 0
    magnitude: float = 1
    divisors: tuple[float, ...] = ()  # of each pair's speed
    long_divisors: tuple[float, ...] = ()  # LongRoPE's, if texts may outgrow the trained length
    query_growth: float = 0  # times the logarithm of the trained lengths that a position has begun

    def for_length(self, length: int) -> Self:
        is_long = self.long_divisors and length > self.trained_positions
        return replace(self, divisors=self.long_divisors) if is_long else self


def read_rope(config: Json, head_dim: int, max_positions: int, more: Collection[str] = ()) -> Rope:
    """Reads either spelling: `rope_parameters`, or the older `rope_theta` and `rope_scaling`.

    `more` has those of PARTIAL and QUERY_GROWTH that the family knows.
    """
    settings = {
        "rope_theta": config.get("rope_theta", 10_000.0),
        PARTIAL: config.get(PARTIAL),
        "original_max_position_embeddings": max_positions,
        **(config.get("rope_scaling") or config.get("rope_parameters") or {}),
    }
    share = float(settings[PARTIAL] or 1)
    unknown = settings.keys() - {*_UNDERSTOOD, *more, *[PARTIAL] * (share == 1)}
    if refused := [key for key in unknown if settings[key] is not None]:
        raise UserError(f"The RoPE setting {min(refused)} is not supported.")
    if (width := settings.get("rope_dim") or int(head_dim * share)) != head_dim and not more:
        raise UserError("A rope_dim other than head_dim is not supported.")
    if not 0 < (theta := float(settings["rope_theta"])) < math.inf:
        raise ValueError(f"rope_theta is {theta}")
    if width not in range(2, head_dim + 1, 2):
        raise ValueError(f"RoPE cannot turn {width} of a head's {head_dim} numbers")
    plain = Rope(
        *(theta, width, max_positions),
        trained_positions=int(settings["original_max_position_embeddings"]),
        query_growth=float(settings.get(QUERY_GROWTH) or 0),
    )
    if plain.trained_positions < 1:
        raise ValueError("original_max_position_embeddings must be positive")
    rope = _scale(plain, settings, head_dim)
    if "divisors" in settings:
        return replace(rope, divisors=_read_divisors(settings, "divisors", rope))
    return rope


def _scale(plain: Rope, settings: Json, head_dim: int) -> Rope:
    match settings.get("rope_type", settings.get("type", "default")):
        case "default" | "dynamic":  # They differ only past max_positions, which we never serve.
            return plain
        case "linear":
            return replace(plain, factor=float(settings["factor"]))
        case "llama3":
            ramp = float(settings["low_freq_factor"]), float(settings["high_freq_factor"])
            return replace(plain, scaling="llama3", factor=float(settings["factor"]), ramp=ramp)
        case "yarn":
            return _read_yarn(plain, settings)
        case "longrope":
            return _read_longrope(plain, settings)
        case "proportional":  # the whole head is paired, and the slow pairs stand still
            divisors = (1.0,) * (plain.width // 2) + (math.inf,) * ((head_dim - plain.width) // 2)
            factor = float(settings.get("factor", 1))
            return replace(plain, width=head_dim, factor=factor, divisors=divisors)
        case unknown:
            raise UserError(f"RoPE scaling {unknown!r} is not supported.")


def _read_longrope(plain: Rope, settings: Json) -> Rope:
    stretch = settings.get("factor") or plain.max_positions / plain.trained_positions
    usual = math.sqrt(1 + math.log(max(stretch, 1), plain.trained_positions))
    return replace(
        plain,
        divisors=_read_divisors(settings, "short_factor", plain),
        long_divisors=_read_divisors(settings, "long_factor", plain),
        magnitude=float(settings.get("attention_factor") or usual),
    )


def _read_divisors(settings: Json, key: str, rope: Rope) -> tuple[float, ...]:
    divisors = tuple(map(float, settings[key]))
    if len(divisors) != rope.width // 2 or not all(one > 0 for one in divisors):
        raise ValueError(f"RoPE's {key} must be {rope.width // 2} positive numbers")
    return divisors


def _read_yarn(plain: Rope, settings: Json) -> Rope:
    trained_positions = plain.trained_positions
    factor = settings.get("factor") or plain.max_positions / trained_positions

    def pair_that_makes(turns: float) -> float:
        wavelength = trained_positions / turns
        return plain.width // 2 * math.log(wavelength / (2 * math.pi), plain.theta)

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
        ramp=(max(low, 0), min(high, plain.width - 1)),
        magnitude=magnitude,
    )
