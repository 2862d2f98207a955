"""Reads tool calls in any format. What names no known tool is not a call."""

from contextlib import suppress

from paradraft.text.cursor import SPACES, Cursor, Reading
from paradraft.text.formats import markup
from paradraft.text.formats.tool_format import ToolFormat, spell_name
from paradraft.text.formats.values import read_json, write_json
from paradraft.text.message import MessageWriter

_USUAL_KEYS = {"name", "arguments", "parameters", "type", "id"}


class CallReader:
    def __init__(self, form: ToolFormat, cursor: Cursor, message: MessageWriter) -> None:
        self._form, self._cursor, self._message = form, cursor, message
        # The longest first, since nothing may stand between a name and its arguments.
        self._names = sorted(message.parameters, key=len, reverse=True)
        self._has_met_endless_object = False  # a model that loops must not have each read again

    def read(self) -> Reading[bool]:
        """Those that follow each other. If there is none, the cursor stays where it is."""
        form, cursor, message = self._form, self._cursor, self._message
        start = cursor.position
        yield from markup.skip(cursor, form.optional_opening)
        if not ((yield from markup.skip(cursor, form.opening)) and (yield from self._read_call())):
            cursor.position = start
            return False
        while message.may_go_on:
            yield from cursor.skip_any(f"{SPACES}{form.separator}{',' * (not form.trigger)}")
            if not (yield from self._read_call()):
                yield from markup.skip(cursor, form.closing)
                yield from cursor.skip_any(SPACES)
                break
        return True

    def _read_call(self) -> Reading[bool]:
        form, cursor, message = self._form, self._cursor, self._message
        if name := (yield from self._read_head()):
            message.open_call(name)
            message.has_made_calls = yield from form.arguments.read(
                cursor, form.tail, message.parameters[name], message.add_arguments
            )
            if form.is_object:  # it may have further members
                yield from cursor.copy_object(lambda _: None, depth=1)
        elif not (form.is_object and (yield from self._read_whole_object())):
            return False
        if message.may_go_on:
            for word in markup.split_words(form.tail.removeprefix("}")):
                yield from cursor.skip(word)
        return True

    def _read_head(self) -> Reading[str | None]:
        form, cursor = self._form, self._cursor
        start = cursor.position
        for head in (form.head, *form.other_heads):
            before, _, after = head.partition("$name")
            if (yield from markup.skip(cursor, before)):
                at_name = cursor.position
                for name in self._names:
                    if (
                        (yield from cursor.skip(spell_name(name)))
                        and (yield from markup.skip(cursor, after))
                        and (yield from form.arguments.begins(cursor, form.tail))
                    ):
                        return name
                    cursor.position = at_name
            cursor.position = start
        return None

    def _read_whole_object(self) -> Reading[bool]:
        """Its members are in another order, so it cannot be passed on before its end."""
        cursor, message, text = self._cursor, self._message, list[str]()
        start, wrapper = cursor.position, self._form.head.partition("{")[0]
        is_due = (yield from markup.skip(cursor, wrapper)) and (yield from cursor.sees("{"))
        if is_due and not self._has_met_endless_object:
            is_whole = yield from cursor.copy_object(text.append)
            self._has_met_endless_object = not (is_whole or (yield from cursor.peek()))
        with suppress(ValueError):
            call = read_json("".join(text))
            name, arguments = call.get("name"), call.get("arguments") or call.get("parameters")
            arguments = read_json(arguments) if isinstance(arguments, str) else arguments or {}
            is_all_read = arguments or call.keys() <= _USUAL_KEYS
            if name in self._names and isinstance(arguments, dict) and is_all_read:
                message.open_call(name)
                message.add_arguments(write_json(arguments))
                message.has_made_calls = True
                return True
        cursor.position = start
        return False
