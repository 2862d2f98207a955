"""The three ways to write a call's arguments. Each is read as JSON, while it arrives."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from paradraft.core.files import Json
from paradraft.text.cursor import SPACES, Cursor, Reading, Sink
from paradraft.text.formats import markup
from paradraft.text.formats.values import find_types, read_bare, write_json


@dataclass(frozen=True)
class JsonObject:
    def write(self, arguments: Any) -> str:
        return write_json(arguments)

    def begins(self, cursor: Cursor, tail: str) -> Reading[bool]:
        return (yield from cursor.sees("{"))

    def read(self, cursor: Cursor, tail: str, parameters: Json, sink: Sink) -> Reading[bool]:
        """`tail` is the markup after them. False if they are not whole."""
        yield from cursor.skip_any(SPACES)
        return (yield from cursor.copy_object(sink))


@dataclass(frozen=True)
class TaggedPairs:
    """Strings are bare, and other values JSON."""

    pair: str  # with $key and $value
    json_pair: str = ""  # for the other values, if the markup tells them apart

    @cached_property
    def before_key(self) -> str:
        return self.pair.partition("$key")[0]

    @cached_property
    def after_value(self) -> str:
        return self.pair.partition("$value")[2]

    @cached_property
    def end_tag(self) -> str:
        return self.after_value.strip()

    @cached_property
    def padding(self) -> str:
        """On each side of a value."""
        return self.after_value.partition(self.end_tag)[0]

    def after_key(self, *, is_text: bool) -> str:
        pair = self.pair if is_text else self.json_pair or self.pair
        return pair.partition("$key")[2].partition("$value")[0]

    def write(self, arguments: Json) -> str:
        return "".join(
            f"{self.before_key}{key}{self.after_key(is_text=isinstance(value, str))}"
            f"{value if isinstance(value, str) else write_json(value)}{self.after_value}"
            for key, value in arguments.items()
        )

    def begins(self, cursor: Cursor, tail: str) -> Reading[bool]:
        for start in (self.before_key, tail, tail.split()[-1]):
            if (yield from markup.sees(cursor, start)):
                return True
        return False

    def read(self, cursor: Cursor, tail: str, parameters: Json, sink: Sink) -> Reading[bool]:
        sink("{")
        separator, after_key = "", self.after_key(is_text=True)
        unused = {*named} if isinstance(named := parameters.get("properties"), dict) else set()
        while (yield from markup.skip(cursor, self.before_key)):
            key = list[str]()
            yield from cursor.copy_until(markup.split_words(after_key)[0], key.append)
            if (yield from markup.skip(cursor, after_key)):
                types = {"string"} if self.json_pair else find_types(parameters, "".join(key))
            elif (yield from markup.skip(cursor, self.after_key(is_text=False))):
                types = set()
            else:
                return False
            sink(f"{separator}{write_json(''.join(key))}: ")
            unused.discard("".join(key))
            has_ended = partial(self._skip_end, cursor, tail, unused)
            if not (yield from self._read_value(cursor, has_ended, types, sink)):
                return False
            separator = ", "
        if is_whole := (yield from markup.sees(cursor, tail)) or not cursor.is_cut:
            sink("}")
        return is_whole

    def _read_value(
        self, cursor: Cursor, has_ended: Callable[[], Reading[bool]], types: set[str], sink: Sink
    ) -> Reading[bool]:
        """Only what must be a string can be passed on before its end."""
        is_text, held = types == {"string"}, list[str]()
        yield from cursor.skip_exactly(self.padding)
        sink('"' * is_text)
        while character := (yield from cursor.peek()):
            if character in "\n<" and (yield from has_ended()):
                sink('"' if is_text else write_json(read_bare("".join(held), types)))
                return True
            cursor.position += 1
            if is_text:
                sink(write_json(character)[1:-1])
            else:
                held.append(character)
        return False

    def _skip_end(self, cursor: Cursor, tail: str, unused: set[str]) -> Reading[bool]:
        """The tag is part of the value unless more markup follows."""
        start = cursor.position
        yield from cursor.skip_exactly(self.padding)
        if (yield from cursor.skip_exactly(self.end_tag)):
            if (yield from self.begins(cursor, tail)) or cursor.has_run_out:
                return True
        elif (
            yield from self._lacks_end_tag(cursor, tail, unused if start < cursor.position else ())
        ):
            return True
        cursor.position = start
        return False

    def _lacks_end_tag(self, cursor: Cursor, tail: str, keys: Iterable[str]) -> Reading[bool]:
        """If the model has forgotten it, and goes on with one of those keys or ends the call."""
        start = cursor.position
        if (yield from cursor.peek()) != "<":
            return False
        for key in keys:
            if (yield from cursor.sees(self.before_key + key + self.after_key(is_text=True))):
                return True
        if is_there := (yield from markup.skip(cursor, tail)):
            yield from cursor.skip_any(SPACES)
            is_there = not (yield from cursor.peek()) or (
                yield from self._sees_a_start(cursor, tail)
            )
        cursor.position = start
        return is_there

    def _sees_a_start(self, cursor: Cursor, tail: str) -> Reading[bool]:
        """Of the tag that the tail ends with."""
        return (yield from cursor.sees(tail.split()[-1].replace("</", "<").rstrip(">")))


@dataclass(frozen=True)
class QuotedValues:
    """Like JSON, but keys are bare and sorted, and a token stands for the quotes."""

    quote: str

    def write(self, value: Any) -> str:
        if isinstance(value, dict):
            pairs = (f"{key}:{self.write(value[key])}" for key in sorted(value, key=str.lower))
            return f"{{{','.join(pairs)}}}"
        if isinstance(value, list):
            return f"[{','.join(map(self.write, value))}]"
        return f"{self.quote}{value}{self.quote}" if isinstance(value, str) else write_json(value)

    def begins(self, cursor: Cursor, tail: str) -> Reading[bool]:
        return (yield from cursor.sees("{"))

    def read(self, cursor: Cursor, tail: str, parameters: Json, sink: Sink) -> Reading[bool]:
        depth = 0
        while True:
            yield from cursor.skip_any(SPACES)
            if (yield from cursor.skip_exactly(self.quote)):
                if not (yield from self._read_string(cursor, sink)):
                    return False
            elif (character := (yield from cursor.peek())) in ("", "<"):
                return False
            elif character in "{}[],:":
                cursor.position += 1
                sink(character + " " * (character in ",:"))
                if not (depth := depth + (character in "{[") - (character in "}]")):
                    return True
            else:
                word = (yield from cursor.read_up_to("{}[],:<")).strip()
                is_key = (yield from cursor.peek()) == ":"
                sink(write_json(word.strip('"') if is_key else read_bare(word, ())))

    def _read_string(self, cursor: Cursor, sink: Sink) -> Reading[bool]:
        sink('"')
        while not (yield from cursor.skip_exactly(self.quote)):
            if not (character := (yield from cursor.peek())):
                return False
            sink(write_json(character)[1:-1])
            cursor.position += 1
        sink('"')
        return True


Arguments = JsonObject | TaggedPairs | QuotedValues
