"""A model in Transformers' layout: JSON files beside safetensors."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Self

from paradraft.core.errors import UserError
from paradraft.core.files import Json, read_json
from paradraft.models.bundles import transformers_bundles, unbundle
from paradraft.models.hub import find_folder
from paradraft.models.safetensors import Safetensors
from paradraft.models.source import ModelSource
from paradraft.models.tensors import PlacedTensors, Stored

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_FILES = ["config.json", "tokenizer.json", "tokenizer_config.json"]
_OPTIONAL_FILES = ["generation_config.json", "special_tokens_map.json", "chat_template.jinja"]


class HuggingFaceModel(ModelSource):
    def __init__(self, name: str, folder: Path) -> None:
        self.name, self.folder = name, folder

    @classmethod
    def find(cls, name: str) -> Self:
        return cls(name, find_folder(name, _FILES, _OPTIONAL_FILES))

    @cached_property
    def config(self) -> Json:
        whole = self._read("config.json")
        architectures = {"architectures": whole.get("architectures")}
        return whole | (whole.get("text_config") or {}) | architectures

    @property
    def generation_config(self) -> Json:
        return self._read("generation_config.json")

    @cached_property
    def tokenizer(self) -> "Tokenizer":
        """With the tokens that only tokenizer_config.json lists, which Transformers adds too."""
        from tokenizers import AddedToken, Tokenizer

        listed = self._tokenizer_config.get("added_tokens_decoder") or {}
        try:
            codec = Tokenizer.from_file(str(self.folder / "tokenizer.json"))
            known = codec.get_added_tokens_decoder()
            for number in sorted(listed, key=int):
                fields = {key: value for key, value in listed[number].items() if key != "__type"}
                if (token := AddedToken(**fields)) != known.get(int(number)):
                    (codec.add_special_tokens if token.special else codec.add_tokens)([token])
        except Exception as error:  # the library raises nothing narrower
            raise UserError(f"Cannot read the tokenizer in {self.folder}: {error}") from error
        codec.no_truncation()
        codec.no_padding()
        return codec

    @property
    def named_tokens(self) -> dict[str, str]:
        return {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in self._tokenizer_config.items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }

    @property
    def chat_templates(self) -> dict[str, str]:
        path, listed = self.folder / "chat_template.jinja", self._tokenizer_config
        found = path.read_text(encoding="utf-8") if path.exists() else listed.get("chat_template")
        if isinstance(found, list):
            return {entry["name"]: entry["template"] for entry in found}
        return {"default": found} if found else {}

    @cached_property
    def eos_tokens(self) -> frozenset[int]:
        whole, tokens = self._read("config.json"), set[int]()
        for config in ((whole.get("text_config") or {}) | whole, self.generation_config):
            eos = config.get("eos_token_id")
            tokens.update([eos] if isinstance(eos, int) else eos or [])
        # Chat fine-tunes often name their end of turn only in the tokenizer, which is slow to read.
        text = self.named_tokens.get("eos_token")
        listed = self._tokenizer_config.get("added_tokens_decoder") or {}
        is_known = any(listed.get(str(token), {}).get("content") == text for token in tokens)
        if text and not is_known and (token := self.tokenizer.token_to_id(text)) is not None:
            tokens.add(token)
        return frozenset(tokens)

    def tensors(self, *, may_download: bool = True) -> PlacedTensors:
        if may_download and not Path(self.name).is_dir():
            self.folder = find_folder(self.name, _FILES, _OPTIONAL_FILES, weights=True)
        return Safetensors(self.folder, rename=lambda name: name.replace("language_model.", ""))

    def usual_tensors(self, *, may_download: bool = True) -> Mapping[str, Stored]:
        stored = self.tensors(may_download=may_download)
        try:
            spec = self.spec
        except UserError:
            return stored
        parts = unbundle(stored.places, transformers_bundles(spec), spec, self.name)
        return PlacedTensors(parts | stored.places)

    @cached_property
    def _tokenizer_config(self) -> Json:
        return self._read("special_tokens_map.json") | self._read("tokenizer_config.json")

    def _read(self, name: str) -> Json:
        return read_json(self.folder / name, optional=True)
