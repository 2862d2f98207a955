"""What the rest of the code may ask of a model, whichever format its files have."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from hashlib import sha256
from typing import TYPE_CHECKING

from paradraft.core.errors import UserError
from paradraft.core.files import Json
from paradraft.models.configs import explaining_config, read_dimensions, whole_number
from paradraft.models.families import describe_model, with_defaults
from paradraft.models.lora import Adapter
from paradraft.models.spec import Dimensions, ModelSpec
from paradraft.models.tensors import Fingerprint, Stored, fingerprint_norms, take_fingerprint

if TYPE_CHECKING:
    from tokenizers import Tokenizer


class ModelSource(ABC):
    """Opened once in a process, and passed on. Everything is in Transformers' terms."""

    name: str  # as the user gave it
    is_converted = False  # for llama.cpp, so its weights may be rounded, and vLLM cannot run it
    is_quantized = False
    adapter: Adapter | None = None

    @cached_property
    def dimensions(self) -> Dimensions:
        """Also of a family that only vLLM runs, whose defaults are then the usual ones."""
        with suppress(UserError):
            return self.spec
        return read_dimensions(with_defaults(self.config))

    @cached_property
    def spec(self) -> ModelSpec:
        """Refuses a model that the native engine cannot run."""
        return describe_model(self.config)

    def served_spec(
        self, quantization: str | None, max_model_len: int | None = None, cache_dtype: str = "auto"
    ) -> ModelSpec:
        if cache_dtype == "auto" and (self.is_quantized or quantization):
            cache_dtype = "float16"  # whose rounding is nothing beside the weights'
        with explaining_config():
            suppressed = map(whole_number, self.generation_config.get("suppress_tokens") or ())
            return replace(
                self.spec.for_length(max_model_len or self.spec.max_length),
                cache_dtype=cache_dtype,
                suppressed_tokens=tuple(n for n in suppressed if n < self.spec.vocab_size),
            )

    @cached_property
    def fingerprint(self) -> Fingerprint:
        own = take_fingerprint(self.tensors(), self.dimensions.num_layers)
        return own._replace(layers=self._with_adapter(own.layers))

    @cached_property
    def norms_fingerprint(self) -> str:
        return self._with_adapter(fingerprint_norms(self.tensors(), self.dimensions.gain_offset))

    def _with_adapter(self, digest: str) -> str:
        if not self.adapter:
            return digest
        return sha256(f"{digest}{self.adapter.digest}".encode()).hexdigest()[:16]

    @property
    @abstractmethod
    def config(self) -> Json:
        """Of the language model, even where it is part of a multimodal one."""

    @property
    @abstractmethod
    def generation_config(self) -> Json: ...

    @property
    @abstractmethod
    def tokenizer(self) -> "Tokenizer": ...

    @property
    @abstractmethod
    def named_tokens(self) -> dict[str, str]:
        """Such as `eos_token`."""

    @property
    @abstractmethod
    def chat_templates(self) -> dict[str, str]:
        """By name. The usual one is `default`."""

    @property
    @abstractmethod
    def eos_tokens(self) -> frozenset[int]: ...

    @abstractmethod
    def tensors(self, *, may_download: bool = True) -> Mapping[str, Stored]: ...

    def usual_tensors(self, *, may_download: bool = True) -> Mapping[str, Stored]:
        """With the names and shapes of `model_shapes`, if the native engine runs the model."""
        return self.tensors(may_download=may_download)
