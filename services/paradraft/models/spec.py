"""A model as plain data: all that the kernels need to run it. No kernel knows a family."""

from dataclasses import dataclass, replace
from typing import Any, Literal, Self

from paradraft.models.rope import Rope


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
    gain_offset: float  # that a norm adds to its stored gain
    embedding_scale: float  # of the table's rows, on their way into the first layer
    logit_cap: float | None  # logits approach it smoothly


@dataclass(frozen=True, kw_only=True)
class Attention:
    num_heads: int
    num_kv_heads: int
    head_dim: int
    rope: Rope | None
    scale: float  # of the scores
    window: int | None = None  # a row sees keys fewer than this many places back
    causal: bool = True  # otherwise a row also sees the rest of its span
    has_values: bool = True  # otherwise the keys' projection serves for both
    source: int | None = None  # an earlier layer, whose keys and values it reads
    norms_values: bool = False  # without a gain
    has_gate: bool = False  # on its output

    @property
    def group_size(self) -> int:
        return self.num_heads // self.num_kv_heads


@dataclass(frozen=True, kw_only=True)
class Recurrent:
    """A gated DeltaNet: a short convolution, and then a matrix of memory for each value head."""

    num_key_heads: int
    num_value_heads: int
    key_dim: int
    value_dim: int
    kernel_size: int
    cycles_key_heads: bool = False  # as a GGUF's value heads do. Otherwise neighbours share one

    @property
    def value_width(self) -> int:
        return self.num_value_heads * self.value_dim

    @property
    def num_channels(self) -> int:
        """Of the convolution: queries, keys and values."""
        return 2 * self.num_key_heads * self.key_dim + self.value_width


@dataclass(frozen=True, kw_only=True)
class Experts:
    count: int
    num_chosen: int  # for a row
    width: int
    renormalises: bool = True  # so that the shares of those chosen add up to 1
    gates_mlp: bool = False  # the one beside them
    has_own_norms: bool = False  # before the router, around the experts, and after that MLP


@dataclass(frozen=True)
class LayerSpec:
    mixer: Attention | Recurrent
    mlp_width: int  # 0 if experts take its place
    experts: Experts | None = None


@dataclass(frozen=True, kw_only=True)
class ModelSpec(Dimensions):
    layers: tuple[LayerSpec, ...]
    biased_projections: frozenset[str]
    activation: Literal["silu", "gelu"] = "silu"  # that GELU is the one with tanh
    has_qk_norms: bool = False
    has_post_norms: bool = False  # on what a mixer or an MLP adds to the stream
    scales_layers: bool = False  # each multiplies the stream by a number of its own
    layer_input_width: int = 0  # of an embedding that each layer has for itself
    mtp_layer: LayerSpec | None = None  # of a drafter that may be among its weights

    # How it is served
    cache_dtype: str = "auto"  # of keys and values: a value of --kv-cache-dtype
    cached_window: int = 0  # layers with a window keep only so many tokens, in blocks of their own
    suppressed_tokens: tuple[int, ...] = ()

    @property
    def attentions(self) -> list[Attention]:
        return [layer.mixer for layer in self.layers if isinstance(layer.mixer, Attention)]

    @property
    def recurrents(self) -> list[Recurrent]:
        return [layer.mixer for layer in self.layers if isinstance(layer.mixer, Recurrent)]

    @property
    def ropes(self) -> list[Rope]:
        return [*dict.fromkeys(one.rope for one in self.attentions if one.rope)]

    @property
    def max_length(self) -> int:
        """Of a text. YaRN may stretch it beyond `max_positions`."""
        return max([self.max_positions, *(rope.max_positions for rope in self.ropes)])

    def slides(self, attention: Attention) -> bool:
        return bool(self.cached_window and attention.window)

    def list_caches(self, *, sliding: bool = False) -> list[Attention]:
        """The layers that keep keys and values in one kind of block."""
        own = (one for one in self.attentions if one.source is None)
        return [one for one in own if self.slides(one) == sliding]

    def with_attentions(self, **values: list[Any]) -> Self:
        """Fields of Attention, each with a value for every layer."""
        for name, each in values.items():
            if len(each) != self.num_layers:
                raise ValueError(f"it has {self.num_layers} layers, but a {name} for {len(each)}")
        layers = [*self.layers]
        for depth, layer in enumerate(layers):
            if isinstance(layer.mixer, Attention):
                own = {name: each[depth] for name, each in values.items()}
                layers[depth] = replace(layer, mixer=replace(layer.mixer, **own))
        return replace(self, layers=tuple(layers))

    def for_length(self, length: int) -> Self:
        """For texts of up to that length, which alone chooses LongRoPE's factors."""

        def fit(layer: LayerSpec) -> LayerSpec:
            if not isinstance(mixer := layer.mixer, Attention):
                return layer
            window = mixer.window if (mixer.window or length) < length else None
            rope = mixer.rope and mixer.rope.for_length(length)
            return replace(layer, mixer=replace(mixer, window=window, rope=rope))

        fitted = replace(self, layers=tuple(map(fit, self.layers)))
        windows = [one.window or 0 for one in fitted.attentions]
        return replace(fitted, cached_window=max(windows, default=0))
