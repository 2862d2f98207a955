"""A model in a GGUF, which holds its config, its tokenizer and its weights."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from tokenizers import Tokenizer

from paradraft.core.errors import UserError
from paradraft.core.files import Json
from paradraft.models.families import describe_model
from paradraft.models.gguf.config import naming, read_config, read_sampling_defaults, within
from paradraft.models.gguf.file import read_gguf
from paradraft.models.gguf.tensors import GgufTensors
from paradraft.models.gguf.vocabulary import Vocabulary
from paradraft.models.source import ModelSource
from paradraft.models.spec import ModelSpec
from paradraft.models.tensors import BLOCK_TYPES, Stored


class GgufModel(ModelSource):
    is_converted = True

    def __init__(self, name: str, parts: list[Path]) -> None:
        """A file that cannot be served is refused here, before any worker starts."""
        self.name = name
        self._keys, places = read_gguf(parts)
        self._config = read_config(self._keys, places, name)
        with naming(name):
            spec = self.spec
        self._tensors = GgufTensors(places, spec, self._keys["general.architecture"], name)
        self.is_quantized = any(place.format in BLOCK_TYPES for place in places.values())
        self._vocabulary = Vocabulary(self._keys, name)
        if (count := len(self._vocabulary.tokens)) > spec.vocab_size:
            raise UserError(f"{name} has {count} tokens, but embeds only {spec.vocab_size}.")

    @cached_property
    def spec(self) -> ModelSpec:
        return replace(describe_model(self._config), gain_offset=0)  # the file's gains have it

    @property
    def config(self) -> Json:
        return self._config

    @property
    def generation_config(self) -> Json:
        return read_sampling_defaults(self._keys)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        try:
            return self._vocabulary.build_tokenizer()
        except UserError:
            raise
        except Exception as error:  # the library raises nothing narrower
            raise UserError(f"Cannot read the tokenizer in {self.name}: {error}") from error

    @property
    def named_tokens(self) -> dict[str, str]:
        return self._vocabulary.named_tokens

    @property
    def chat_templates(self) -> dict[str, str]:
        usual = self._keys.get("tokenizer.chat_template")
        return within(self._keys, "tokenizer.chat_template.") | (
            {"default": usual} if usual else {}
        )

    @cached_property
    def eos_tokens(self) -> frozenset[int]:
        return self._vocabulary.eos_tokens

    @property
    def tokenizer_keys(self) -> Json:
        """As the file has them."""
        return {key: value for key, value in self._keys.items() if key.startswith("tokenizer.")}

    def tensors(self, *, may_download: bool = True) -> Mapping[str, Stored]:
        return self._tensors
