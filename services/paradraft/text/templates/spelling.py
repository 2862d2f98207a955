"""Tools, calls and results as plain text, for a template that would drop them."""

from collections.abc import Sequence
from itertools import groupby

from paradraft.core.files import Json
from paradraft.text.formats.tool_format import ToolFormat
from paradraft.text.formats.values import write_json

_EXAMPLE = {"function": {"name": "function_name", "arguments": {"argument_name": "value"}}}


def spell_out_tools(messages: list[Json], tools: Sequence[Json], form: ToolFormat) -> list[Json]:
    lines = [
        "You can call these functions:",
        *(write_json(tool["function"]) for tool in tools),
        "Write each call like this:",
        form.write([_EXAMPLE]),
    ]
    first, *others = messages
    if first["role"] == "system":
        return [first | {"content": "\n".join([first["content"], "", *lines])}, *others]
    return [{"role": "system", "content": "\n".join(lines)}, *messages]


def spell_out_calls(messages: list[Json], form: ToolFormat) -> list[Json]:
    plain = [dict(message) for message in messages]
    for message in plain:
        if calls := message.pop("tool_calls", None):
            message["content"] = "\n".join(filter(None, [message["content"], form.write(calls)]))
    return plain


def spell_out_results(messages: list[Json]) -> list[Json]:
    """In words, since a model that was not trained on tags for them only repeats those."""
    plain, names = list[Json](), dict[str | None, str]()
    for is_result, run in groupby(messages, lambda message: message["role"] == "tool"):
        if is_result:
            results = [
                f"The function {names.get(one.get('tool_call_id'), 'that you called')} "
                f"returned:\n{one['content']}"
                for one in run
            ]
            advice = "Use this to answer my request in plain words, or call another function."
            plain.append({"role": "user", "content": "\n\n".join([*results, advice])})
        else:
            plain += run
            names = {one["id"]: one["function"]["name"] for one in plain[-1].get("tool_calls", ())}
    return plain
