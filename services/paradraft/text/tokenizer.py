"""A model's tokenizer, with its chat templates."""

import re
from contextlib import suppress
from functools import cache

from paradraft.core.errors import UserError
from paradraft.models.source import ModelSource
from paradraft.text.templates.chat_template import ChatTemplate

_PART_LENGTH, _TOKENS_PER_CUT = 2**15, 64  # the second is the most that cutting a text may add

# Byte-level vocabularies write printable bytes as themselves, and the others from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + index): byte for index, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}


class Tokenizer:
    def __init__(self, model: ModelSource, chat_template: str | None = None) -> None:
        """`chat_template` replaces the model's."""
        self.codec = model.tokenizer
        self._added = self.codec.get_added_tokens_decoder()
        self.added_ids = {token.content: id_ for id_, token in self._added.items()}
        self.special_ids = frozenset(id_ for id_, token in self._added.items() if token.special)
        self._decode = self.codec.decoder.decode if self.codec.decoder else " ".join
        self._is_byte_level = self._decode(["a\u0120b"]) == "a b"
        self._has_byte_tokens = self._decode(["<0x41>"]) == "A"
        self.token_bytes = cache(self._find_bytes)
        self.find_tags = cache(self._find_tags)

        self.named_tokens = model.named_tokens
        sources = {"default": chat_template} if chat_template else model.chat_templates
        self._templates = {
            name: ChatTemplate(sources[name], self.named_tokens)
            for name in sources.keys() & {"default", "tool_use"}
        }

    @property
    def has_template(self) -> bool:
        return "default" in self._templates

    def template(self, *, with_tools: bool = False) -> ChatTemplate:
        if not self.has_template:
            raise UserError("This model has no chat template. Serve it with --chat-template.")
        name = "tool_use" if with_tools and "tool_use" in self._templates else "default"
        return self._templates[name]

    def encode(
        self, text: str, limit: int | None = None, *, add_special_tokens: bool = True
    ) -> list[int]:
        """For a text beyond `limit` tokens it may give only some, which are beyond it too."""
        if limit is not None and len(text) > max(limit, _PART_LENGTH):
            tokens: list[int] = []  # megabytes at once would take seconds and gigabytes
            for num_cuts, start in enumerate(range(0, len(text), _PART_LENGTH), 1):
                tokens += self.encode(text[start : start + _PART_LENGTH], add_special_tokens=False)
                if len(tokens) > limit + _TOKENS_PER_CUT * num_cuts:
                    return tokens
        # Unlike encode(), the batch call releases the GIL.
        (encoding,) = self.codec.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return encoding.ids

    def find_offsets(self, text: str, *, add_special_tokens: bool) -> list[int]:
        """The character at which each token starts."""
        (encoding,) = self.codec.encode_batch([text], add_special_tokens=add_special_tokens)
        return [start for start, _ in encoding.offsets]

    def token_text(self, token: int) -> str:
        return self.token_bytes(token).decode(errors="replace")

    def _find_tags(self, markup: str) -> dict[str, int]:
        """The added tokens in it, but for those that are only spaces."""
        added = (self._added.get(token) for token in self.encode(markup, add_special_tokens=False))
        texts = (token.content for token in added if token and token.content.strip())
        return {text: self.added_ids[text] for text in texts if text in markup}  # and so not <unk>

    def _find_bytes(self, token: int, is_first: bool = False) -> bytes:
        """Possibly part of a character. SentencePiece drops the space that opens a text."""
        if (piece := self.codec.id_to_token(token)) is None:  # it only pads the vocabulary
            return b""
        if self._is_byte_level:
            with suppress(KeyError, UnicodeDecodeError):
                spelled = bytes(_BYTE_OF[symbol] for symbol in piece)
                if token in self._added:  # plain text, whose accents may only look like bytes
                    spelled.decode()
                return spelled
            return piece.encode()
        if self._has_byte_tokens and (byte := re.fullmatch(r"<0x([89A-F][0-9A-F])>", piece)):
            return bytes.fromhex(byte[1])
        return (self._decode([piece]) if is_first else self._decode(["a", piece])[1:]).encode()
