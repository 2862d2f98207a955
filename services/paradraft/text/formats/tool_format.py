"""What describes a format of tool calls. Its reader, grammar and drafts all follow from this."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from paradraft.core.files import Json
from paradraft.text.formats.arguments import Arguments, JsonObject
from paradraft.text.formats.markup import fill
from paradraft.text.formats.values import write_json


@dataclass(frozen=True)
class ToolFormat:
    call: str  # with $name and $arguments, and perhaps an $id or its $number
    arguments: Arguments = field(default_factory=JsonObject)
    opening: str = ""  # of a message's calls
    separator: str | None = "\n"  # None if a message ends with its first call
    closing: str = ""
    optional_opening: str = ""
    other_heads: Sequence[str] = ()  # that models also write before the arguments
    announcement: str = ""  # by which a prompt asks for it, where the template shows no call

    @cached_property
    def head(self) -> str:
        return self.call.partition("$arguments")[0]

    @cached_property
    def tail(self) -> str:
        return self.call.partition("$arguments")[2]

    @cached_property
    def trigger(self) -> str:
        """The tag that ends the text. Without one, only a message's start can be a call."""
        found = re.match(r"[<\[][^>\]=]*[>\]=]|>+", self.opening or self.call)
        return found[0] if found else ""

    @cached_property
    def starts(self) -> list[str]:
        """The ways in which a message's calls may begin."""
        heads = [self.opening + head for head in (self.head, *self.other_heads)]
        return [*heads, *filter(None, [self.optional_opening])]

    @cached_property
    def markup(self) -> str:
        """All of it, so that its special tokens can be found."""
        example = self.arguments.write({"text": "", "number": 0})
        return "\n".join([*self.starts, example, self.tail, self.closing])

    @property
    def is_object(self) -> bool:
        """If the name and the arguments are members of one JSON object."""
        return self.tail.startswith("}")

    def write(self, calls: Sequence[Json]) -> str:
        """As the model would have. The calls are in a template's shape."""
        written = (
            fill(
                self.call,
                name=spell_name(call["function"]["name"]),
                arguments=self.arguments.write(call["function"]["arguments"]),
                id=call.get("id") or "0" * 9,
                number=str(number),
            )
            for number, call in enumerate(calls)
        )
        return self.opening + (self.separator or "").join(written) + self.closing


def spell_name(name: str) -> str:
    return write_json(name)[1:-1]
