"""Gets a whole conversation through a template. What the template can show is left as it is."""

import re
import secrets
from collections.abc import Callable, Sequence

from paradraft.core.files import Json
from paradraft.text.formats.arguments import JsonObject
from paradraft.text.formats.tool_format import ToolFormat
from paradraft.text.templates import roles, spelling
from paradraft.text.templates.habits import Habits

_WHOLE_FUNCTION = {"description": "", "parameters": {"type": "object", "properties": {}}}

Render = Callable[[list[Json]], str]


def fit_tools(tools: list[Json], habits: Habits) -> list[Json] | None:
    if not tools:
        return [] if habits.needs_list_of_tools else None
    if not habits.needs_whole_tools:
        return tools
    functions = (tool["function"] for tool in tools)
    whole = ({"name": one["name"]} | _WHOLE_FUNCTION | one for one in functions)
    return [{"type": "function", "function": function} for function in whole]


def render_whole(
    messages: list[Json], tools: Sequence[Json], form: ToolFormat, habits: Habits, render: Render
) -> str:
    if tools and not habits.lists_tools:
        messages = spelling.spell_out_tools(messages, tools, form)
    has_calls = any("tool_calls" in one or one["role"] == "tool" for one in messages)
    messages = _fit_roles(_fit_calls(messages, form, habits) if has_calls else messages, habits)
    messages = [_fit_reasoning(one, habits) if "reasoning" in one else one for one in messages]
    if not (has_calls and habits.calls):
        return render(messages)
    shape, _, shown = habits.calls
    if habits.keeps_text_before_calls or not shown:
        return render(shape.apply(messages))
    return _render_text_before_calls(messages, shown, lambda marked: render(shape.apply(marked)))


def _fit_calls(messages: list[Json], form: ToolFormat, habits: Habits) -> list[Json]:
    if not isinstance(form.arguments, JsonObject):
        messages = [_with_named_arguments(message) for message in messages]
    if habits.calls and not habits.calls.takes_several:
        messages = roles.one_call_each(messages)
    if not habits.shows_results:
        messages = spelling.spell_out_results(messages, knows_tools=habits.lists_tools)
    layout = habits.layout if habits.knows_reasoning else None
    return messages if habits.calls else spelling.spell_out_calls(messages, form, layout)


def _with_named_arguments(message: Json) -> Json:
    """Arguments that a model once got wrong must not end the conversation."""
    calls = []
    for call in message.get("tool_calls", ()):
        given = call["function"]["arguments"]
        named = given if isinstance(given, dict) else {"arguments": given}
        calls.append(call | {"function": call["function"] | {"arguments": named}})
    return message | {"tool_calls": calls} if calls else message


def _fit_roles(messages: list[Json], habits: Habits) -> list[Json]:
    if not habits.takes_later_systems:
        messages = roles.keep_one_system(messages)
    if not habits.takes_system:
        messages = roles.fold_system(messages, into_last=False)
    elif messages[-1]["role"] == "tool" and not habits.takes_system_before_results:
        messages = roles.fold_system(messages, into_last=True)  # where such a template had it
    return messages if habits.takes_any_order else roles.alternate(messages)


def _fit_reasoning(message: Json, habits: Habits) -> Json:
    thought, text = message["reasoning"], message["content"]
    if habits.takes_reasoning_as_part:
        parts = [{"type": "thinking", "thinking": thought}, {"type": "text", "text": text}]
        return message | {"content": parts}
    if text and "tool_calls" in message and not habits.takes_text_beside_reasoning:
        return message | {"content": f"{thought}\n{text}"}
    return message | {"thinking": thought}


def _render_text_before_calls(messages: list[Json], form: ToolFormat, render: Render) -> str:
    """The template has no place for it there, so a mark in the call's name shows where it goes."""
    mark, marked, texts = secrets.token_hex(16), list(messages), {}
    for index, message in enumerate(messages):
        if message["content"] and "tool_calls" in message:
            first, *others = message["tool_calls"]
            function = first["function"] | {"name": f"{mark}{index}_{first['function']['name']}"}
            calls = [first | {"function": function}, *others]
            marked[index] = message | {"content": "", "tool_calls": calls}
            texts[str(index)] = message["content"] + "\n" * bool(form.separator)
    pieces = re.split(rf"{mark}(\d+)_", render(marked))
    for place in range(1, len(pieces), 2):
        before, start, rest = pieces[place - 1].rpartition(form.trigger or "{")
        pieces[place - 1 : place + 1] = before + texts.pop(pieces[place], "") + start + rest, ""
    return "".join(pieces)
