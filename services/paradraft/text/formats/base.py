"""What a format of tool calls must say. Every dialect and the Python API then have it."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from paradraft.text.chat_template import ChatTemplate, Messages
from paradraft.text.cursor import Cursor, Reading
from paradraft.text.lark import Lark
from paradraft.text.message import MessageWriter


class ToolFormat(Protocol):
    markers: tuple[str, ...]  # which are kept even where they are special tokens

    def matches(self, template: ChatTemplate) -> bool: ...

    def prepare(self, messages: Messages, template: ChatTemplate) -> Messages:
        """As a template that it matches needs them."""

    def write(self, name: str, arguments: Any) -> str:
        """A call, as the model would have written it."""

    def read(self, cursor: Cursor, message: MessageWriter) -> Reading[None]:
        """The calls and the content among them. Whatever it leaves is content."""

    def begins_call(self, text: str, names: Sequence[str]) -> bool:
        """Whether a text that was cut short, and lost its spaces, is a call without its marker."""

    def ends_in_a_call(self, text: str) -> bool: ...

    def grammar(
        self, lark: Lark, arguments: Mapping[str, str], *, several: bool, or_text: bool
    ) -> str:
        """The rule for an answer. `arguments` has each function's, by its name."""
