"""A model's tokenizer and chat template. Transformers would do both, but it imports torch."""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import tokenizers
from jinja2.ext import Extension
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from paradraft.errors import UserError
from paradraft.model_files import read_json

# Byte-level vocabularies write printable bytes as themselves, and the others from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + index): byte for index, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        try:
            self.codec = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        except Exception as error:  # the library raises nothing narrower
            raise UserError(f"Cannot read {folder / 'tokenizer.json'}: {error}") from error
        self.codec.no_truncation()
        self.codec.no_padding()
        self._added_tokens = self.codec.get_added_tokens_decoder()
        self._is_byte_level = (
            self.codec.decoder and self.codec.decoder.decode(["a\u0120b"]) == "a b"
        )
        config = read_json(folder / "special_tokens_map.json", optional=True)
        config |= read_json(folder / "tokenizer_config.json", optional=True)
        self._template = _compile_template(folder, config)
        self._special_tokens = {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in config.items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }

    def encode(self, text: str, limit: int | None = None) -> list[int]:
        """For a text far beyond `limit` tokens, gives those of a prefix that is beyond it too."""
        return self._encode(text, limit, add_special_tokens=True)

    def encode_chat(
        self, messages: Sequence[Mapping[str, str]], limit: int | None = None
    ) -> list[int]:
        if self._template is None:
            raise UserError("This model has no chat template. Use /v1/completions.")
        variables = {"tools": None, "documents": None, **self._special_tokens}
        try:
            text = self._template.render(messages=messages, add_generation_prompt=True, **variables)
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise UserError(f"The model's chat template refused the messages: {error}") from error
        return self._encode(text, limit, add_special_tokens=False)

    def token_bytes(self, token: int) -> bytes:
        """Possibly part of a character. The ids that only pad a vocabulary have none."""
        piece = self.codec.id_to_token(token) or ""
        if token in self._added_tokens:
            return piece.encode()
        if self._is_byte_level and _BYTE_OF.keys() >= set(piece):
            return bytes(_BYTE_OF[symbol] for symbol in piece)
        if byte := re.fullmatch(r"<0x([0-9A-F]{2})>", piece):
            return bytes.fromhex(byte[1])
        return piece.replace("\N{LOWER ONE EIGHTH BLOCK}", " ").encode()

    def _encode(self, text: str, limit: int | None, *, add_special_tokens: bool) -> list[int]:
        # Megabytes take seconds and gigabytes to encode, so try ever longer prefixes first.
        length = len(text) if limit is None else 8 * limit
        while True:
            # Unlike encode(), the batch call releases the GIL.
            (encoding,) = self.codec.encode_batch_fast(
                [text[:length]], add_special_tokens=add_special_tokens
            )
            if limit is None or length >= len(text) or len(encoding) > 2 * limit:
                return encoding.ids
            length *= 2


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and renders it unchanged."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _compile_template(folder: Path, config: dict[str, Any]) -> jinja2.Template | None:
    path = folder / "chat_template.jinja"
    source = path.read_text(encoding="utf-8") if path.exists() else config.get("chat_template")
    if isinstance(source, list):
        source = {entry["name"]: entry["template"] for entry in source}.get("default")
    if source is None:
        return None
    # Templates are written for the environment that Transformers gives them.
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
    )
    environment.filters["tojson"] = lambda value, **options: json.dumps(
        value, **{"ensure_ascii": False, **options}
    )
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    try:
        return environment.from_string(source)
    except jinja2.TemplateError as error:
        raise UserError(f"Cannot read the chat template in {folder}: {error}") from error


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
