"""What a drafter is, whichever format it was stored in."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

from paradraft.core.errors import UserError
from paradraft.models.configs import explaining_config
from paradraft.models.families import gemma4, qwen3
from paradraft.models.rope import Rope
from paradraft.models.source import ModelSource
from paradraft.models.spec import ModelSpec

Algorithm = Literal["eagle3", "peagle", "dflash", "dspark"]

EAGLE_FAMILY = ("eagle3", "peagle")
GEMMA_DSPARK = "Gemma4DSparkModel"
LAYER_TYPES = ("llama", "qwen3")
MAX_TRAINED_DRAFTS = 64
_HALVES_KEYS = ("rope_is_neox_style", "is_neox_style")


class Origin(NamedTuple):
    """What a checkpoint says of the verifier that it was made for."""

    name: str | None = None
    architectures: tuple[str, ...] = ()
    fingerprint: str | None = None  # of its embedding
    layers_fingerprint: str | None = None
    hidden_size: int | None = None  # when it is not the drafter's own
    num_layers: int | None = None
    norms_fingerprint: str | None = None

    def is_of(self, model: ModelSource) -> bool:
        """Or of a rounded copy of it. What was not recorded fits any."""
        if self.norms_fingerprint not in (None, model.norms_fingerprint):
            return False
        return model.is_converted or model.fingerprint.fits(
            self.fingerprint, self.layers_fingerprint
        )


class Calibration(NamedTuple):
    """A slope and an offset for the confidence logit of each position."""

    greedy: list[tuple[float, float]]
    sampled: list[tuple[float, float]]  # at temperature 1
    head_share: float  # of the logit that was fitted. The rest is that of the likeliest token

    def list_fits(self, num_drafts: int) -> list[list[tuple[float, float]]]:
        """The greedy ones, and the sampled. Positions beyond the fitted ones take the last fit."""
        return [
            [*fits, *fits[-1:] * num_drafts][:num_drafts] for fits in (self.greedy, self.sampled)
        ]


class Scales(NamedTuple):
    """Around a block drafter's layers. The names are those of z-lab's keys."""

    input_embedding_scale: float = 1.0
    output_multiplier: float = 1.0
    final_logit_softcapping: float = 0.0  # after the multiplier; 0 for no cap

    @property
    def in_use(self) -> dict[str, float]:
        usual = self._field_defaults
        return {key: value for key, value in self._asdict().items() if value != usual[key]}


NO_SCALES = Scales()


class DFlash2Sizes(NamedTuple):
    """Of what DFlash2 adds to DFlash. The names are those of its makers' keys."""

    conv_kernel_size: int  # slots that a convolution reads
    conv_group_size: int  # channels that share the part of a kernel that depends on the input
    selector_rank: int
    selector_top_k: int


@dataclass(frozen=True, kw_only=True)
class DrafterConfig:
    algorithm: Algorithm
    layers: dict[str, Any]  # a Transformers config
    origin: Origin
    tap_layers: tuple[int, ...]  # the residual stream after so many layers; ascending
    num_drafts: int  # a round, as trained
    draft_vocab_size: int
    mask_token: int | None = None  # for all but EAGLE-3

    # EAGLE-3 and P-EAGLE
    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_before_residual: bool = False
    norm_output: bool = False

    # DFlash and DSpark
    sample_from_anchor: bool = False  # otherwise the anchor's slot predicts nothing
    causal: bool | None = None  # within the block; None makes only sliding layers causal
    scales: Scales = NO_SCALES
    dflash2: DFlash2Sizes | None = None

    # DSpark
    markov_rank: int = 0
    enable_confidence_head: bool = False
    confidence_head_with_markov: bool = False
    calibration: Calibration | None = None

    def __post_init__(self) -> None:
        model_type = self.layers.get("model_type")
        if model_type not in LAYER_TYPES and not self.has_gemmas_layers:
            raise UserError(
                f"Layers of type {model_type!r} are not supported; llama and qwen3 are."
            )
        vocab_size, taps = self.decoder.vocab_size, self.tap_layers
        if not taps or taps != tuple(sorted(set(taps))):
            raise ValueError(f"it must tap layers in ascending order, not {list(taps)}")
        if not 1 <= self.num_drafts <= MAX_TRAINED_DRAFTS:
            raise ValueError(
                f"it must draft 1 to {MAX_TRAINED_DRAFTS} tokens, not {self.num_drafts}"
            )
        if not 1 <= self.draft_vocab_size <= vocab_size:
            raise ValueError(f"draft_vocab_size must lie between 1 and {vocab_size}")
        if self.algorithm != "eagle3" and self.mask_token not in range(vocab_size):
            raise ValueError(f"mask_token_id is {self.mask_token}, outside the vocabulary")
        if self.norm_before_fc and self.fc_norm:
            raise ValueError("norm_before_fc and fc_norm exclude each other")
        for key, value in self.scales.in_use.items():
            if not 0 < value < math.inf:
                raise ValueError(f"{key} must be a positive number, not {value}")
        for key in _HALVES_KEYS:
            if not isinstance(self.layers.get(key), bool | None):
                raise ValueError(f"{key} is {self.layers[key]!r}, not true or false")
        if self.dflash2:
            self._check_dflash2(self.dflash2)

    def _check_dflash2(self, sizes: DFlash2Sizes) -> None:
        decoder = self.decoder
        if self.algorithm != "dflash" or self.draft_vocab_size != decoder.vocab_size:
            raise UserError("DFlash2 cannot have DSpark's heads or a reduced vocabulary.")
        for key, size in sizes._asdict().items():
            if not 1 <= size <= decoder.vocab_size:
                raise ValueError(f"{key} must lie between 1 and {decoder.vocab_size}")
        if decoder.hidden_size % sizes.conv_group_size:
            raise ValueError("conv_group_size must divide hidden_size")

    @property
    def kind(self) -> str:
        """The algorithm, with DFlash2 told from DFlash."""
        return "dflash2" if self.dflash2 else self.algorithm

    @property
    def is_eagle(self) -> bool:
        return self.algorithm in EAGLE_FAMILY

    @property
    def is_causal(self) -> bool:
        """In every layer, so that no slot depends on a later one."""
        return all(mask.causal for mask in self.decoder.attentions)

    @property
    def has_gemmas_layers(self) -> bool:
        return self.layers.get("architectures") == [GEMMA_DSPARK]

    def require_trainable(self) -> None:
        """Only the served networks compute these."""
        parts = ["DFlash2's convolutions"] * bool(self.dflash2) + [*self.scales.in_use]
        if parts := ["Gemma 4's layers"] if self.has_gemmas_layers else parts:
            raise UserError(f"A drafter with {' and '.join(parts)} can be served, but not trained.")

    @property
    def rotates_neighbours(self) -> bool:
        """As stored. Our RoPE pairs the two halves of a head."""
        return any(self.layers.get(key) is False for key in _HALVES_KEYS)

    @cached_property
    def decoder(self) -> ModelSpec:
        if self.has_gemmas_layers:
            with explaining_config():
                decoder = gemma4.describe(gemma4.UNIFIED_DEFAULTS | self.layers)
            return decoder.with_attentions(causal=[False] * decoder.num_layers)
        # Only Qwen's config class drops the window when use_sliding_window is not set.
        is_llama = self.layers["model_type"] == "llama"
        config = self.layers | ({"use_sliding_window": True} if is_llama else {})
        with explaining_config():
            decoder = qwen3.describe(config)
        if self.is_eagle:
            return replace(decoder, has_qk_norms=not is_llama)
        windows = (one.window for one in decoder.attentions)
        causal = [window is not None if self.causal is None else self.causal for window in windows]
        return decoder.with_attentions(causal=causal)  # with their norms even when labelled llama

    @property
    def rope(self) -> Rope:
        return self.decoder.ropes[0]

    @property
    def state_width(self) -> int:
        return self.origin.hidden_size or self.decoder.hidden_size

    @property
    def feature_width(self) -> int:
        return len(self.tap_layers) * self.state_width

    @property
    def num_idle_slots(self) -> int:
        """At the start of a block."""
        return 0 if self.sample_from_anchor else 1

    @property
    def max_context(self) -> int:
        """Older states change no draft, or lie further back than the drafter was made to see."""
        limit = self.decoder.max_length
        windows = [mask.window or limit for mask in self.decoder.attentions]
        # EAGLE's context passes through the layers, so each adds its reach.
        return min(limit, sum(windows)) if self.is_eagle else max(windows)

    def attention_width(self, layer: int) -> int:
        """EAGLE's first layer reads a token's embedding beside the state."""
        return self.decoder.hidden_size * (2 if self.is_eagle and layer == 0 else 1)
