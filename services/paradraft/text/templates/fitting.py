"""Gets a whole conversation through a template. What the template can show is left as it is."""

import re
import secrets
from collections.abc import Callable
from contextlib import suppress

from paradraft.core.errors import UserError
from paradraft.core.files import Json
from paradraft.text.formats.arguments import JsonObject
from paradraft.text.formats.markup import split_words
from paradraft.text.formats.tool_format import ToolFormat
from paradraft.text.templates import roles, spelling
from paradraft.text.templates.habits import Habits
from paradraft.text.templates.plain_tools import simplify_tool

Render = Callable[[list[Json]], str]


def render_whole(
    messages: list[Json],
    tools: list[Json],
    form: ToolFormat,
    habits: Habits,
    render: Callable[[list[Json], Json], str],
) -> str:
    """Templates walk a tool's schema, and many fail on shapes that their authors did not meet."""

    def attempt(messages: list[Json], tools: list[Json] | None) -> str:
        return _fit(messages, form, habits, lambda fitted: render(fitted, {"tools": tools}))

    if tools and habits.lists_tools:
        with suppress(UserError):
            return attempt(messages, tools)
        with suppress(UserError):
            return attempt(messages, list(map(simplify_tool, tools)))
    spelled = spelling.spell_out_tools(messages, tools, form) if tools else messages
    return attempt(spelled, [] if habits.needs_list_of_tools else None)


def _fit(messages: list[Json], form: ToolFormat, habits: Habits, render: Render) -> str:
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
    if not habits.takes_stray_results:
        messages = roles.pair_results(messages)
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
    if not habits.takes_empty_answers:
        messages = [one for one in messages[:-1] if one != roles.EMPTY_ANSWER] + messages[-1:]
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
        has_trigger = form.trigger and form.trigger in pieces[place - 1]
        lead = form.trigger if has_trigger else split_words(form.head)[0]
        before, start, rest = pieces[place - 1].rpartition(lead)
        pieces[place - 1 : place + 1] = before + texts.pop(pieces[place], "") + start + rest, ""
    return "".join(pieces)
