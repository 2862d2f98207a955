"""The rules for a message's tool calls, in any format."""

import re
from collections.abc import Sequence

from paradraft.text.formats.markup import ID_SLOTS
from paradraft.text.formats.tool_format import ToolFormat, spell_name
from paradraft.text.grammars.arguments import arguments_rule
from paradraft.text.grammars.lark import Lark
from paradraft.text.json_schemas import check_width, pass_over_unenforceable
from paradraft.text.structure import Function

_NO_PARAMETERS = {"additionalProperties": False}


class CallRules:
    def __init__(
        self, lark: Lark, form: ToolFormat, functions: Sequence[Function], max_width: int
    ) -> None:
        self._lark, self._form = lark, form
        schemas = {
            one.name: {**(one.parameters or _NO_PARAMETERS), "type": "object"} for one in functions
        }
        for schema in schemas.values():
            check_width(schema, max_width)
        lenient = [function.name for function in functions if not function.strict]
        softened = pass_over_unenforceable([schemas[name] for name in lenient])
        schemas |= zip(lenient, softened, strict=True)
        self._before_name, _, after_name = form.head.partition("$name")
        named = lark.either(
            self._markup(after_name, spell_name(one.name))
            + f" {arguments_rule(lark, form.arguments, schemas[one.name], is_strict=one.strict)}"
            for one in functions
        )
        self._from_name = lark.rule(f"{named} {self._markup(form.tail)}")

    def only_calls(self, prefilled: str, *, several: bool) -> str:
        form, literal = self._form, self._lark.literal
        hint = f"({literal(form.optional_opening)})?" if form.optional_opening else ""
        trigger = literal(form.trigger.removeprefix(prefilled))
        return f"{hint} {trigger} {self._after_trigger(several=several)}"

    def calls_among_text(self, *, several: bool) -> str:
        lark, form = self._lark, self._form
        if not form.trigger:
            return rf"({self.only_calls('', several=several)} | /\s*[^\s{{<](?s:.*)/)"
        # Where nothing encloses the calls, the text between two is their separator.
        calls = self._after_trigger(several=several and bool(form.opening))
        return f"({lark.text_through(form.trigger)} {calls})* {lark.text_without(form.trigger)}"

    def _after_trigger(self, *, several: bool) -> str:
        form, before_name = self._form, self._before_name
        first = self._markup((form.opening + before_name).removeprefix(form.trigger))
        others = ""
        if several and form.separator is not None:
            others = f"({self._markup(form.separator + before_name)} {self._from_name})*"
        return f"{first} {self._from_name} {others} {self._markup(form.closing)}"

    def _markup(self, markup: str, name: str = "") -> str:
        """`name` comes before it, and may hold a `$` of its own."""
        first, *rest = re.split(r"(\$[a-z]+)", markup)
        literal = self._lark.literal
        parts = (f"/{ID_SLOTS[part]}/" if part in ID_SLOTS else literal(part) for part in rest)
        return " ".join([literal(name + first), *parts])
