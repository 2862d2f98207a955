"""Rotary position embeddings and their scalings, as Transformers defines them."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from paradraft.core.errors import UserError


@dataclass(frozen=True, eq=False)
class Rope:
    inverse_frequencies: Tensor  # [head_dim / 2]
    magnitude: float
    max_positions: int

    def rotate(self, heads: Tensor, positions: Tensor) -> Tensor:
        """Rotates `heads` [..., rows, heads, head_dim] to `positions` [..., rows]."""
        return self.rotation(positions, heads.dtype)(heads)

    def rotation(self, positions: Tensor, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
        """The same, for many heads at those positions."""
        angles = positions[..., None, None] * self.inverse_frequencies.to(positions.device)
        cos, sin = ((part * self.magnitude).to(dtype) for part in (angles.cos(), angles.sin()))
        cos, sin = torch.cat([cos, cos], dim=-1), torch.cat([-sin, sin], dim=-1)
        return lambda heads: heads * cos + heads.roll(heads.shape[-1] // 2, dims=-1) * sin


def read_rope(config: dict[str, Any], head_dim: int, max_positions: int) -> Rope:
    """Reads either spelling: `rope_parameters`, or the older `rope_theta` and `rope_scaling`."""
    settings = {
        "rope_theta": config.get("rope_theta", 10_000.0),
        "partial_rotary_factor": config.get("partial_rotary_factor"),
        "original_max_position_embeddings": max_positions,
        **(config.get("rope_scaling") or config.get("rope_parameters") or {}),
    }
    if settings["partial_rotary_factor"] not in (None, 1):
        raise UserError("partial_rotary_factor is not supported.")
    frequencies = 1.0 / settings["rope_theta"] ** (torch.arange(0, head_dim, 2).float() / head_dim)

    match settings.get("rope_type", settings.get("type", "default")):
        case "default" | "dynamic":  # They differ only past max_positions, which we never serve.
            return Rope(frequencies, 1.0, max_positions)
        case "linear":
            return Rope(frequencies / settings["factor"], 1.0, max_positions)
        case "llama3":
            return Rope(_scale_llama3(frequencies, settings), 1.0, max_positions)
        case "yarn":
            return _scale_yarn(frequencies, settings, max_positions)
        case unknown:
            raise UserError(
                f"RoPE scaling {unknown!r} is not supported; linear, dynamic, llama3 and yarn are."
            )


def _scale_llama3(frequencies: Tensor, settings: dict[str, Any]) -> Tensor:
    turns = settings["original_max_position_embeddings"] * frequencies / (2 * math.pi)
    low, high = settings["low_freq_factor"], settings["high_freq_factor"]
    unscaled_share = ((turns - low) / (high - low)).clamp(0, 1)
    return torch.lerp(frequencies / settings["factor"], frequencies, unscaled_share)


def _scale_yarn(frequencies: Tensor, settings: dict[str, Any], max_positions: int) -> Rope:
    trained_positions = settings["original_max_position_embeddings"]
    factor = settings.get("factor") or max_positions / trained_positions
    num_pairs = len(frequencies)

    def pair_that_makes(turns: float) -> float:
        wavelength = trained_positions / turns
        return num_pairs * math.log(wavelength / (2 * math.pi), settings["rope_theta"])

    def gain(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(factor, 1))

    low = pair_that_makes(settings.get("beta_fast") or 32)
    high = pair_that_makes(settings.get("beta_slow") or 1)
    if settings.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * num_pairs - 1)
    scaled_share = ((torch.arange(num_pairs) - low) / (high - low or 0.001)).clamp(0, 1)

    magnitude = gain(1)
    if settings.get("attention_factor") is not None:
        magnitude = settings["attention_factor"]
    elif settings.get("mscale") and settings.get("mscale_all_dim"):
        magnitude = gain(settings["mscale"]) / gain(settings["mscale_all_dim"])
    return Rope(
        torch.lerp(frequencies, frequencies / factor, scaled_share),
        magnitude,
        max(max_positions, int(trained_positions * factor)),
    )
