"""Tools, calls and results as plain text, for a template that would drop them."""

from collections.abc import Sequence
from itertools import groupby

from paradraft.core.files import Json
from paradraft.text.formats.layouts import Layout
from paradraft.text.formats.tool_format import ToolFormat
from paradraft.text.formats.values import write_json

_EXAMPLE = {"function": {"name": "function_name", "arguments": {"argument_name": "value"}}}
# Each result, and what follows them. Told that it may call again, an untrained model always does.
_WITH_TAGS = (
    "<tool_response>\n{text}\n</tool_response>\nThat is what {name} returned.",
    " Use it to answer my request in plain words, or call another function.",
)
_IN_WORDS = "Result of {name}:\n{text}", "\n\nUse it to answer my request in plain words."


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


def spell_out_calls(messages: list[Json], form: ToolFormat, layout: Layout | None) -> list[Json]:
    """With their reasoning. A model that sees itself call without any soon loses its format."""
    plain = []
    for message in messages:
        if calls := message.get("tool_calls"):
            parts = [message["content"], form.write(calls)]
            if layout and (thought := message.get("reasoning")):
                parts = [layout.think + thought + layout.end_think, *parts]
            message = {"role": "assistant", "content": "\n".join(filter(None, parts))}
        plain.append(message)
    return plain


def spell_out_results(messages: list[Json], *, knows_tools: bool) -> list[Json]:
    """A model that was trained with tools needs the usual tags. Any other would only echo them."""
    wording, advice = _WITH_TAGS if knows_tools else _IN_WORDS
    plain, names = list[Json](), dict[str | None, str]()
    for is_result, run in groupby(messages, lambda message: message["role"] == "tool"):
        if is_result:
            results = (
                wording.format(
                    name=names.get(one.get("tool_call_id"), "a function"), text=one["content"]
                )
                for one in run
            )
            plain.append({"role": "user", "content": "\n\n".join(results) + advice})
        else:
            plain += run
            names = {one["id"]: one["function"]["name"] for one in plain[-1].get("tool_calls", ())}
    return plain
